"""Processes, known by pid, start time and boot id, and never by name."""

import functools
import os
import pwd
import signal
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from launcher.errors import Busy

# Every process that we start carries this variable, which finds those that left its tree.
MARKER = "LAUNCH_PROCESS"
_KILL_PATIENCE = 10  # A process that is stuck in the GPU driver survives SIGKILL.
_PR_SET_CHILD_SUBREAPER = 36
_SYS_PIDFD_OPEN = 434
# A start time maps to the pids and inodes of the processes from before it.
_older: dict[int, set[tuple[int, int]]] = {}


class Stat(NamedTuple):
    pid: int
    title: str
    state: str
    parent: int
    group: int
    session: int
    threads: int
    started: int

    @property
    def ended(self) -> bool:
        # A main thread turns zombie while the others still hold the process's memory and sockets.
        return self.state in "ZX" and self.threads <= 1


@functools.cache
def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


def _read(pid: int, name: str) -> str:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def stat(pid: int) -> Stat | None:
    head, _, tail = _read(pid, "stat").rpartition(") ")
    if not (fields := tail.split()):
        return None
    return Stat(pid, head.partition("(")[2], fields[0], *(int(fields[at]) for at in (1, 2, 3, 17, 19)))


def environment(pid: int) -> dict[str, str]:
    return dict(pair.split("=", 1) for pair in _read(pid, "environ").split("\0") if "=" in pair)


def table() -> list[Stat]:
    return list(filter(None, (stat(int(name)) for name in os.listdir("/proc") if name.isdigit())))


def table_since(start: int) -> list[Stat]:
    """Return the processes with this start time or a later. Older ones are read only once.

    A pid that is used again gets another inode in /proc.
    """
    listed = {(int(entry.name), entry.inode()) for entry in os.scandir("/proc") if entry.name.isdigit()}
    older, younger = listed & _older.get(start, set()), []
    for pid, inode in listed - older:
        if (found := stat(pid)) and found.started < start:
            older.add((pid, inode))
        elif found:
            younger.append(found)
    _older[start] = older
    return sorted(younger)


@dataclass(frozen=True)
class Identity:
    """A process, which a later one with the same pid is never taken for."""

    pid: int
    started: int
    boot: str

    @classmethod
    def of(cls, pid: int) -> "Identity":
        found = stat(pid)
        return cls(pid, found.started if found else -1, boot_id())

    @classmethod
    def own(cls) -> "Identity":
        return cls.of(os.getpid())

    def stat(self) -> Stat | None:
        found = stat(self.pid) if self.boot == boot_id() else None
        return found if found and found.started == self.started and not found.ended else None

    @property
    def alive(self) -> bool:
        return self.stat() is not None or (self.boot == boot_id() and _hidden(self.pid))

    @property
    def is_dying(self) -> bool:
        """Return whether its main thread has ended, while another still frees its memory."""
        found = self.stat()
        return found is not None and found.state == "Z"

    @property
    def frozen(self) -> bool:
        found = self.stat()
        return found is not None and found.state == "T"

    def signal(self, number: int) -> None:
        if self.stat():
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


def _hidden(pid: int) -> bool:
    """With hidepid, another user's process exists but is missing from /proc."""
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError) and stat(pid) is None
    return False


def family(
    marker: str, known: Iterable[Identity], adopts: Iterable[int] | None = (), born_after: int = 0
) -> list[Identity]:
    """Return the live processes that are known or carry the marker, and their descendants.

    A marker that ends in `/` covers a whole run. `adopts` lists the sessions whose orphans, handed to this
    process as subreaper, belong too; None takes in every orphan that bears no other marker.
    `born_after` is a start time that no member precedes.
    """
    own, everything = os.getpid(), table_since(born_after)
    members = {identity.pid for identity in known if identity.stat()}
    for entry in everything:
        if entry.pid in members or entry.ended:
            continue  # Reading the environment of a process that is stuck in the GPU driver can hang.
        carried = environment(entry.pid).get(MARKER, "")
        is_orphan = entry.parent == own and entry.group != os.getpgrp() and not carried
        is_marked = carried == marker or (marker.endswith("/") and carried.startswith(marker))
        if is_marked or (is_orphan and (adopts is None or entry.session in adopts) and _is_unmarked(entry.pid)):
            members.add(entry.pid)
    while children := {entry.pid for entry in everything if entry.parent in members} - members:
        members |= children
    alive = (entry for entry in everything if entry.pid in members - {own} and not entry.ended)
    return [Identity(entry.pid, entry.started, boot_id()) for entry in alive]


def _is_unmarked(pid: int) -> bool:
    """While a process begins or ends, its environment reads as empty, and so does its command line.

    Taken for an orphan then, a command of ours would be killed with the supervisor that it has just started.
    """
    return bool(_read(pid, "cmdline") and MARKER not in environment(pid) and _read(pid, "cmdline"))


def memory(members: Iterable[Identity]) -> int:
    """Return bytes of host memory, with what they share counted once."""
    import psutil

    total = 0
    for member in members:
        with suppress(psutil.Error):
            total += psutil.Process(member.pid).memory_full_info().pss
    return total


def become_subreaper() -> None:
    import ctypes

    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def exit_descriptor(identity: Identity) -> int | None:
    """Readable once the process has ended; None if it has already. Some Python builds lack os.pidfd_open."""
    import ctypes

    descriptor = int(ctypes.CDLL(None).syscall(_SYS_PIDFD_OPEN, identity.pid, 0))
    if identity.stat():
        if descriptor < 0:
            raise OSError("cannot watch a process: pidfd_open needs Linux 5.3 or later")
        return descriptor
    if descriptor >= 0:
        os.close(descriptor)
    return None


def user_name(uid: int | None = None) -> str:
    uid = os.getuid() if uid is None else uid
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def describe(pid: int) -> str:
    found = stat(pid)
    with suppress(OSError):
        if found:
            return f"pid {pid} ({found.title}, user {user_name(os.stat(f'/proc/{pid}').st_uid)})"
    return f"pid {pid} (not visible from here)"


def kill(members: list[Identity], began: float) -> None:
    """Send a family one round of SIGKILL. Raises Busy once the rounds since `began` have taken too long."""
    if time.monotonic() > began + _KILL_PATIENCE:
        raise Busy(f"{describe(members[0].pid)} survives SIGKILL; the machine may need a reboot")
    for member in members:
        with suppress(PermissionError):
            member.signal(signal.SIGKILL)


def kill_family(marker: str, known: Sequence[Identity] = ()) -> None:
    """Kill until no member is left, since one may fork while it is being killed."""
    began = time.monotonic()
    while members := family(marker, known):
        kill(members, began)
        time.sleep(0.01)
