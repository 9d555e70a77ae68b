"""A hold on one name or on the node: while it stands, nothing restarts by itself and `ensure` does nothing."""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from launcher import storage, units
from launcher.host.processes import Identity, user_name
from launcher.records.runs import names_in

NODE = ""


@dataclass(frozen=True)
class Hold:
    name: str = NODE
    reason: str = ""
    until: float | None = None
    sweep: Identity | None = None  # a sweep's hold lapses with its process
    restore: tuple[str, ...] = ()  # the runs whose Plans a sweep has to bring back
    user: str = field(default_factory=user_name)
    since: str = field(default_factory=units.timestamp)

    @property
    def path(self) -> Path:
        stem = self.name or ("_sweep" if self.sweep else "_node")
        return storage.state_dir() / "holds" / f"{stem}.json"

    @property
    def stands(self) -> bool:
        return (self.until is None or time.time() < self.until) and (self.sweep is None or self.sweep.alive)

    def take(self) -> None:
        storage.write_json(self.path, self)

    def release(self) -> None:
        self.path.unlink(missing_ok=True)

    def __str__(self) -> str:
        rest = f" for {units.span(self.until - time.time())} more" if self.until else ""
        why = f": {self.reason}" if self.reason else ""
        return f"{self.name or 'the node'} is held by {self.user} since {units.clock(self.since)}{rest}{why}"


def stored() -> list[Hold]:
    found = []
    for name in names_in("holds"):
        with suppress(FileNotFoundError):
            found.append(storage.decode(Hold, storage.read_json(storage.state_dir() / "holds" / name)))
    return found


def covering(name: str) -> Hold | None:
    return next((hold for hold in stored() if hold.stands and hold.name in (name, NODE)), None)
