"""How long a stop waits for an engine's requests, and the record of those that it could not wait for."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

from launcher import units
from launcher.engines.metrics import Metrics
from launcher.host import connections
from launcher.state.status import Cause, Cut
from launcher.supervise.context import Context
from launcher.supervise.process import lifetime
from launcher.supervise.programs.child import Child

HURRIED = "--now does not wait"
_POLL, _LONGEST_ANSWER = 0.1, 5
_LAST_LOOK = 0.5  # The requests that an engine has this long before its own time is up count as cut.


class Drain:
    """It lasts while tokens come, up to a limit. A limit of the user's own is waited out with or without them."""

    def __init__(self, context: Context) -> None:
        self._context, self._policy = context, context.policy
        self._began = self._moved_at = time.monotonic()
        self._marks: list[float] = []

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    async def read(self) -> Metrics:
        """Return the engine's metrics, and note whether they show progress."""
        api, left = self._context.api, self._policy.longest_drain(has_successor=True) - self.seconds
        metrics = await lifetime.in_thread(api.metrics, timeout := min(_LONGEST_ANSWER, max(left, _POLL)))
        marks = [metrics[name] for name in api.signs_of_life if name in metrics]
        # An engine without metrics gets the benefit of the doubt for as long as it answers.
        if marks != self._marks if marks else await lifetime.in_thread(api.is_alive, timeout):
            self._marks, self._moved_at = marks, time.monotonic()
        return metrics

    async def read_forever(self) -> None:
        while True:
            await asyncio.sleep(1)
            await self.read()

    def reason_to_end(self, requests: float | None, has_successor: bool = False) -> str:
        """Return why the drain has to end. Until then, the run's phase says what it waits for."""
        policy = self._policy
        limit = units.span(policy.longest_drain(has_successor))
        if self.seconds >= policy.longest_drain(has_successor):
            return f"the drain may take {limit} (LAUNCH_DRAIN_TIMEOUT)"
        if policy.drain_limit is None and time.monotonic() - self._moved_at >= policy.drain_timeout:
            return f"no token came for {units.span(policy.drain_timeout)}"
        count = "no metrics" if requests is None else f"{requests:g} requests"
        self._context.update(phase=f"draining ({count}), for up to {limit}")
        return ""


def record_cut(context: Context, requests: float | None, why: str) -> None:
    if requests:
        context.note("requests cut", requests=int(requests), why=why)
        context.update(cut=Cut(time.time(), int(requests), why))


def _load(metrics: Metrics) -> float | None:
    """Return the requests, running and waiting. Missing metrics say nothing."""
    return metrics["running"] + metrics["waiting"] if metrics.keys() >= {"running", "waiting"} else None


async def until_idle(context: Context, engine: Child) -> str:
    """Wait for the engine's requests. Return why that was given up, or nothing once the engine is known to be idle.

    Without a door nothing keeps new requests away, so a busy engine is never idle. After the usual time, it is waited
    for only while it has replies that had begun. The later ones then get the engine's own time to shut down.
    """
    if context.plan.door:  # The door has drained the engine by its own count.
        return "" if _load(await lifetime.in_thread(context.api.metrics, _LONGEST_ANSWER)) == 0 else "it is not idle"
    if (context.current.health or {}).get("asleep"):
        return "the engine was asleep"
    drain, policy = Drain(context), context.policy
    while (requests := _load(await drain.read())) != 0:
        why = drain.reason_to_end(requests) if engine.is_running else "the engine ended"
        is_late = policy.drain_limit is None and drain.seconds >= policy.drain_timeout
        if not why and is_late and not await lifetime.in_thread(_has_older_requests, context, drain.seconds):
            why = "they came during the drain, which only a door prevents"
        if why:
            context.note("drain timed out", why=why)
            return why
        await asyncio.sleep(_POLL)
    return ""


def _has_older_requests(context: Context, seconds: float) -> bool:
    """An engine closes an idle connection within seconds, so one that has been silent for longer awaits its reply."""
    if not (context.plan.container and context.plan.container.has_own_network):
        port = urlsplit(context.plan.router_url).port if context.role_engines else None
        with suppress(OSError):
            return any(age >= seconds for age in connections.seconds_since_requests(port or context.placement.port))
    return True


@asynccontextmanager
async def counting_cuts(context: Context, patience: float, why: str) -> AsyncIterator[None]:
    """Around the end of an engine that may be busy: record the requests that it has when its time is nearly up."""
    plan = context.plan
    finishes_requests = plan.kind.drains_by_itself or context.role_engines
    grace = patience if finishes_requests else min(patience, plan.shutdown_timeout)

    async def count(after: float) -> None:
        await asyncio.sleep(max(0, after))
        record_cut(context, _load(await lifetime.in_thread(context.api.metrics, 2 * _LAST_LOOK)), why)

    if plan.door or not why or context.current.cause is not Cause.ASKED:  # A door counts for itself.
        yield
    elif grace <= _LAST_LOOK:
        await count(0)
        yield
    else:
        counting = context.background(count(grace - _LAST_LOOK))
        try:
            yield
        finally:
            await lifetime.cancel(counting)
