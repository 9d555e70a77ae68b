"""Watching a change under traffic. The supervisor only notices; `operate` decides, and rolls back."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from launcher.errors import LaunchError
from launcher.state import intent
from launcher.state.runs import Run
from launcher.supervise.context import Context
from launcher.supervise.process import lifetime
from launcher.verify.probation import Tally

_LONGEST_PAUSE = 2.0


async def watch(context: Context, follow_up: Callable[[], Awaitable[None]]) -> None:
    """Return once the run is not on probation, which it then never is again."""
    while True:
        await asyncio.sleep(min(_LONGEST_PAUSE, context.policy.health_interval))
        stored = await lifetime.in_thread(intent.of, context.plan.name)
        if not (stored and context.run.id in stored.runs and (probation := stored.probation)):
            return
        if probation.until and not probation.is_running(time.time()):
            return
        if context.check_now:
            await context.check_now()
        siblings = await lifetime.in_thread(_tallies, set(stored.runs) - {context.run.id})
        if Tally.total([Tally.of(context.current), *siblings]).breach(probation.usual_share):
            await follow_up()


def _tallies(run_ids: set[str]) -> list[Tally]:
    tallies = []
    for run_id in filter(None, run_ids):
        with suppress(LaunchError, OSError):
            tallies.append(Tally.of(Run(run_id).read_status()))
    return tallies
