"""The phases of one start and their timings, as the status shows them."""

import asyncio
import re
import time
from collections.abc import AsyncIterator

from launcher import units
from launcher.engines.diagnosis import STALLED, undecorated
from launcher.engines.interface import Engine
from launcher.supervise.context import Context
from launcher.supervise.process import lifetime
from launcher.supervise.process.activity import Activity
from launcher.supervise.programs.group import Group

_COMPILING = "compiling"
QUIET_FOR = 180.0
_SPINNING = 3  # With a busy CPU the wait is this many times as long: NCCL spins, but a compiler may be at work.
_POLL = 2.0


class Phases:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._order = engine, list(dict.fromkeys(engine.phases.values()))
        # A draft model and every worker log the early lines again. The later phases do recur.
        self._early = self._order[: self._order.index(_COMPILING)] if _COMPILING in self._order else []
        self._furthest, self._is_eager = 0, False

    def see(self, line: str) -> str:
        """Return the phase that this line shows, if any."""
        if self._engine.eager_pattern and re.search(self._engine.eager_pattern, line):
            self._is_eager = True
        if not (phase := next((phase for fragment, phase in self._engine.phases.items() if fragment in line), "")):
            return ""
        position = self._order.index(phase) + (phase == _COMPILING and self._is_eager)
        if phase in self._early and position < self._furthest:
            return ""
        self._furthest = max(self._furthest, position)
        return self._order[position]


class Progress:
    def __init__(self, context: Context, group: Group) -> None:
        self._context, self._group = context, group
        self._phases = Phases(context.plan.kind)
        self._timings: dict[str, float] = {}
        self._phase, self._phase_began = "", time.monotonic()
        self.is_stalled = False

    def see(self, line: str) -> None:
        """Take in a line of the engine's log."""
        if (phase := self._phases.see(line)) not in ("", self._phase):
            self.enter(phase)
        if size := re.search(self._context.plan.kind.kv_pattern, line):
            self._context.update(kv_cache_tokens=int(size[1].replace(",", "")))

    def enter(self, phase: str) -> None:
        now = time.monotonic()
        if self._phase:
            self._timings[self._phase] = round(self._timings.get(self._phase, 0) + now - self._phase_began, 3)
        self._phase, self._phase_began = phase, now
        if phase:
            self._context.downtime.enter(phase)
        self._context.update(phase=phase)
        if not (self._context.plan.server and self._context.plan.server.node):  # A node's timings are mirrored.
            self._context.update(timings=dict(self._timings))

    async def tell_stalls(self) -> None:
        context = self._context
        try:
            async for found in stalls(context, self._group):
                self.is_stalled, text = bool(found), context.redact(found)
                context.update(phase=f"{self._phase}: {text}" if found else self._phase)
                context.warn("stall", found and f"The start makes no progress: {text}. {STALLED}")
                if found:
                    context.note("no progress", detail=text)
        finally:
            context.warn("stall", "")


async def stalls(context: Context, group: Group) -> AsyncIterator[str]:
    """Yield a description when the start stalls, and "" when it goes on."""
    limit = min(QUIET_FOR, context.policy.start_timeout / 4)
    ranks = [child for child in group.children.values() if child.program.is_rank and not child.program.node]
    activity, size, told = Activity(time.monotonic(), {}), 0, ""
    spoke_at = worked_at = activity.at
    while True:
        await asyncio.sleep(min(_POLL, limit / 4))
        loading = [child for child in ranks if child.state == "starting"]
        before, activity = activity, await lifetime.in_thread(Activity.of, await group.census())
        size_before, size = size, sum(child.log.size() for child in loading)
        if size != size_before or not loading:
            spoke_at = worked_at = activity.at
        if context.are_cores_hidden or activity.since(before).loads:
            worked_at = activity.at
        stall = ""
        if activity.at - worked_at > limit:
            stall = f"no output, CPU or I/O for over {units.span(limit)}"
        elif activity.at - spoke_at > limit * _SPINNING:
            stall = f"no output for over {units.span(limit * _SPINNING)}"
        if stall != told:
            told = stall
            yield stall and f"{stall}, after {_last_line(loading[-1].log.tail(2**13))!r}"


def _last_line(log: str) -> str:
    return next(filter(None, map(undecorated, reversed(log.splitlines()))), "")[:200]
