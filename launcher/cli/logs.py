"""Printing a run's logs."""

import os
import sys
from collections import deque
from contextlib import suppress

from launcher.records.runs import Run


class Follower:
    def __init__(self, run: Run, programs: list[str]) -> None:
        self._run, self._offsets = run, dict.fromkeys(programs, 0)

    def print_new(self, last: int | None = None) -> None:
        """With several programs, each line names its own."""
        for program, offset in self._offsets.items():
            prefix = f"{program} | ".encode() if len(self._offsets) > 1 else b""
            with suppress(FileNotFoundError), self._run.log(program).open("rb") as file:
                file.seek(offset if offset <= os.fstat(file.fileno()).st_size else 0)
                lines = deque(file, last)
                self._offsets[program] = file.tell()
                sys.stdout.buffer.writelines(prefix + line for line in lines)
        sys.stdout.flush()
