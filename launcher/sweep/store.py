"""A sweep is a folder: sweep.json, setups.json, one file for each finished cell, and the benchmark's log."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from launcher import storage
from launcher.errors import ConfigError
from launcher.records.runs import names_in
from launcher.storage import Json
from launcher.sweep.spec import Cell
from launcher.sweep.statistics import point_of


@dataclass(frozen=True)
class Sweep:
    id: str

    @property
    def dir(self) -> Path:
        return storage.state_dir() / "sweeps" / self.id

    def read(self) -> Json:
        return storage.read_json(self.dir / "sweep.json")

    def update(self, **changes: Any) -> None:
        storage.write_json(self.dir / "sweep.json", (self.read() if self.dir.exists() else {}) | changes)

    def cells(self) -> list[Json]:
        return sorted(map(storage.read_json, self.dir.glob("cells/[!.]*.json")), key=lambda cell: cell["at"])

    def write_cell(self, cell: Cell, **result: Any) -> None:
        point = "-".join(map(str, point_of(asdict(cell))))
        name = f"{cell.round}-{storage.digest(cell.arm)[:8]}-{point}.json"
        storage.write_json(self.dir / "cells" / name, asdict(cell) | result)


def newest_first(name: str | None = None) -> list[Sweep]:
    found = (sweep for sweep in map(Sweep, reversed(names_in("sweeps"))) if (sweep.dir / "sweep.json").exists())
    return [sweep for sweep in found if name in (None, sweep.read()["name"])]


def find(text: str | None) -> Sweep:
    """By id, or the newest of a name, or the newest of all."""
    if text in names_in("sweeps"):
        return Sweep(text or "")
    if not (found := newest_first(text and Path(text).name.removesuffix(".env"))):
        raise ConfigError(
            f"No sweep {f'called {text} ' if text else ''}has run here. `launch list` shows the sweep files."
        )
    return found[0]
