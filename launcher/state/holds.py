"""A hold on one name or on the node: while it stands, nothing restarts by itself and `ensure` does nothing."""

import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

from launcher import storage, units
from launcher.errors import Damaged, LaunchError
from launcher.host.processes import Identity, user_name
from launcher.state.runs import names_in

NODE = ""


@dataclass(frozen=True)
class Hold:
    """An order that nothing starts by itself, for one name or for all."""

    name: str = NODE
    reason: str = ""
    until: float | None = None
    sweep: Identity | None = None  # A sweep's hold lapses with its process.
    restore: tuple[str, ...] = ()  # A sweep has set aside the intents with these run ids.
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
            found += _read(storage.state_dir() / "holds" / name)
    return found


def _read(path: Path) -> list[Hold]:
    """Somebody wanted a damaged hold, so it stands, for its own name only. A sweep's is in its reservations too."""
    try:
        data = storage.read_json(path)
        hold = storage.decode(Hold, data, path)
        if "since" not in data or hold.path != path:
            raise Damaged(f"{path} is damaged.")
        datetime.fromisoformat(hold.since)
    except (LaunchError, ValueError):
        name = NODE if path.stem == "_node" else path.stem
        unknown = Hold(name, f"{path} is damaged; `{f'launch release {name}'.strip()}` removes it", user="somebody")
        return [replace(unknown, since=_written(path))] if path.suffix == ".json" and path.stem != "_sweep" else []
    return [hold]


def _written(path: Path) -> str:
    return datetime.fromtimestamp(path.stat().st_mtime).astimezone().isoformat()


def covering(name: str) -> Hold | None:
    return next((hold for hold in stored() if hold.stands and hold.name in (name, NODE)), None)
