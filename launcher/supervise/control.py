"""The supervisor's socket, from outside: one JSON line in, the run's status out."""

import json
import select
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from launcher.errors import BY_CODE
from launcher.host import unix_sockets
from launcher.records.runs import Run, identity
from launcher.storage import Json

PROTOCOL = 1
_NAME = "control.sock"


def listen(run: Run) -> socket.socket:
    return unix_sockets.listen_at(run.dir / _NAME)


def remove(run: Run) -> None:
    with suppress(OSError):  # the folder may be gone or read-only; a socket that nobody listens on does no harm
        (run.dir / _NAME).unlink()


@contextmanager
def _asking(run: Run, timeout: float, request: Json) -> Iterator[socket.socket]:
    with unix_sockets.connect_to(run.dir / _NAME, timeout) as link:
        link.sendall(json.dumps({"protocol": PROTOCOL, **request}).encode() + b"\n")
        yield link


def ask(run: Run, do: str, timeout: float = 10, **arguments: Any) -> Json | None:
    """None where no supervisor answers."""
    try:
        with _asking(run, timeout, {"do": do, **arguments}) as link, link.makefile("rb") as replies:
            reply: Json = json.loads(replies.readline())
    except (OSError, ValueError):
        return None
    if "error" in reply:
        raise BY_CODE[reply["code"]](reply["error"])
    return reply


def follow(run: Run, every: float) -> Iterator[Json]:
    """The status at each change, and again every so often, until the supervisor goes or freezes."""
    status, received = None, b""
    try:
        with _asking(run, 10, {"do": "follow"}) as link:
            while True:
                if status is None or select.select([link], [], [], every)[0]:
                    if not (chunk := link.recv(2**16)):
                        return
                    *lines, received = (received + chunk).split(b"\n")
                    for status in map(json.loads, lines):
                        yield status
                elif (supervisor := identity(status["supervisor"])) and supervisor.frozen:
                    return
                else:
                    yield status
    except (ConnectionError, FileNotFoundError, NotADirectoryError, TimeoutError, BlockingIOError):
        return
