"""When a program counts as ready."""

import asyncio
import os
from urllib.parse import urlsplit

from launcher.engines.client import EngineClient, ProbeFailed, fetch, preload
from launcher.host import ports
from launcher.state.status import Cause
from launcher.supervise.context import Context
from launcher.supervise.process import lifetime
from launcher.supervise.programs.child import Child, Failure
from launcher.supervise.programs.local_child import LocalChild

POLL = 0.01  # A refused connection costs microseconds, and every poll saved is downtime.
_SETTLE = 0.1  # A service with no check must at least not exit at once.
_ERRORS_TO_GIVE_UP = 5
_STILL_STARTING = (None, 503)
_CLOCK_TICK = 0.02  # File times come from a coarser clock.


async def until_token(context: Context, engine: LocalChild, api: "EngineClient | None" = None) -> None:
    host, port, errors = context.plan.host, engine.placement.port, 0
    preload()
    while True:
        while not await lifetime.in_thread(ports.accepts, host, port):
            await asyncio.sleep(POLL)
        if not await engine.listens_on(port) and await lifetime.in_thread(ports.accepts, host, port):
            stranger = await lifetime.in_thread(ports.describe_listener, port)
            raise Failure(f"port {port} is answered by {stranger}, not by our engine")
        try:
            await lifetime.in_thread((api or context.api).probe, context.policy.start_timeout)
            return
        except ProbeFailed as failure:
            context.update(last_probe=context.redact(str(failure)))
            errors += failure.status not in _STILL_STARTING
            if errors >= _ERRORS_TO_GIVE_UP:
                raise Failure(f"the engine gives no token: {failure}", engine.name, cause=Cause.NO_TOKEN) from None
            await asyncio.sleep(POLL if failure.status in _STILL_STARTING else 0.4)


def answers(url: str, timeout: float) -> bool:
    try:
        return fetch("GET", url, timeout)[0] < 400
    except ProbeFailed:
        return False


async def until_service(context: Context, service: Child) -> None:
    """Wait for every check but `log:`, which the reader of the log decides."""
    check = context.fill(service.program.ready, service.name)
    if not check:
        await asyncio.sleep(0 if service.program.is_rank else _SETTLE)
    while check and not await lifetime.in_thread(_passes, check, context.plan.folder, service.started):
        await asyncio.sleep(POLL * 4)


def _passes(check: str, folder: str, started: float) -> bool:
    if check.startswith("file:"):  # A file that an earlier start left does not count.
        path = os.path.join(folder, check.removeprefix("file:"))
        return os.path.exists(path) and os.path.getmtime(path) >= started - _CLOCK_TICK
    address = urlsplit(check)
    return ports.accepts(address.hostname or "", address.port or 0) if address.scheme == "tcp" else answers(check, 5)
