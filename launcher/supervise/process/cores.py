"""The processes inside an engine without which no token comes, and how one of them ended.

vLLM exits with code 0 when its core is killed, and logs no signal. A core is its child, not ours, so we hold a pidfd.
"""

import asyncio
import fcntl
import os
import re
import signal
import struct
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from launcher.host import processes
from launcher.host.processes import Identity

_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 8  # Linux has these from 6.15 on.
_PIDFD_INFO = struct.Struct("Q52xi")
_OOM_WINDOW = 30.0  # A large process takes many seconds to die.


class Death(NamedTuple):
    program: str
    who: str
    status: int | None  # This is what wait() gives, or None where the kernel no longer tells.
    is_oom: bool

    @property
    def signal(self) -> int:
        return os.WTERMSIG(self.status) if self.status and os.WIFSIGNALED(self.status) else 0

    @property
    def was_asked_for(self) -> bool:
        """Return whether it was asked to end, as when the server shuts its cores down."""
        return self.status in (0, signal.SIGTERM)

    def __str__(self) -> str:
        if self.is_oom or self.signal == signal.SIGKILL:
            return f"{self.who} was killed by signal 9, {'' if self.is_oom else 'not '}from the kernel's OOM killer"
        if self.signal:
            return f"{self.who} was killed by signal {self.signal} ({signal.strsignal(self.signal)})"
        if self.status is None:
            return f"{self.who} ended"
        return f"{self.who} exited with code {os.WEXITSTATUS(self.status)}"


class Core(NamedTuple):
    program: str
    who: str
    descriptor: int


class Cores:
    def __init__(self) -> None:
        self.living: dict[Identity, Core] = {}
        self.is_impaired = False  # One is stopped or dead.
        self.one_has_ended = asyncio.Event()
        self._death: Death | None = None
        self._oom_kills: deque[tuple[float, int]] = deque()

    def track(self, program: str, family: Iterable[Identity], titles: tuple[str, ...], owner: str) -> None:
        self.oom_killer_struck()
        for member in family:
            found = member.stat()
            if member in self.living or not found or not found.title.startswith(titles):
                continue
            if (descriptor := processes.exit_descriptor(member)) is not None:
                role = "worker" if "Worker" in found.title else "core"
                self.living[member] = Core(program, f"{owner}'s {role} (pid {member.pid})", descriptor)
                asyncio.get_running_loop().add_reader(descriptor, self._ended, member)

    def first_death(self) -> Death | None:
        """Return the first end of a core, since the later ones follow from it."""
        for member in [member for member in self.living if not member.stat() or member.is_dying]:
            self._ended(member)
        return self._death

    def forgive(self) -> None:
        self._death = None

    def of_program(self, program: str) -> list[Identity]:
        return [member for member, core in self.living.items() if core.program == program]

    def forget(self, program: str = "") -> None:
        for member in self.of_program(program) if program else list(self.living):
            self._release(member)
        if not program or (self._death and self._death.program == program):
            self.forgive()

    def oom_killer_struck(self) -> bool:
        """Return whether it struck just now, anywhere on this machine.

        It has to be asked regularly, since the kernel keeps only a count.
        """
        now, count = time.monotonic(), oom_kills()
        while len(self._oom_kills) > 1 and self._oom_kills[0][0] < now - _OOM_WINDOW:
            self._oom_kills.popleft()
        self._oom_kills.append((now, count))
        return count > self._oom_kills[0][1]

    def _ended(self, member: Identity) -> None:
        core = self.living[member]
        status = _wait_status(member, core.descriptor)
        self._release(member)
        self.one_has_ended.set()
        if not self._death:
            is_oom = status in (None, signal.SIGKILL) and self.oom_killer_struck()
            self._death = Death(core.program, core.who, status, is_oom)

    def _release(self, member: Identity) -> None:
        descriptor = self.living.pop(member).descriptor
        asyncio.get_running_loop().remove_reader(descriptor)
        os.close(descriptor)


def oom_kills() -> int:
    with suppress(OSError):
        if found := re.search(r"\noom_kill (\d+)", Path("/proc/vmstat").read_text()):
            return int(found[1])
    return 0


def _wait_status(member: Identity, descriptor: int) -> int | None:
    """Read the status from the zombie; or, if its parent has collected it already, from the pidfd."""
    with suppress(OSError, IndexError):
        # This fails for another user's process, whose status would read as 0.
        os.readlink(f"/proc/{member.pid}/ns/pid")
        fields = Path(f"/proc/{member.pid}/stat").read_bytes().rpartition(b") ")[2].split()
        if int(fields[19]) == member.started:
            return int(fields[49])
    with suppress(OSError):
        mask, status = _PIDFD_INFO.unpack(
            fcntl.ioctl(descriptor, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
        )
        if mask & _PIDFD_INFO_EXIT:
            return int(status)
    return None
