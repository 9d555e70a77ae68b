"""Whether a port is free, and who listens on it."""

import errno
import os
import socket
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path

from launcher.errors import ConfigError
from launcher.host import processes

WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_LISTENING, _ROW_BYTES = "0A", 150


def is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or host.startswith("127.")


def url(host: str, port: int | str, tls: bool = False) -> str:
    host = WILDCARDS.get(host, host)
    return f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


def _bind(host: str, port: int) -> int | None:
    """Without SO_REUSEPORT, which would let two servers share the port unnoticed."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
            return int(probe.getsockname()[1])
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            return None
        raise ConfigError(f"Cannot listen on {host}:{port}: {error.strerror}. Check HOST and PORT.") from None


def is_free(host: str, port: int) -> bool:
    return _bind(host, port) is not None


def pick(host: str, taken: Container[int]) -> int:
    while (port := _bind(host, 0)) is None or port in taken:
        pass
    return port


def accepts(host: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((WILDCARDS.get(host, host), port), timeout=1) as link:
        return bool(link.getsockname() != link.getpeername())  # Linux can connect a socket to itself
    return False


def is_listener(held: Container[str], port: int) -> bool:
    """Whether one of these open files listens on the port."""
    return any(listener in held for listener in _listening_sockets(port))


def describe_listener(port: int) -> str:
    sockets = set(_listening_sockets(port))
    owners = (entry.pid for entry in processes.table() if sockets & open_files(entry.pid))
    return next(map(processes.describe, owners), "another process")


def _listening_sockets(port: int) -> Iterator[str]:
    """A row at a time: listeners come first, and the kernel takes milliseconds over the rest."""
    for path in sorted(Path("/proc/net").glob("tcp*")):
        with path.open("rb", buffering=_ROW_BYTES) as table:
            for row in (line.decode().split() for line in table):
                if row[3] == _LISTENING and row[1].endswith(f":{port:04X}"):
                    yield f"socket:[{row[9]}]"


def open_files(pid: int) -> set[str]:
    found = set()
    with suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                found.add(os.readlink(f"/proc/{pid}/fd/{name}"))
    return found
