"""Letting an engine finish its requests before it is stopped."""

import asyncio
import time

from launcher.supervise import lifetime
from launcher.supervise.child import Child
from launcher.supervise.context import Context

_POLL, _LONGEST_ANSWER = 0.1, 5


async def load(context: Context, timeout: float) -> float | None:
    """Its requests, running and waiting. Missing metrics say nothing."""
    metrics = await lifetime.in_thread(context.api.metrics, timeout)
    return metrics["running"] + metrics["waiting"] if metrics.keys() >= {"running", "waiting"} else None


async def until_idle(context: Context, engine: Child) -> bool:
    """Returns whether it is known to be."""
    if context.plan.door:  # which has drained it by its own count
        return await load(context, _LONGEST_ANSWER) == 0
    if (context.current.health or {}).get("asleep"):  # its queue cannot move
        return False
    deadline = time.monotonic() + context.policy.drain_timeout
    while (left := deadline - time.monotonic()) > 0 and engine.is_running:
        if (requests := await load(context, min(_LONGEST_ANSWER, left))) == 0:
            return True
        context.update(phase=f"draining ({'no metrics' if requests is None else f'{requests:g} requests'})")
        await asyncio.sleep(_POLL)
    context.note("drain timed out")
    return False
