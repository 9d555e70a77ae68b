"""Noticing a start that makes no progress. It is told and not ended, since a rank may rightly wait for another."""

import asyncio
import time
from collections.abc import AsyncIterator

from launcher import units
from launcher.engines.diagnosis import undecorated
from launcher.supervise import core_watch, lifetime
from launcher.supervise.activity import Activity
from launcher.supervise.context import Context
from launcher.supervise.group import Group

QUIET_FOR = 180.0
_SPINNING = 3  # times as long: NCCL waits with a busy CPU, but so does a compiler work
_POLL = 2.0


async def stalls(context: Context, group: Group) -> AsyncIterator[str]:
    """What there is to say as a stall begins, and "" as it ends."""
    limit = min(QUIET_FOR, context.policy.start_timeout / 4)
    ranks = [child for child in group.children.values() if child.program.is_rank and not child.program.node]
    activity, size, told = Activity(time.monotonic(), {}), 0, ""
    spoke_at = worked_at = activity.at
    while True:
        await asyncio.sleep(min(_POLL, limit / 4))
        loading = [child for child in ranks if child.state == "starting"]
        before, activity = activity, await lifetime.in_thread(Activity.of, await core_watch.census(context, group))
        size_before, size = size, sum(child.log.size() for child in loading)
        if size != size_before or not loading:
            spoke_at = worked_at = activity.at
        if core_watch.are_hidden(context) or activity.since(before).loads:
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
