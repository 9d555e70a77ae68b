"""Writes down what a process imports and spawns, and with which variables, for the next standby to do ahead."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from types import FrameType
from typing import Any

LEARNT = "learnt"  # The supervisor takes this folder away once the start is over.
IMPORT, FAILED, SPAWN = "import", "failed", "spawn"


def changes(before: dict[str, str], after: dict[str, str]) -> dict[str, str | None]:
    return {name: after.get(name) for name in sorted({*before, *after}) if before.get(name) != after.get(name)}


def changed(environ: dict[str, str], by: dict[str, str | None]) -> dict[str, str]:
    return {name: value for name, value in {**environ, **by}.items() if value is not None}


def _callers(frame: FrameType | None) -> Iterator[str]:
    while frame:
        yield frame.f_code.co_name
        frame = frame.f_back


class Recorder:
    """A finder that finds nothing. It notes only the imports that no other import makes: the rest follow from those."""

    def __init__(self, folder: str, name: str) -> None:
        self.environ = dict(os.environ)
        self._file, self._pid, self._path = os.path.join(folder, LEARNT, name), os.getpid(), set(sys.path)
        self._last = ""

    @property
    def is_wanted(self) -> bool:
        return os.path.isdir(os.path.dirname(self._file))

    def find_spec(self, name: str, *_: object) -> None:
        callers = list(_callers(sys._getframe(2)))
        is_import = callers[0] == "_find_and_load_unlocked"  # Other callers only ask whether it is installed.
        if is_import and "_load_unlocked" not in callers and os.getpid() == self._pid:
            self._note_failure()
            if not PathFinder.find_spec(name.partition(".")[0], [at for at in sys.path if at not in self._path]):
                self._last = name
                self._write([IMPORT, name, self._variables()])

    def note_spawn(self, can_be_parked: bool) -> None:
        self._note_failure()
        self._write([SPAWN, can_be_parked, self._variables()])

    def _variables(self) -> dict[str, str | None]:
        return changes(self.environ, dict(os.environ))

    def _note_failure(self) -> None:
        if self._last and self._last not in sys.modules:
            self._write([FAILED, self._last, {}])
        self._last = ""

    def _write(self, step: list[Any]) -> None:
        try:
            with open(self._file, "a", encoding="utf-8") as file:
                file.write(json.dumps(step) + "\n")
        except OSError:
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
