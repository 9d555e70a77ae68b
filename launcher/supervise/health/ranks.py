"""What the checks so far say of one data-parallel rank. Most engines have only one. Pure."""

from dataclasses import dataclass, replace

from launcher import units
from launcher.engines.metrics import Ranks

_BEGINNINGS = ("ttft_count", "prompt_tokens")


@dataclass(frozen=True)
class RankHealth:
    title: str = ""
    position: int | None = None  # Among several ranks, this routes a request to the rank.
    failures: int = 0  # This many probes have failed in a row.
    failure: str = ""
    garbage: str = ""
    sample_seconds: float = 0  # Its last sample took this long.
    stuck: int = 0  # In this many checks in a row, the rank had requests and did nothing.

    def working(self) -> "RankHealth":
        return replace(self, failures=0, failure="", stuck=0)

    def failed(self, failure: str) -> "RankHealth":
        return replace(self, failures=self.failures + 1, failure=failure, stuck=0)

    def excused(self, failure: str) -> "RankHealth":
        return replace(
            self, failures=0, failure=f"{failure}; it has no metrics and may be working, so it is left alone", stuck=0
        )

    def bypassed(self) -> "RankHealth":
        """Another rank answered for it: older engines, and models that only pool, let their balancer choose."""
        return replace(self.working(), stuck=self.stuck + 1)

    def troubles(self, limit: int) -> list[str]:
        count = f"no token in {self.failures} of {limit} probes: " if self.failures else ""
        found = [count + self.failure, self.garbage]
        if self.stuck >= limit:
            found.append("it has requests and makes no progress")
        return [self.title + trouble for trouble in found if trouble]


class Queues:
    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._unmoved_since: dict[str, float] = {}  # Only data-parallel ranks that have a queue are listed.

    def see(self, now: float, readings: Ranks, changes: Ranks) -> None:
        self._unmoved_since = {
            rank: self._unmoved_since.get(rank, now)
            for rank, metrics in readings.items()
            if metrics.get("waiting")
            and metrics.keys() & set(_BEGINNINGS)
            and not any(changes[rank].get(name) for name in _BEGINNINGS)
        }

    def trouble(self, now: float) -> str:
        if all(now - since <= self._patience for since in self._unmoved_since.values()):
            return ""
        return f"requests wait, and none has begun for over {units.span(self._patience)}"
