"""A supervisor's interpreter. One that is started ahead imports while the command does, and is told its run later."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from launcher import storage
from launcher.host import owners
from launcher.host.processes import MARKER

NOT_PASSED_ON = ("NOTIFY_SOCKET", MARKER)
_COMMAND = (sys.executable, "-P", "-Xutf8", "-m", "launcher.supervise.main")
_ID_BYTES = 256
_ahead: list[tuple["subprocess.Popen[bytes]", socket.socket]] = []


def _environment() -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if name not in NOT_PASSED_ON}
    return env | {MARKER: "supervisor", "LAUNCH_STATE": str(storage.state_dir()), "MALLOC_ARENA_MAX": "1"}


@contextmanager
def started_ahead() -> Iterator[None]:
    """For the next `start`. If none comes, it is ended here; if this process is killed, it ends by itself."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            _COMMAND, env=_environment(), cwd="/", start_new_session=True,
            stdin=theirs.fileno(), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL,
        )  # fmt: skip
    _ahead.append((process, ours))
    try:
        yield
    finally:
        while _ahead:
            process, link = _ahead.pop()
            link.close()
            process.kill()
            process.wait()


def start(run_id: str, name: str, listener: socket.socket, log: IO[bytes]) -> tuple[int, IO[bytes]]:
    """Returns its pid and its standard input. If `name` has an owner, the supervisor becomes that one's child."""
    reading, writing = os.pipe()
    daemon = (*_COMMAND, run_id), _environment(), reading, log.fileno(), listener.fileno()
    with open(reading, "rb"):
        if name and (pid := owners.start_in_owner(name, *daemon)):
            return pid, open(writing, "wb")
        if started := _use_one_started_ahead(run_id, listener, log):
            os.close(writing)
            return started
        return owners.start_here(*daemon), open(writing, "wb")


def _use_one_started_ahead(run_id: str, listener: socket.socket, log: IO[bytes]) -> tuple[int, IO[bytes]] | None:
    if _ahead:
        process, link = _ahead.pop()
        with link, suppress(ConnectionError):
            socket.send_fds(link, [os.fsencode(run_id).ljust(_ID_BYTES)], [listener.fileno(), log.fileno()])
            return process.pid, open(link.detach(), "wb")
    return None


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
