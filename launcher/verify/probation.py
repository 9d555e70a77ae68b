"""When a change has failed under traffic. Pure."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from launcher.state.status import LEAST_ERRORS, Status, Traffic

_MOST_CRASHES = 2
_MARGIN = 0.25


class Tally(NamedTuple):
    crashes: int = 0
    requests: int = 0
    errors: int = 0

    @classmethod
    def of(cls, status: Status) -> "Tally":
        traffic = status.traffic or Traffic()
        return cls(status.crashes, traffic.requests, traffic.errors)

    @classmethod
    def total(cls, tallies: "Iterable[Tally]") -> "Tally":
        return cls(*map(sum, zip(*tallies, strict=True)))

    @property
    def error_share(self) -> float:
        return self.errors / self.requests if self.requests else 0

    def breach(self, usual_share: float) -> str:
        """Return why a change with this tally has to be rolled back, if it has."""
        if self.crashes >= _MOST_CRASHES:
            return f"it has crashed {self.crashes} times"
        if self.errors >= LEAST_ERRORS and self.error_share >= usual_share + _MARGIN:
            return f"{self.errors} of {self.requests} requests of its clients failed, against {usual_share:.0%} before"
        return ""


def usual_share(statuses: Sequence[Status]) -> float:
    """Take the predecessor at its worst, so that a mitigation is not rolled back for the trouble that it eases."""
    recent = ((status.health or {}).get("error_share") or 0 for status in statuses)
    return max(Tally.total(map(Tally.of, statuses)).error_share, *recent, 0)
