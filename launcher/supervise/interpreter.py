"""A supervisor's interpreter. One that is started ahead imports while the command does, and is told its run later."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from launcher import storage
from launcher.host.processes import MARKER

NOT_PASSED_ON = ("NOTIFY_SOCKET", MARKER)
_ID_BYTES = 256
_ahead: list[tuple["subprocess.Popen[bytes]", socket.socket]] = []


def _start(*arguments: str, **files: Any) -> "subprocess.Popen[bytes]":
    env = {name: value for name, value in os.environ.items() if name not in NOT_PASSED_ON}
    env |= {MARKER: "supervisor", "LAUNCH_STATE": str(storage.state_dir()), "MALLOC_ARENA_MAX": "1"}
    argv = [sys.executable, "-P", "-Xutf8", "-m", "launcher.supervise.main", *arguments]
    return subprocess.Popen(argv, env=env, cwd="/", start_new_session=True, **files)


@contextmanager
def started_ahead() -> Iterator[None]:
    """For the next `start`. If none comes, it is ended here; if this process is killed, it ends by itself."""
    ours, theirs = socket.socketpair()
    with theirs:
        _ahead.append((_start(stdin=theirs, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL), ours))
    try:
        yield
    finally:
        while _ahead:
            process, link = _ahead.pop()
            link.close()
            process.kill()
            process.wait()


def start(run_id: str, listener: socket.socket, log: IO[bytes]) -> tuple[int, IO[bytes]]:
    """Returns its pid and its standard input."""
    if _ahead:
        process, link = _ahead.pop()
        with link, suppress(ConnectionError):
            socket.send_fds(link, [os.fsencode(run_id).ljust(_ID_BYTES)], [listener.fileno(), log.fileno()])
            return process.pid, open(link.detach(), "wb")
    socket_fd = listener.fileno()
    process = _start(run_id, str(socket_fd), stdin=subprocess.PIPE, stdout=log, stderr=log, pass_fds=[socket_fd])
    assert process.stdin
    return process.pid, process.stdin


def wait_for_a_run() -> tuple[str, int]:
    """In one that was started ahead: the run's id and its socket. From here on, output goes to the run's log."""
    with socket.socket(fileno=os.dup(0)) as link:
        run_id, files, _, _ = socket.recv_fds(link, _ID_BYTES, 2)
    if not files:
        sys.exit()
    listener, log = files
    for stream in (1, 2):
        os.dup2(log, stream)
    os.close(log)
    return os.fsdecode(run_id).rstrip(), listener
