"""What an engine's start has imported and spawned, kept for the standbys of this run and of later ones."""

import json
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from launcher import storage
from launcher.errors import LaunchError
from launcher.plan.model import Plan
from launcher.standby.in_engine.recorder import FAILED, LEARNT

_RUN_DIR = "${LAUNCH_RUN_DIR}"
_KEPT = 20
_MOST_AVOIDED = 4


@dataclass(frozen=True)
class ImportTrace:
    steps: dict[str, list[list[Any]]] = field(default_factory=dict)  # The keys are the engine's processes.
    avoided: tuple[str, ...] = ()  # These modules fail or start CUDA when they are imported ahead.
    is_own: bool = True  # Otherwise the trace is another Plan's, on the same installation.

    def avoiding(self, module: str) -> "ImportTrace":
        """Each one costs a round of imports. So after a few, all that follows it goes too."""
        names = [[step[1] for step in steps if isinstance(step[1], str)] for steps in self.steps.values()]
        later = (name for listed in names if module in listed for name in listed[listed.index(module) :])
        more = later if len(self.avoided) >= _MOST_AVOIDED else [module]
        return replace(self, avoided=tuple(dict.fromkeys((*self.avoided, *more))))


class ImportTraces:
    """The traces that are stored on this machine for one rank of one installation."""

    def __init__(self, plan: Plan, run_dir: Path) -> None:
        installation = [plan.command, plan.container and plan.container.image_id, plan.ranks[0].name]
        self._folder = storage.state_dir() / "standbys" / storage.digest(installation)[:20]
        self._own = self._folder / f"{storage.digest(plan.identity())[:20]}.json"
        self._run_dir = json.dumps(str(run_dir))[1:-1]

    def _newest_first(self) -> list[Path]:
        return sorted(self._folder.glob("*.json"), key=lambda path: -path.stat().st_mtime_ns)

    def recall(self) -> ImportTrace | None:
        with suppress(OSError, LaunchError, ValueError, StopIteration):
            path = self._own if self._own.exists() else next(iter(self._newest_first()))
            stored = json.loads(path.read_text("utf-8").replace(_RUN_DIR, self._run_dir))
            return replace(storage.decode(ImportTrace, stored, path), is_own=path == self._own)
        return None

    def keep(self, trace: ImportTrace) -> None:
        with suppress(OSError):
            if trace.is_own:
                storage.write_text(self._own, storage.to_json(trace).replace(self._run_dir, _RUN_DIR), durable=False)
            for old in self._newest_first()[_KEPT:]:
                old.unlink()

    def forget(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def collect(folder: Path, hidden: Iterable[str]) -> dict[str, list[list[Any]]]:
    """Return what the processes have written, which ends their writing. A variable that holds a secret is left out."""
    steps: dict[str, list[list[Any]]] = {}
    for file in (folder / LEARNT).glob("*"):
        with suppress(OSError, ValueError):
            for kind, what, variables in map(json.loads, file.read_text("utf-8").splitlines()):
                told = {name: value for name, value in variables.items() if not any(s in (value or "") for s in hidden)}
                own = steps.setdefault(file.name, [])
                own[:] = [step for step in own if step[1] != what] if kind == FAILED else [*own, [kind, what, told]]
    shutil.rmtree(folder / LEARNT, ignore_errors=True)
    return steps
