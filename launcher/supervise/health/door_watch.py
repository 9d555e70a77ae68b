"""Telling of HAProxy's death. Its keeper replaces it at once, so nothing else would show the streams that it cut."""

import asyncio
import time
from datetime import UTC, datetime
from functools import partial

from launcher import units
from launcher.door import control, protocol
from launcher.notify import pages
from launcher.notify.alarms import Kind
from launcher.state.runs import DOOR_DIED
from launcher.supervise.context import Context
from launcher.supervise.process import lifetime

_LONGEST_PAUSE = 2.0
_WARNING = "door died"


async def watch(context: Context) -> None:
    port, policy = context.record.door_port, context.policy
    while True:
        await asyncio.sleep(min(_LONGEST_PAUSE, policy.health_interval))
        if (view := await lifetime.in_thread(control.view, port)) and _is_news(context, view.died_at):
            await _tell(context, view)
        if time.time() - context.current.door_died_at > policy.stable_after:
            context.warn(_WARNING, "")


def _is_news(context: Context, died_at: float) -> bool:
    """A death from before this run served is none of its business."""
    status = context.current
    if not status.ready_at:
        return False
    return died_at > max(status.door_died_at, datetime.fromisoformat(status.ready_at).timestamp())


async def _tell(context: Context, view: protocol.View) -> None:
    count = "" if view.cut is None else f" ({view.cut} at the last look)"
    reason = f"the door's HAProxy died and was replaced, which cut the requests in flight{count}"
    context.note(DOOR_DIED, reason=reason, died_at=view.died_at)
    context.update(door_died_at=view.died_at)
    moment = units.clock(datetime.fromtimestamp(view.died_at, UTC).isoformat())
    context.warn(_WARNING, f"At {moment}, {reason}. See: launch incident {context.plan.name}")
    if await lifetime.in_thread(control.claim_death, context.record.door_port, view.died_at):
        page = partial(pages.page, run_id=context.run.id, secret_values=context.secret_values)
        await lifetime.in_thread(page, Kind.DOOR_DIED, context.plan, reason)
