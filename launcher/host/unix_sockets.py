"""Unix sockets in the state folder. Whoever may enter the folder may connect."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from launcher import storage

_BACKLOG = 4096


@contextmanager
def _address(path: Path) -> Iterator[str]:
    """Through a descriptor, since a socket's path may have only 107 bytes."""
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
