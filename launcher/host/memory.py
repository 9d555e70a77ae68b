"""Host memory, by the limit that applies: the machine's, or that of a container, a unit or a Slurm job."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


class Memory(NamedTuple):
    """In bytes. The page cache counts as available, since the kernel gives it up before it kills."""

    available: int
    limit: int


def of_machine() -> Memory:
    import psutil

    memory = psutil.virtual_memory()
    return Memory(memory.available, memory.total)


def of_process(pid: int | str = "self") -> Memory:
    """Return the memory of the machine and the process's control groups, the one that has the least left."""
    machine = of_machine()
    limited = (group for group in _of_control_groups(pid) if group.limit < machine.limit)
    return min([machine, *limited], key=lambda memory: memory.available)


def _of_control_groups(pid: int | str) -> Iterator[Memory]:
    with suppress(OSError):
        for line in (_PROC / str(pid) / "cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers:
                yield from _along(_CGROUPS, group, "memory.max", "memory.current", "")
            elif "memory" in controllers.split(","):  # This is a control group of version 1.
                yield from _along(
                    _CGROUPS / "memory", group, "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
                )


def _along(mount: Path, group: str, limit_file: str, usage_file: str, prefix: str) -> Iterator[Memory]:
    """A parent's limit binds too. In a container, only the mount's own folder may exist."""
    path = Path(group.lstrip("/"))
    for folder in (mount / part for part in (path, *path.parents)):
        with suppress(OSError, ValueError):  # A group without a limit says "max".
            limit, usage = (int((folder / name).read_text()) for name in (limit_file, usage_file))
            cached = re.findall(rf"^{prefix}(?:in)?active_file (\d+)", (folder / "memory.stat").read_text(), re.M)
            yield Memory(max(0, limit - usage + sum(map(int, cached))), limit)


def held_by(pids: Iterable[int]) -> int:
    """Return what the kernel cannot take back from these processes. Mapped weights do not count."""
    kibibytes = 0
    for pid in pids:
        with suppress(OSError):
            status = (_PROC / str(pid) / "status").read_bytes()
            kibibytes += sum(map(int, re.findall(rb"^Rss(?:Anon|Shmem):\s*(\d+)", status, re.M)))
    return kibibytes * 1024
