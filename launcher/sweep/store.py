"""A sweep is a folder: sweep.json, setups.json, one file for each finished cell, and the benchmark's log."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from launcher import storage, units
from launcher.errors import ConfigError, LaunchError
from launcher.state import diff
from launcher.state.diff import Facts
from launcher.state.runs import Run, names_in
from launcher.state.status import Shape
from launcher.storage import Json
from launcher.sweep.judge.statistics import point_of
from launcher.sweep.spec import Cell

_SECTIONS = ("packages", "overlay files", "image", "machine", "settings")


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

    def begin(self, facts: Json) -> None:
        """Record a new sweep, or that an old one goes on."""
        old = self.read() if self.dir.exists() else {"started_at": units.timestamp(), "outputs": {}}
        self.update(**old | facts | {"id": self.id, "problems": [], "ended_at": None})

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
    """Find a sweep by id, or the newest of a name, or the newest of all."""
    if text in names_in("sweeps"):
        return Sweep(text or "")
    if not (found := newest_first(text and Path(text).name.removesuffix(".env"))):
        raise ConfigError(
            f"No sweep {f'called {text} ' if text else ''}has run here. `launch list` shows the sweep files."
        )
    return found[0]


def traffic_of(name: str) -> Shape | None:
    """Return the shape that the newest sweep of this name was made to. Production has served more since."""
    stored = next((sweep.read().get("traffic") for sweep in newest_first(name)), None)
    return Shape(**stored) if stored else None


def _setup_of(run: Run) -> Facts:
    record, status, everything = run.read_record(), run.read_status(), diff.run_facts(run.whole())
    engine, git = status.engine or record.engine, record.git or {}
    return {
        "engine": {
            "version": f"{run.plan.kind.title} {engine.get('version') or '(version unknown)'}",
            "files": engine.get("fingerprint", "")[:12] or None,
        },
        "model": {"name": run.plan.model, "revision": status.model_revision},
        **{section: everything.get(section, {}) for section in _SECTIONS},
        "caller's environment": run.plan.tuning,
        "configs": {"commit": git["commit"][:12] + (" with edits" if git["dirty"] else "")} if git else {},
    }


def keep_setup(sweep: Sweep, arm: str, run: Run) -> None:
    if arm not in (kept := _kept(sweep)):
        storage.write_json(sweep.dir / "setups.json", {"arms": kept | {arm: _setup_of(run)}})


def setups(sweep: Sweep) -> dict[str, Facts]:
    """Return the set-ups by arm. For a sweep that kept none, from those of its runs that are still there."""
    found = _kept(sweep)
    for arm, run_id in {cell["arm"]: cell["run_id"] for cell in sweep.cells() if cell["ran"]}.items():
        if arm not in found:
            with suppress(OSError, LaunchError):
                found[arm] = _setup_of(Run(run_id))
    return found


def _kept(sweep: Sweep) -> dict[str, Facts]:
    path = sweep.dir / "setups.json"
    return storage.read_json(path)["arms"] if path.exists() else {}
