"""The door's listening sockets, which outlast each HAProxy so that new connections queue meanwhile."""

import ctypes
import errno
import os
import socket
from contextlib import suppress
from pathlib import Path

from launcher.errors import Busy, ConfigError
from launcher.host import ports, processes, unix_sockets
from launcher.host.processes import Identity

_BACKLOG = 4096
_SYS_PIDFD_GETFD = 438


def listen_on(host: str, port: int, beside: socket.socket | None = None) -> socket.socket:
    """`beside` is our own socket on this port, for another address. The two share the port only for this call."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    sharers = (listener, beside) if beside else ()
    try:
        for sharer in sharers:
            sharer.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        listener.bind((host, port))
        listener.listen(_BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise Busy(ports.in_use(port)) from None
        raise ConfigError(f"Cannot listen on {host}:{port}: {error.strerror}. Check HOST and PORT.") from None
    finally:
        for sharer in sharers:
            sharer.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 0)
    return listener


class InnerSocket:
    """The socket between HAProxy's tiers. It must never refuse, since the outer tier uses up its retries at once.

    If HAProxy made this socket, it would take the name from its predecessor a moment before it listened.
    """

    def __init__(self, folder: Path) -> None:
        self.path, self._draft = folder / "inner.sock", folder / ".inner.sock"
        self._listener: socket.socket | None = None

    def prepare(self) -> socket.socket:
        """Return the listening socket. A new one gets no connections until it is published."""
        if not (self._listener and self.path.exists()):
            self._listener = unix_sockets.listen_at(self._draft)
            self._draft.chmod(0o600)
        return self._listener

    def publish(self) -> None:
        with suppress(FileNotFoundError):  # It has its name already.
            self._draft.replace(self.path)


def borrow(owner: Identity, descriptor: int) -> socket.socket | None:
    """Return a copy of another process's socket. Many systems allow that only to root."""
    if (handle := processes.exit_descriptor(owner)) is None:
        return None
    copy = ctypes.CDLL(None).syscall(_SYS_PIDFD_GETFD, handle, descriptor, 0)
    os.close(handle)
    return socket.socket(fileno=copy) if copy >= 0 else None
