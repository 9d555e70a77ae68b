"""The processes that an engine spawns. A parked one takes a new one's place only where nothing would tell them apart.

It is a real child of its parent, so `multiprocessing` waits for it and ends it as usual. Nothing is forked.
"""

from __future__ import annotations

import os
import resource
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass
from multiprocessing import util
from typing import Any

from .link import GO, GOING, READY, Link
from .recorder import Recorder

_PATIENCE = 5.0
_RESERVED = 200  # A parked child keeps these descriptors free, since it is handed its own by number.
_LIMITS = sorted({getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")})


def _surroundings() -> tuple[object, ...]:
    """Return what a child inherits, and libraries read as they are imported."""
    return os.getcwd(), os.sched_getaffinity(0)


@dataclass
class Parked:
    process: subprocess.Popen[bytes]
    link: Link
    environ: dict[str, str]
    surroundings: tuple[object, ...]
    is_ready: bool = False

    def take_over(self, code: str, files: list[int]) -> bool:
        numbers = [0, 1, 2, *sorted(set(files))]
        if (self.environ, self.surroundings) == (dict(os.environ), _surroundings()) and numbers[-1] < _RESERVED:
            limits = [resource.getrlimit(limit) for limit in _LIMITS]
            self.link.send(GO, numbers, numbers=numbers, code=code, limits=limits)
            answer = READY
            while answer == READY and self.link.has_news(_PATIENCE):
                answer = self.link.receive()["is"]
            if answer == GOING:
                self.link.close()
                self.process.returncode = 0  # From here on, `multiprocessing` collects the process.
                return True
        self.link.close()
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()
        return False


class Children:
    def __init__(self, archive: str, name: str, recorder: Recorder) -> None:
        self._archive, self._name, self._recorder = archive, name, recorder
        self.parked: dict[int, Parked] = {}
        self._count = 0
        self._spawn, util.spawnv_passfds = util.spawnv_passfds, self._intercept  # type: ignore[assignment]

    def _command(self, number: int, link: str) -> list[str]:
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        return [sys.executable, *flags, self._archive, f"{self._name}.{number}", link]

    def park(self, number: int, environ: dict[str, str]) -> None:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            argv = [*self._command(number, str(theirs.fileno())), *sys.argv]
            process = subprocess.Popen(argv, env=environ, pass_fds=[theirs.fileno()])
        self.parked[number] = Parked(process, Link(ours), environ, _surroundings())

    def _intercept(self, path: Any, arguments: Any, files: Any) -> int:
        if arguments[-1] != "--multiprocessing-fork":
            return int(self._spawn(path, arguments, files))
        number, self._count = self._count, self._count + 1
        is_plain = os.fsdecode(path) == sys.executable and self._recorder.is_wanted  # --numa-bind puts a wrapper there.
        self._recorder.note_spawn(is_plain)
        if is_plain and (parked := self.parked.pop(number, None)) and parked.take_over(arguments[-2], files):
            return parked.process.pid
        return int(self._spawn(path, [*self._command(number, ""), *arguments[-3:]] if is_plain else arguments, files))


def reserve_descriptors() -> list[int]:
    """Hold the low descriptors in a child, before it opens anything."""
    held = [os.open(os.devnull, os.O_RDONLY)]
    while held[-1] < _RESERVED:
        held.append(os.dup(held[0]))
    return held


def become_spawned(order: dict[str, Any], reserved: list[int]) -> None:
    """Take what a new child would have inherited."""
    for number in reserved:
        os.close(number)
    for file, number in zip(order["files"], order["numbers"]):  # noqa: B905 (Python 3.9)
        os.dup2(file, number)
        os.close(file)
    for limit, amounts in zip(_LIMITS, order["limits"]):  # noqa: B905
        resource.setrlimit(limit, tuple(amounts))
