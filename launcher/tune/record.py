"""A tuning is stored as the sweep that confirms it. That sweep has the search in its facts, and in a folder."""

from dataclasses import asdict, dataclass

from launcher import storage
from launcher.storage import Json
from launcher.sweep.store import Sweep
from launcher.tune.space import Candidate, Space, Trial

KEY = "tuning"


@dataclass(frozen=True)
class Record:
    name: str
    space: Space
    starts: int  # It may make this many.
    identity: str  # Only a tuning with the same one is resumed.
    trials: tuple[Trial, ...] = ()
    is_searched: bool = False
    finalist: Candidate | None = None
    rounds: int = 0
    is_finished: bool = False
    profile: str = ""  # This file was written.

    @classmethod
    def of(cls, facts: Json) -> "Record":
        return storage.decode(cls, facts[KEY], f"Tuning {facts['id']}")

    def write(self, sweep: Sweep) -> None:
        sweep.update(**{KEY: asdict(self)})

    @property
    def search_starts(self) -> int:
        return sum(trial.is_started for trial in self.trials)


def search_of(sweep: Sweep) -> Sweep:
    """The search's cells are kept apart, since a verdict must not rest on what chose the finalist."""
    return Sweep(f"{sweep.id}/search")


def finalist_label(name: str) -> str:
    return f"{name} tuned"
