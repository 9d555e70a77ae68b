"""The run's files, in every state: logs stay capped and free of secrets, and a damaged status or lease is repaired."""

import asyncio
import time

from launcher.supervise.context import Context
from launcher.supervise.process import lifetime
from launcher.supervise.process.logs import Log
from launcher.supervise.programs.group import Group

_QUICKEST_POLL, _SLOWEST_POLL = 0.02, 0.5
_FLOOD = 0.01  # A log floods if it grows by this share of its cap between two checks.
_EVENTS_CAP = 16 * 2**20  # Whatever LAUNCH_LOG_MAX is, since commands read the events into memory.


class Upkeep:
    def __init__(self, context: Context, group: Group) -> None:
        self._context, self._group = context, group
        own = (Log(context.run.dir / name, context.hidden) for name in ("supervisor.log", "hook.log", "events.jsonl"))
        self._logs = [*(child.log for child in group.children.values()), *own]

    def tend_logs(self) -> dict[str, int]:
        """Return how much of each log is now free of secrets. For a thread."""
        for log in self._logs:
            log.cap(_EVENTS_CAP if log.path.suffix == ".jsonl" else self._context.policy.log_max)
        return {log.path.stem: log.scrub() for log in self._logs}

    def tend_logs_forever(self) -> None:
        pause, left = _SLOWEST_POLL, 0
        while True:
            time.sleep(pause)
            if grown := sum(log.size() for log in self._logs) - left:
                left = sum(self.tend_logs().values())
            is_flood = grown > self._context.policy.log_max * _FLOOD
            pause = _QUICKEST_POLL if is_flood else min(_SLOWEST_POLL, pause * 1.5)

    async def repair_forever(self) -> None:
        while True:
            await asyncio.sleep(self._context.policy.health_interval)
            await self._group.repair_lease()
            await self._context.files.repair()

    async def finish(self) -> None:
        await asyncio.wait([lifetime.in_thread(self.tend_logs)], timeout=lifetime.CALL_TIMEOUT)
