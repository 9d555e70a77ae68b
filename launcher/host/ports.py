"""Whether a port is free, and who listens on it."""

import errno
import os
import random
import socket
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path

from launcher import units
from launcher.errors import Busy, ConfigError
from launcher.host import processes

WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}
AUTO_PORTS = "LAUNCH_AUTO_PORTS"
# Linux gives any connection, and any bind to port 0, a port of 32768-60999, even one that an engine is about to bind.
_ABOVE_EPHEMERAL = "61000-65535"
_LISTENING, _ROW_BYTES = "0A", 150
_CONNECTED = ("01", "03")  # A connection in these states is established, or about to be.


def is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or host.startswith("127.")


def url(host: str, port: int | str, tls: bool = False) -> str:
    host = WILDCARDS.get(host, host)
    return f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


def _can_bind(host: str, port: int, reuses_address: bool) -> bool:
    """Try it without SO_REUSEPORT, which would let two servers share the port unnoticed."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, reuses_address)
            probe.bind((host, port))
            return True
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            return False
        raise ConfigError(f"Cannot listen on {host}:{port}: {error.strerror}. Check HOST and PORT.") from None


def is_free(host: str, port: int) -> bool:
    return _can_bind(host, port, reuses_address=True)


def pick(host: str, taken: Container[int]) -> int:
    """Pick a port with no socket at all: vLLM binds long before it listens, and not every service reuses addresses."""
    text = os.environ.get(AUTO_PORTS) or _ABOVE_EPHEMERAL
    try:
        candidates = units.indices(text)
    except ValueError:
        candidates = []
    if not candidates or 0 in candidates:
        raise ConfigError(f"{AUTO_PORTS}={text}: expected ports from 1 to 65535, each once, as in {_ABOVE_EPHEMERAL}.")
    random.shuffle(candidates)  # Launchers in two containers do not see each other's leases.
    for port in candidates:
        if port not in taken and _can_bind(host, port, reuses_address=False):
            return port
    raise Busy(f"No port of {text} is free on {host}. Give {AUTO_PORTS} a wider range.")


def accepts(host: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((WILDCARDS.get(host, host), port), timeout=1) as link:
        return bool(link.getsockname() != link.getpeername())  # Linux can connect a socket to itself.
    return False


def is_listener(held: Container[str], port: int) -> bool:
    """Return whether one of these open files listens on the port."""
    return any(listener in held for listener in _listening_sockets(port))


def in_use(port: int) -> str:
    return f"Port {port} is in use by {describe_listener(port)}. Stop that program yourself, or choose another PORT."


def describe_listener(port: int) -> str:
    sockets = set(_listening_sockets(port))
    owners = (entry.pid for entry in processes.table() if sockets & open_files(entry.pid))
    return next(map(processes.describe, owners), "another process")


def has_clients(port: int) -> bool:
    return any(_sockets(port, _CONNECTED))


def _listening_sockets(port: int) -> Iterator[str]:
    return _sockets(port, (_LISTENING,))


def _sockets(port: int, states: tuple[str, ...]) -> Iterator[str]:
    """Read a row at a time: listeners come first, and the kernel takes milliseconds over the rest."""
    for path in sorted(Path("/proc/net").glob("tcp*")):
        with path.open("rb", buffering=_ROW_BYTES) as table:
            for row in (line.decode().split() for line in table):
                if row[3] in states and row[1].endswith(f":{port:04X}"):
                    yield f"socket:[{row[9]}]"


def open_files(pid: int) -> set[str]:
    found = set()
    with suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                found.add(os.readlink(f"/proc/{pid}/fd/{name}"))
    return found
