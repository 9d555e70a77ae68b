"""`--foreground`: show a run's logs and states, and stop it on a signal. For terminals, systemd and Slurm."""

import os
import signal
import socket
from contextlib import suppress

from launcher.cli.follower import Follower
from launcher.cli.outcome import Terminal
from launcher.cli.output import say
from launcher.records.runs import Run
from launcher.records.status import Status


def notify_systemd(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
            link.sendto(message.encode(), f"\0{address[1:]}" if address[0] == "@" else address)


class Foreground(Terminal):
    def __init__(self) -> None:
        super().__init__()
        self._logs: dict[str, Follower] = {}
        self._told = ""

    def __enter__(self) -> "Foreground":
        super().__enter__()
        signal.signal(signal.SIGHUP, signal.default_int_handler)
        return self

    def progress(self, status: Status) -> None:
        run = Run(status.run_id)
        if run.id not in self._logs:
            self._logs = {run.id: Follower(run, [program.name for program in run.plan.programs])}
        with suppress(OSError):
            self._logs[run.id].print_new(is_last=status.has_ended)
        door_url = run.read_record().door_url
        where = f" at {door_url or status.url}" if status.is_serving else ""
        line = f"{status.name} is {status.state}{where}: {status.reason}".rstrip(": ")
        if line != self._told:
            say(line)
            self._told = line
            ready = "\nREADY=1" if status.is_serving else ""
            notify_systemd(f"STATUS={line.splitlines()[0]}{ready}")
