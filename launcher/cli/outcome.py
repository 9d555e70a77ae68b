"""An operation in front of the user: its notes, its progress, and how it went."""

import functools
import signal
import time
from contextlib import suppress
from types import TracebackType
from typing import TypedDict

from launcher import api, units
from launcher.cli.output import Progress, coloured, say
from launcher.errors import LaunchError
from launcher.records.runs import Run
from launcher.records.status import State, Status


class Listeners(TypedDict):
    say: api.Say
    progress: api.Progress


class Terminal:
    """SIGTERM interrupts as Ctrl-C does. Of a failed start, it also tells what has come back."""

    def __init__(self) -> None:
        self._progress, self._began = Progress(), time.monotonic()

    def __enter__(self) -> "Terminal":
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGHUP, lambda *_: None)  # a dropped ssh session leaves the operation alone
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self._progress.__exit__()
        for name in getattr(error, "restored", ()):
            self.announce(api.status(name)[0])

    @property
    def listeners(self) -> Listeners:
        return {"say": self.say, "progress": self.progress}

    def say(self, text: str) -> None:
        self._progress.__exit__()
        say(text)

    def progress(self, status: Status) -> None:
        self._progress(status.to_json() | {"name": _label(Run(status.run_id), status.name)})

    def announce(self, run: api.RunInfo) -> None:
        """The time is the whole command's: checks, waits and the old run's stop count too."""
        self._progress.__exit__()
        is_up = run.state in (State.READY, State.DEGRADED)
        took = f" after {units.span(time.monotonic() - self._began)}" if is_up and run.is_new else ""
        copies = f", {len(run.replicas)} replicas" if len(run.replicas) > 1 else ""
        print(f"{run.name} is {coloured(run.state)} at {run.url}{took} (run {run.run_id}{copies})", flush=True)
        say(*([run.reason] if is_up and run.reason else []), *(f"warning: {text}" for text in run.warnings.values()))
        if run.is_new and is_up and (door := _at_the_door(run)):
            say(door)


def announce_start(terminal: Terminal, run: api.RunInfo) -> None:
    if run.state is State.STOPPED:  # as a run in the foreground ends
        return
    if not run.is_new:
        print(f"{run.name} is already running, unchanged.", flush=True)
    terminal.announce(run)


def start_plainly(name: str) -> int:
    """`launch NAME` with no option."""
    with Terminal() as terminal:
        announce_start(terminal, api.up(name, **terminal.listeners))
    return 0


@functools.cache
def _label(run: Run, name: str) -> str:
    with suppress(LaunchError, OSError):
        if run.setup.replicas > 1:
            return f"{name}, replica {run.read_record().replica}"
    return name


def _at_the_door(run: api.RunInfo) -> str:
    counts = [Run(replica["run_id"]).read_status().requests or {} for replica in run.replicas]
    waited, failed = (sum(count.get(key, 0) for count in counts) for key in ("waited", "failed"))
    longest = max((count.get("longest_wait", 0) for count in counts), default=0)
    return (
        f"At the door, {waited} requests waited up to {longest:.1f} s, and {failed} failed." if waited or failed else ""
    )
