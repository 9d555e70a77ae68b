"""From the state changes of related runs to incidents and their downtime. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Change:
    at: float
    run_id: str
    state: str
    reason: str = ""
    is_trouble: bool = False  # Trouble is what nobody asked for.
    is_serving: bool = False
    replica: int = 0


@dataclass(frozen=True)
class Episode:
    """From a first trouble until all is well again. Troubles in quick succession are one episode."""

    troubles: tuple[Change, ...]
    end: Change | None = None  # None means it goes on.

    @property
    def start(self) -> float:
        return self.troubles[0].at

    @property
    def first_failure(self) -> Change:
        """A degradation that led up to a failure is seldom its cause."""
        return next((change for change in self.troubles if change.state != "degraded"), self.troubles[0])

    def until(self, now: float) -> float:
        return self.end.at if self.end else now


def episodes(changes: Sequence[Change], calm: float) -> list[Episode]:
    """`calm`: after this many seconds without trouble, the next one is another episode."""
    found: list[Episode] = []
    troubled: dict[int, str] = {}  # A replica maps to its run.
    ready: dict[str, int] = {}  # A run maps to its replica.
    for change in changes:
        ready.pop(change.run_id, None)
        if change.state == "ready":
            ready[change.run_id] = change.replica
        if change.is_trouble:
            is_new = not found or change.at - found[-1].until(change.at) > calm
            found.append(Episode((change,) if is_new else (*found.pop().troubles, change)))
            troubled[change.replica] = change.run_id
        # A successor that fails beside a run that goes on serving leaves nothing to repair.
        is_spared = change.state == "failed" and change.replica in ready.values()
        is_given_up = change.state == "stopped" and troubled.get(change.replica) == change.run_id
        if (change.state == "ready" or is_spared or is_given_up) and troubled.pop(change.replica, "") and not troubled:
            found[-1] = replace(found[-1], end=change)
    return found


def gaps(changes: Sequence[Change], now: float) -> list[tuple[float, float]]:
    """Find when something should have served, and nothing did."""
    latest: dict[str, Change] = {}
    found: list[tuple[float, float]] = []
    for change, until in zip(changes, [*(later.at for later in changes[1:]), now], strict=False):
        if change.state == "starting":  # It takes the place of what has failed.
            latest = {run_id: last for run_id, last in latest.items() if last.state != "failed"}
        latest[change.run_id] = change
        if not any(last.is_serving for last in latest.values()) and any(c.state != "stopped" for c in latest.values()):
            found.append((found.pop()[0] if found and found[-1][1] == change.at else change.at, until))
    return found


def downtime(episode: Episode, changes: Sequence[Change], now: float) -> list[tuple[float, float]]:
    """Return whole gaps, since one that ends in a failed start began when the old run was stopped."""
    return [(start, end) for start, end in gaps(changes, now) if end > episode.start and start < episode.until(now)]
