"""`--foreground`: stay with a run, show its logs, and stop it on a signal. For terminals, systemd and Slurm."""

import os
import socket
from collections.abc import Callable
from contextlib import suppress

from launcher.cli import outcome
from launcher.cli.logs import Follower
from launcher.cli.output import say
from launcher.operate import custody
from launcher.records.runs import SERVING, Run
from launcher.storage import Json


def notify_systemd(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
            link.sendto(message.encode(), f"\0{address[1:]}" if address[0] == "@" else address)


def attend(run: Run, when_up: Callable[[], None]) -> int:
    logs = Follower(run, [program.name for program in run.plan.programs])
    told = ""

    def progress(status: Json) -> None:
        nonlocal told
        with suppress(OSError):
            logs.print_new()
        state, is_up = status["state"], status["state"] in SERVING
        where = f" at {status['url']}" if is_up else ""
        line = f"{status['name']} is {state}{where}: {status['reason']}".rstrip(": ")
        if line != told:
            say(told := line)
            change = "\nREADY=1" if is_up else "\nSTOPPING=1" if state == "stopping" else ""
            notify_systemd(f"STATUS={line.splitlines()[0]}{change}")
            if is_up:
                when_up()

    status = custody.wait(run, lambda status: False, progress)
    return 0 if status["state"] == "stopped" else outcome.tell_end(run, status)
