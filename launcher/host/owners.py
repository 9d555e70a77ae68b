"""Starting a daemon inside the service that owns its name.

systemd, Slurm and a container know a service by its control group, which a process gets from its parent. So a
`--foreground` command listens in `owners/`, and other commands have it start their supervisors and doors.
"""

import json
import os
import socket
import struct
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from launcher import storage
from launcher.errors import LaunchError
from launcher.host import unix_sockets

_PATIENCE = 5  # A suspended owner must not hold up a start.
_YES = b"y"
_CREDENTIALS = struct.Struct("3i")  # The fields are pid, uid and gid.


def _folder() -> Path:
    return storage.state_dir() / "owners"


def _socket_of(name: str) -> Path:
    return _folder() / f"{storage.digest(name)[:16]}.sock"  # A name may be too long for a socket.


def _is_own_user(link: socket.socket) -> bool:
    credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.getuid())


def start_daemon(name: str, argv: Sequence[str], env: Mapping[str, str], stdin: int, log: int, listener: int) -> int:
    """Have the name's owner start it, or else start it here. Returns its pid."""
    daemon = argv, env, stdin, log, listener
    return (name and _start_in_owner(name, *daemon)) or _start_here(*daemon)


def _start_here(argv: Sequence[str], env: Mapping[str, str], stdin: int, log: int, listener: int) -> int:
    """The daemon gets the number of its listening socket as its last argument. Returns its pid."""
    return subprocess.Popen(
        [*argv, str(listener)], env=env, cwd="/", stdin=stdin, stdout=log, stderr=log, pass_fds=[listener],
        start_new_session=True,
    ).pid  # fmt: skip


def _start_in_owner(
    name: str, argv: Sequence[str], env: Mapping[str, str], stdin: int, log: int, listener: int
) -> int | None:
    """Have an owner start the daemon, and return its pid. Return None where no owner claims the name."""
    request = json.dumps({"name": name, "argv": list(argv), "env": dict(env)}).encode() + b"\n"
    for path in sorted(_folder().glob("*.sock"), key=lambda path: path != _socket_of(name)):
        with suppress(OSError, ValueError), unix_sockets.connect_to(path, _PATIENCE) as link:
            if not _is_own_user(link):
                continue
            link.sendall(request)
            # The files follow only a yes, or an owner that wakes up late would start a second daemon.
            if link.recv(1) == _YES:
                link.settimeout(None)
                socket.send_fds(link, [_YES], [stdin, log, listener])
                return int(link.recv(32))
    return None


def has_owner(name: str) -> bool:
    with suppress(OSError), unix_sockets.connect_to(_socket_of(name), _PATIENCE):
        return True
    return False


@contextmanager
def owning(name: str, claims: Callable[[str], bool]) -> Iterator[None]:
    """Meanwhile, this process starts the daemons of each name that it `claims`. An earlier owner keeps its place."""
    if has_owner(name):
        yield
        return
    storage.make_dir(_folder())
    with unix_sockets.listen_at(_socket_of(name)) as listener:
        threading.Thread(target=_serve, args=(listener, claims), daemon=True).start()
        try:
            yield
        finally:
            with suppress(OSError):
                _socket_of(name).unlink()
            listener.shutdown(socket.SHUT_RDWR)


def _serve(listener: socket.socket, claims: Callable[[str], bool]) -> None:
    with suppress(OSError):  # It has been shut down.
        while link := listener.accept()[0]:
            with link, suppress(OSError, ValueError, LaunchError):
                _answer(link, claims)


def _answer(link: socket.socket, claims: Callable[[str], bool]) -> None:
    link.settimeout(_PATIENCE)
    if not _is_own_user(link):
        return
    with link.makefile("rb") as lines:
        request = json.loads(lines.readline())
    if not claims(request["name"]):
        return
    link.sendall(_YES)
    files = socket.recv_fds(link, 1, 3)[1]
    try:
        stdin, log, listener = files
        pid = _start_here(request["argv"], request["env"], stdin, log, listener)
    finally:
        for file in files:
            os.close(file)
    link.sendall(b"%d" % pid)
    threading.Thread(target=_reap, args=(pid,), daemon=True).start()


def _reap(pid: int) -> None:
    with suppress(ChildProcessError):
        os.waitpid(pid, 0)
