"""Unix sockets in the state folder. Whoever may enter the folder may connect."""

import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from launcher import storage
from launcher.errors import BY_CODE
from launcher.storage import Json

_BACKLOG = 4096


@contextmanager
def _address(path: Path) -> Iterator[str]:
    """Reach the path through a descriptor, since a socket's path may have only 107 bytes."""
    folder = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def listen_at(path: Path, kind: int = socket.SOCK_STREAM) -> socket.socket:
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX, kind)
    with _address(path) as address:
        listener.bind(address)
    storage.share_like_parent(path)
    listener.listen(_BACKLOG)
    return listener


def connect_to(path: Path, timeout: float) -> socket.socket:
    with socket.socket(socket.AF_UNIX) as link, _address(path) as address:
        link.settimeout(timeout)
        link.connect(address)
        return link.dup()


@contextmanager
def asking(path: Path, timeout: float, request: Json) -> Iterator[socket.socket]:
    with connect_to(path, timeout) as link:
        link.sendall(storage.to_json(request).encode() + b"\n")
        yield link


def ask(path: Path, timeout: float, request: Json) -> Json | None:
    """Exchange one JSON line each way. None where nobody answers; an error that is answered is raised."""
    try:
        with asking(path, timeout, request) as link, link.makefile("rb") as replies:
            reply: Json = json.loads(replies.readline())
    except (OSError, ValueError):
        return None
    if "error" in reply:
        raise BY_CODE[reply["code"]](reply["error"])
    return reply
