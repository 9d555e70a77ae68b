"""`launch logs`."""

import os
import sys
import time
from collections import deque
from contextlib import suppress
from typing import Annotated

import typer

from launcher.cli.common import AnyRoot, AnySite, Running
from launcher.errors import ConfigError
from launcher.operate import overview
from launcher.records.runs import ENDED, Run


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


def logs(
    name: Running = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the run ends.")] = False,
    lines: Annotated[int, typer.Option("--lines", "-n", min=0, help="The last lines of each log; 0 for all.")] = 200,
    process: Annotated[
        str | None, typer.Option("--process", "-p", help="engine, a service, a rank, hook or supervisor.")
    ] = None,
    root: AnyRoot = None,
    site: AnySite = None,
) -> None:
    """Print the logs of a name's newest run, or of a run id.

    Example: launch logs -f --process proxy
    """
    run = overview.find(name, stopped_too=True)
    programs = [program["name"] for program in run.record["plan"]["programs"]]
    if process and process not in (known := [*programs, "hook", "supervisor"]):
        raise ConfigError(f"This run has no process {process!r}. It has: {', '.join(known)}.")
    follower = Follower(run, [process] if process else programs)
    follower.print_new(lines or None)
    while follow:
        follow = run.status()["state"] not in ENDED
        time.sleep(0.1)
        follower.print_new()
