"""When a program counts as ready."""

import asyncio
import os
import re
from urllib.parse import urlsplit

from launcher.engines.client import EngineClient, ProbeFailed, fetch, preload
from launcher.engines.pair_client import PairClient
from launcher.host import ports
from launcher.plan.model import ENGINE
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


async def until_ready(context: Context, child: Child, lines: list[str]) -> None:
    """Wait for a service or a rank. `lines` is its log so far, which the caller keeps extending."""
    if child.program.role and child.name in context.role_engines:
        await _until_token_of_role(context, child)
    elif child.program.node:
        while not (child.node_status and child.node_status.is_serving):
            await asyncio.sleep(POLL)
    elif child.program.ready.startswith("log:"):
        pattern = re.compile(child.program.ready.removeprefix("log:"))
        while not any(map(pattern.search, lines)):
            lines.clear()
            await asyncio.sleep(POLL)
    else:
        await _until_service(context, child)


async def until_token(context: Context, engine: LocalChild, api: "EngineClient | None" = None) -> None:
    await _until_token(context, engine, context.plan.host, engine.placement.port, api or context.api)


async def _until_token_of_role(context: Context, engine: Child) -> None:
    """The engine is asked by itself, since the router starts later."""
    pair, role_engine = context.api, context.role_engines[engine.name]
    assert isinstance(pair, PairClient)
    await _until_token(
        context, engine, role_engine.host, role_engine.port_at(context.placement), pair.members[engine.name]
    )


async def _until_token(context: Context, engine: Child, host: str, port: int, api: EngineClient) -> None:
    errors = 0
    preload()
    while True:
        while not await lifetime.in_thread(ports.accepts, host, port):
            await asyncio.sleep(POLL)
        is_ours = not isinstance(engine, LocalChild) or await engine.listens_on(port)
        if not is_ours and await lifetime.in_thread(ports.accepts, host, port):
            stranger = await lifetime.in_thread(ports.describe_listener, port)
            raise Failure(f"port {port} is answered by {stranger}, not by our engine")
        try:
            await lifetime.in_thread(api.probe, context.policy.start_timeout)
            return
        except ProbeFailed as failure:
            context.update(last_probe=context.redact(str(failure)))
            errors += failure.status not in _STILL_STARTING
            if errors >= _ERRORS_TO_GIVE_UP:
                who = "the engine" if engine.name == ENGINE else engine.name
                raise Failure(f"{who} gives no token: {failure}", engine.name, cause=Cause.NO_TOKEN) from None
            # A router and the engines behind it log each refusal.
            await asyncio.sleep(POLL if failure.status in _STILL_STARTING and not context.role_engines else 0.4)


def answers(url: str, timeout: float) -> bool:
    try:
        return fetch("GET", url, timeout)[0] < 400
    except ProbeFailed:
        return False


async def _until_service(context: Context, service: Child) -> None:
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
