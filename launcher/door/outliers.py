"""Which engines the door avoids: those that answer garbage, fail their clients, or are much slower than others. Pure.

An engine is judged only against its siblings, so a fault that all of them share, or a client's own, blames none.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from launcher.door.protocol import Server
from launcher.state.status import SAMPLES_COMPARED, Traffic

SOUND, POOR, GARBAGE = range(3)  # An engine gets requests only while none of a lower rank is up.
_WINDOW = 60
_ERROR_MARGIN, _LEAST_SERVED = 0.4, 3  # A sibling has to have done this much better, on this many requests.
# Only clients' requests can show that an engine serves them again, so it is tried ever more rarely.
_FIRST_EJECTION, _LONGEST_EJECTION = 60, 960
_SLOWER, _LEAST_GAP = 3, 0.15  # A smaller gap, in seconds, is the noise of a busy host.


class Counts(NamedTuple):
    served: int = 0
    errors: int = 0

    @property
    def error_share(self) -> float:
        return self.errors / max(1, self.served + self.errors)

    @property
    def mostly_fails(self) -> bool:
        return Traffic(self.served + self.errors, self.errors).mostly_fails


class Verdict(NamedTuple):
    rank: int = SOUND
    reason: str = ""


class _Ejection(NamedTuple):
    since: float
    seconds: float
    counts: Counts


class Outliers:
    def __init__(self) -> None:
        self._seconds: dict[int, dict[str, Counts]] = defaultdict(dict)
        self._ejections: dict[str, _Ejection] = {}

    def count(self, now: float, name: str, served: int, errors: int) -> None:
        if served or errors:
            before = self._seconds[int(now)].get(name, Counts())
            self._seconds[int(now)][name] = Counts(before.served + served, before.errors + errors)

    def _counts(self, name: str, since: float) -> Counts:
        found = (counts[name] for second, counts in self._seconds.items() if second >= since and name in counts)
        return Counts(*map(sum, zip(*found, strict=True)))

    def shares(self, now: float, admitted: Sequence[Server]) -> dict[str, float]:
        """Return each run's share of the last minute's requests, or nothing if there were none."""
        requests = Counter({server.run_id: sum(self._counts(server.name, now - _WINDOW)) for server in admitted})
        total = requests.total()
        return {run_id: round(count / total, 3) for run_id, count in requests.items() if total}

    def judge(self, now: float, admitted: Sequence[Server]) -> dict[str, Verdict]:
        for second in [second for second in self._seconds if second < now - _WINDOW]:
            del self._seconds[second]
        self._ejections = {one.name: self._ejections[one.name] for one in admitted if one.name in self._ejections}
        verdicts = {server.name: Verdict(GARBAGE) for server in admitted if server.has_garbage}
        for find_fault in (self._fails_clients, _is_slow):
            others = [server for server in admitted if server.name not in verdicts]
            for server in list(others):
                if reason := find_fault(now, server, [other for other in others if other is not server]):
                    verdicts[server.name] = Verdict(POOR, f"the door avoids it: {reason}")
                    others.remove(server)
        return {server.name: verdicts.get(server.name, Verdict()) for server in admitted}

    def _fails_clients(self, now: float, server: Server, siblings: list[Server]) -> str:
        last, since = self._ejections.get(server.name), now - _WINDOW
        if last and now < last.since + last.seconds:
            if all(self._counts(other.name, max(since, last.since)).mostly_fails for other in siblings):
                del self._ejections[server.name]  # The errors have followed the requests, so they were not its fault.
                return ""
            return f"it failed {last.counts.errors} of {sum(last.counts)} requests, while another replica served them"
        own = self._counts(server.name, max(since, last.since + last.seconds if last else since))
        if not own.mostly_fails:
            return ""
        theirs = (self._counts(other.name, since) for other in siblings)
        if not any(
            one.served >= _LEAST_SERVED and one.error_share <= own.error_share - _ERROR_MARGIN for one in theirs
        ):
            return ""
        is_relapse = last and now < last.since + last.seconds + _LONGEST_EJECTION
        seconds = min(_LONGEST_EJECTION, 2 * last.seconds) if last and is_relapse else _FIRST_EJECTION
        self._ejections[server.name] = _Ejection(now, seconds, own)
        return self._fails_clients(now, server, siblings)


def _is_slow(_now: float, server: Server, siblings: list[Server]) -> str:
    """Even its best sample has to be slow, since any one of them may have waited behind a long prompt."""
    peers = [other for other in siblings if other.setup == server.setup and other.sample_seconds]
    if not peers or len(server.sample_seconds) < SAMPLES_COMPARED:
        return ""
    # An engine with more requests than its peer may be slower in proportion.
    usual = median(median(peer.sample_seconds) * max(1, (server.load + 1) / (peer.load + 1)) for peer in peers)
    if min(server.sample_seconds) > max(_SLOWER * usual, usual + _LEAST_GAP):
        return f"it is over {_SLOWER} times slower than the other replicas"
    return ""
