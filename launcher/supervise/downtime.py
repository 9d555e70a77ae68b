"""The time from an engine's last token to its successor's first, by phase."""

import time
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

from launcher import units
from launcher.errors import LaunchError
from launcher.state.runs import RETURNS, Record, Run
from launcher.state.status import Downtime, Status
from launcher.supervise.process import lifetime

NOTICING, STOPPING, WAITING = "noticing", "stopping", "waiting"


def _last_marks(run_ids: list[str]) -> list[tuple[str, float]]:
    found = []
    for run_id in run_ids:
        with suppress(LaunchError, OSError):
            if (status := Run(run_id).read_status()).down_since:
                ended = time.time() - (units.age(status.ended_at) if status.ended_at else 0)
                found.append([(STOPPING, status.down_since), (WAITING, max(ended, status.down_since))])
    return max(found, default=[])


class _Publisher(Protocol):
    """The part of a supervisor's Context that the stopwatch uses."""

    record: Record
    current: Status

    def update(self, **changes: Any) -> None: ...

    def note(self, event: str, **facts: Any) -> None: ...


class Stopwatch:
    """It runs while the status has `down_since`, so it outlasts a supervisor, and a run that is replaced."""

    def __init__(self, context: _Publisher) -> None:
        self._context = context
        self._marks: list[tuple[str, float]] = []

    def tokens_ended(self, at: float | None = None) -> None:
        status = self._context.current
        if status.ready_at and not status.down_since:
            self._marks = []
            self._context.update(down_since=at or time.time())

    def tokens_came_back(self) -> None:
        """Note that tokens have come back without a restart."""
        self._context.update(down_since=None)

    async def take_over(self) -> None:
        """Take over the marks from the runs that had to go before this one could start."""
        record = self._context.record
        earlier = [*record.replaces, *record.previous]
        if record.verb in RETURNS:
            earlier.append(record.plan_of)
        if any(earlier) and not (self._marks or record.overlaps or record.measured):
            self._marks = await lifetime.in_thread(_last_marks, earlier)

    def enter(self, phase: str) -> None:
        if self._context.current.down_since or self._marks:
            self._marks.append((phase, time.time()))

    def stop(self) -> None:
        context, now = self._context, time.time()
        marks = [(NOTICING, since), *self._marks] if (since := context.current.down_since) else self._marks
        if not marks:
            return
        phases: dict[str, float] = {}
        for (phase, began), end in zip(marks, [*(at for _, at in marks[1:]), now], strict=True):
            phases[phase] = round(phases.get(phase, 0) + max(0, end - began), 3)
        latest = Downtime(round(max(0, now - marks[0][1]), 3), {phase: span for phase, span in phases.items() if span})
        context.note("downtime", seconds=latest.seconds, phases=latest.phases)
        total = latest.seconds + (context.current.downtime.total if context.current.downtime else 0)
        context.update(down_since=None, downtime=replace(latest, total=round(total, 3)))
        self._marks = []
