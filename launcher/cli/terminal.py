"""An operation in front of the user: its notes, its progress, and how it went."""

import functools
import os
import signal
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import TracebackType
from typing import TypedDict

from launcher import api, units
from launcher.api import monitoring
from launcher.cli.output import Progress, coloured, print_lines, say
from launcher.errors import LaunchError, Say
from launcher.state.runs import Run
from launcher.state.status import State, Status


class Listeners(TypedDict):
    say: Say
    progress: api.Progress


class Terminal:
    """SIGTERM interrupts as Ctrl-C does. Of a failed start, it also tells what has come back."""

    def __init__(self) -> None:
        self._progress, self._began = Progress(), time.monotonic()

    def __enter__(self) -> "Terminal":
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGHUP, lambda *_: None)  # A dropped ssh session leaves the operation alone.
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self._progress.clear()
        for name in getattr(error, "restored", ()):
            self.announce(api.status(name)[0])

    @property
    def listeners(self) -> Listeners:
        return {"say": self.say, "progress": self.progress}

    def say(self, text: str) -> None:
        self._progress.clear()
        say(text)

    def progress(self, status: Status) -> None:
        self._progress(_label(Run(status.run_id), status.name), status.state, status.phase)

    def announce(self, run: api.RunInfo) -> None:
        """The time is the whole command's: checks, waits and the old run's stop count too."""
        self._progress.clear()
        is_up = run.state in (State.READY, State.DEGRADED)
        took = f" after {units.span(time.monotonic() - self._began)}" if is_up and run.is_new else ""
        copies = f", {len(run.replicas)} replicas" if len(run.replicas) > 1 else ""
        print(f"{run.name} is {coloured(run.state)} at {run.url}{took} (run {run.run_id}{copies})", flush=True)
        say(*([run.reason] if is_up and run.reason else []), *(f"warning: {text}" for text in run.warnings.values()))


def announce_start(terminal: Terminal, run: api.RunInfo) -> None:
    if run.state is State.STOPPED:  # A run in the foreground ends this way.
        return
    if not run.is_new:
        print(f"{run.name} is already running, unchanged.", flush=True)
    terminal.announce(run)


@functools.cache
def _label(run: Run, name: str) -> str:
    with suppress(LaunchError, OSError):
        if run.setup.replicas > 1:
            return f"{name}, replica {run.read_record().replica}"
    return name


def notify_systemd(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
            link.sendto(message.encode(), f"\0{address[1:]}" if address[0] == "@" else address)


class ForegroundTerminal(Terminal):
    def __init__(self) -> None:
        super().__init__()
        self._logs: dict[str, Callable[[bool], Iterable[str]]] = {}
        self._told = ""

    def __enter__(self) -> "ForegroundTerminal":
        super().__enter__()
        signal.signal(signal.SIGHUP, signal.default_int_handler)
        return self

    def progress(self, status: Status) -> None:
        run = Run(status.run_id)
        if run.id not in self._logs:
            self._logs = {run.id: monitoring.log_reader(run)}
        with suppress(OSError):
            print_lines(self._logs[run.id](status.has_ended))
        door_url = run.read_record().door_url
        where = f" at {door_url or status.url}" if status.is_serving else ""
        line = f"{status.name} is {status.state}{where}: {status.reason}".rstrip(": ")
        if line != self._told:
            say(line)
            self._told = line
            ready = "\nREADY=1" if status.is_serving else ""
            notify_systemd(f"STATUS={line.splitlines()[0]}{ready}")
