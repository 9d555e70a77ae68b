"""The phases of one start and their timings, as the status shows them."""

import re
import time

from launcher.engines.diagnosis import STALLED
from launcher.engines.phases import Phases
from launcher.plan.model import ENGINE
from launcher.supervise import stall
from launcher.supervise.context import Context
from launcher.supervise.group import Group
from launcher.supervise.remote_child import RemoteChild


class Progress:
    def __init__(self, context: Context, group: Group) -> None:
        self._context, self._group = context, group
        self._phases = Phases(context.plan.kind)
        self._timings: dict[str, float] = {}
        self._phase, self._phase_began = "", time.monotonic()
        self.is_stalled = False

    def see(self, line: str) -> None:
        """A line of the engine's log."""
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
        if not isinstance(self._group.children.get(ENGINE), RemoteChild):  # or else they are mirrored
            self._context.update(timings=dict(self._timings))

    async def tell_stalls(self) -> None:
        context = self._context
        try:
            async for found in stall.stalls(context, self._group):
                self.is_stalled, text = bool(found), context.redact(found)
                context.update(phase=f"{self._phase}: {text}" if found else self._phase)
                context.warn("stall", found and f"The start makes no progress: {text}. {STALLED}")
                if found:
                    context.note("no progress", detail=text)
        finally:
            context.warn("stall", "")
