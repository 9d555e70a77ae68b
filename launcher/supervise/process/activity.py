"""Whether processes are at work, going by their CPU time and I/O, where the engine's metrics cannot tell."""

import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from launcher.host.processes import Identity

# Each is well above what a process does that only waits, polls, or takes in our probe.
_CPU_SHARE, _BYTES_A_SECOND, _WRITES_A_SECOND = 0.1, 10_000, 1


class Use(NamedTuple):
    cpu_seconds: float = 0
    io_bytes: float = 0
    writes: float = 0

    @property
    def computes(self) -> bool:
        """A process that spins, waiting for a GPU that hangs, counts too."""
        return self.cpu_seconds >= _CPU_SHARE

    @property
    def loads(self) -> bool:
        return self.computes or self.io_bytes >= _BYTES_A_SECOND

    @property
    def gives_output(self) -> bool:
        """A core writes at every step."""
        return self.writes >= _WRITES_A_SECOND


class Activity(NamedTuple):
    at: float
    uses: dict[Identity, Use]

    @classmethod
    def of(cls, members: Iterable[Identity]) -> "Activity":
        import psutil

        uses = {}
        for member in members:
            with suppress(psutil.Error, ValueError):
                process = psutil.Process(member.pid)
                uses[member] = Use(cpu := sum(process.cpu_times()[:4]))
                io = process.io_counters()  # This is refused for another user's process.
                uses[member] = Use(cpu, io.read_chars + io.write_chars + io.read_bytes, io.write_count)
        return cls(time.monotonic(), uses)

    def since(self, before: "Activity") -> Use:
        """Return the use for each second."""
        rises = [
            [now - then for now, then in zip(use, before.uses.get(member, Use()), strict=True)]
            for member, use in self.uses.items()
        ]
        return Use(*(sum(column) / (self.at - before.at) for column in zip(*rises, strict=True)))
