"""A run's host memory, so that a leak shows before the kernel kills the engine."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from launcher.errors import Busy
from launcher.host import memory
from launcher.plan.invocation import container_name
from launcher.state.status import HostMemory
from launcher.supervise.context import Context
from launcher.supervise.process import lifetime
from launcher.supervise.programs.group import Group
from launcher.supervise.programs.local_child import LocalChild

_LOW_SHARE, _LOW_BYTES = 0.1, 4 * 2**30  # Memory is low when less than both is left.
_KEPT_BITS = 7


def _rounded(amount: int) -> int:
    """Round to about a hundredth, so that an idle run does not rewrite its status at every check."""
    dropped = max(0, amount.bit_length() - _KEPT_BITS)
    return amount >> dropped << dropped


def _warning(figures: HostMemory) -> str:
    if figures.available >= min(figures.limit * _LOW_SHARE, _LOW_BYTES):
        return ""
    where = f" on {figures.node}" if figures.node else ""
    advice = "If the run has grown, `launch restart` gives that back."
    return f"Host memory{where} is nearly used up, and the kernel may kill the engine: {figures.in_words()}. {advice}"


class MemoryWatch:
    """Watches the host memory of one start of the programs."""

    def __init__(self, context: Context, group: Group) -> None:
        self._context, self._children = context, list(group.children.values())
        self._local = [child for child in self._children if isinstance(child, LocalChild)]
        known = context.current.host_memory  # The supervisor before this one may have set it.
        self._at_start = known.at_start if known and not known.node else 0

    async def check(self) -> None:
        """Of several nodes, the one with the least left stands for the run."""
        readings = [
            replace(child.node_status.host_memory, node=child.program.node)
            for child in self._children
            if child.node_status and child.node_status.host_memory
        ]
        if any(child.program.is_rank for child in self._local):
            with suppress(Busy):
                readings.append(await lifetime.call_with_timeout(self._measure))
        if tightest := min(readings, key=lambda reading: reading.available, default=None):
            self._context.update(host_memory=tightest)
            if not self._context.record.is_node_run:  # The head warns for its nodes.
                self._context.warn("memory", _warning(tightest))

    def _measure(self) -> HostMemory:
        import psutil

        pids = {member.pid for child in self._local for member in child.process().family}
        pids |= {child.leader.pid for child in self._local if child.leader}
        if self._container_pid:
            with suppress(psutil.Error):
                pids |= {self._container_pid, *(one.pid for one in psutil.Process(self._container_pid).children(True))}
        used, room = _rounded(memory.held_by(pids)), memory.of_process(self._container_pid or "self")
        self._at_start = self._at_start or used
        return HostMemory(used, self._at_start, _rounded(room.available), room.limit)

    @cached_property
    def _container_pid(self) -> int:
        """A container's processes are children of its runtime, and have a control group of their own."""
        for child in self._local:
            if child.container:
                return child.container.pid(container_name(self._context.run.dir, child.program, child.slot))
        return 0
