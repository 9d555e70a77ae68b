"""The supervisor's socket, from outside: one JSON line in, the run's status out."""

import json
import os
import select
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from launcher import storage
from launcher.errors import BY_CODE
from launcher.records.runs import Run, identity
from launcher.storage import Json

PROTOCOL = 1
_NAME = "control.sock"


@contextmanager
def _address(run: Run) -> Iterator[str]:
    """Through a descriptor, since a socket's path may have only 107 bytes."""
    folder = os.open(run.dir, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{_NAME}"
    finally:
        os.close(folder)


def listen(run: Run) -> socket.socket:
    remove(run)
    listener = socket.socket(socket.AF_UNIX)
    with _address(run) as address:
        listener.bind(address)
    storage.share_like_parent(run.dir / _NAME)
    listener.listen(64)
    return listener


def remove(run: Run) -> None:
    with suppress(OSError):  # the folder may be gone or read-only; a socket that nobody listens on does no harm
        (run.dir / _NAME).unlink()


@contextmanager
def _asking(run: Run, timeout: float, request: Json) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX) as link, _address(run) as address:
        link.settimeout(timeout)
        link.connect(address)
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
    except (ConnectionError, FileNotFoundError, TimeoutError, BlockingIOError):
        return
