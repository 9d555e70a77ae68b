"""Reading a run's logs as they grow, and never a secret that is still to be overwritten in them."""

import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, tzinfo
from functools import cached_property
from pathlib import Path

from launcher.config import secrets
from launcher.errors import LaunchError
from launcher.oncall import disclosure, log_reading
from launcher.state.runs import Run
from launcher.supervise import control


class Follower:
    def __init__(
        self, run: Run, programs: list[str], label: str = "", since: float = 0, with_routine: bool = False
    ) -> None:
        """`label` tells this run's lines from those of other replicas."""
        self._run, self._offsets = run, dict.fromkeys(programs, 0)
        self._label, self._since, self._with_routine = label, since, with_routine
        self._is_first = True

    @cached_property
    def _hidden(self) -> list[str]:
        return disclosure.secrets_of(self._run)

    def new_lines(self, last: int | None = None, is_last: bool = False) -> Iterator[str]:
        """With several programs, each line names its own. Half a line waits for its end, unless this `is_last`."""
        if not self._is_first and all(self._size(program) == offset for program, offset in self._offsets.items()):
            return
        clean = self._scrubbed_sizes()
        for program in self._offsets:
            title = " ".join(filter(None, (self._label, program if len(self._offsets) > 1 else "")))
            lines = self._new_lines(program, clean.get(program, self._size(program)), is_last)
            for line in log_reading.choose(lines, last, self._since, self._with_routine, self._zone(program)):
                shown = line if program in clean else secrets.redact(line, self._hidden)
                yield f"{title} | {shown}" if title else shown
        self._is_first = False

    def _zone(self, program: str) -> tzinfo | None:
        """A container's clock shows UTC, unless it is given a zone."""
        if not self._since or not (container := self._run.plan.container):
            return None
        rank = next((rank for rank in self._run.plan.ranks if rank.name == program), None)
        has_zone = any("TZ=" in word or "/etc/localtime" in word for word in container.args)
        return UTC if rank and not has_zone and "TZ" not in rank.env else None

    def _path(self, program: str) -> Path:
        if program == "door" and (port := self._run.read_record().door_port):
            from launcher.door.history import log_path

            return log_path(port)
        return self._run.log(program)

    def _size(self, program: str) -> int:
        with suppress(FileNotFoundError):
            return self._path(program).stat().st_size
        return 0

    def _scrubbed_sizes(self) -> dict[str, int]:
        """Return how much of each log the supervisor has just cleaned. Without one that can, we redact as we print."""
        with suppress(LaunchError):
            return dict((control.ask(self._run, "scrub", timeout=3) or {}).get("sizes", {}))
        return {}

    def _new_lines(self, program: str, end: int, is_last: bool) -> Iterator[str]:
        path, offset = self._path(program), self._offsets[program]
        if self._is_first:
            with suppress(FileNotFoundError):
                if path.stat().st_mtime < self._since:  # Its lines may bear no times.
                    self._offsets[program] = end
                    return
            with suppress(FileNotFoundError), path.with_name(f"{path.name}.1").open("rb") as older:
                yield from map(os.fsdecode, older)
        offset = offset if offset <= end else 0  # It has been capped.
        with suppress(FileNotFoundError), path.open("rb") as file:
            file.seek(offset)
            while line := file.readline(end - offset):
                if not (is_last or line.endswith(b"\n")):
                    break
                offset += len(line)
                yield os.fsdecode(line if line.endswith(b"\n") else line + b"\n")
        self._offsets[program] = offset
