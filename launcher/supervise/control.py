"""The supervisor's socket, from outside: one JSON line in, the run's status out."""

import json
import select
import socket
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from launcher.host import unix_sockets
from launcher.state.runs import Run, identity
from launcher.storage import Json

PROTOCOL = 1
_NAME = "control.sock"


def listen(run: Run) -> socket.socket:
    return unix_sockets.listen_at(run.dir / _NAME)


def remove(run: Run) -> None:
    with suppress(OSError):  # The folder may be gone or read-only; a socket that nobody listens on does no harm.
        (run.dir / _NAME).unlink()


def ask(run: Run, do: str, timeout: float = 10, **arguments: Any) -> Json | None:
    """Return None where no supervisor answers."""
    return unix_sockets.ask(run.dir / _NAME, timeout, {"protocol": PROTOCOL, "do": do, **arguments})


def follow(run: Run, every: float) -> Iterator[Json]:
    """Yield the status at each change, and again every so often, until the supervisor goes or freezes."""
    status, received = None, b""
    try:
        with unix_sockets.asking(run.dir / _NAME, 10, {"protocol": PROTOCOL, "do": "follow"}) as link:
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
