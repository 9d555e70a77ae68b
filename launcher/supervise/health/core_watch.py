"""A core that is stopped or dead needs no probes to prove it."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import NamedTuple

from launcher.plan.model import ENGINE
from launcher.state.status import Cause
from launcher.supervise.context import Context
from launcher.supervise.process import lifetime
from launcher.supervise.programs.group import Group
from launcher.supervise.programs.local_child import LocalChild

POLL, _QUICK_POLL = 1.0, 0.05
STOPPED_FOR = 8.0  # A profiler or a checkpoint stops a process only for a moment.
_OUTLIVED_AFTER = 15.0  # An engine that scales down, or tolerates a lost rank, goes on without a core.


class Verdict(NamedTuple):
    trouble: str = ""
    needs_restart: bool = False
    program: str = ""  # This program's log tells more.
    cause: Cause = Cause.NO_TOKEN


async def verdicts(context: Context, group: Group) -> AsyncGenerator[Verdict, None]:
    """Yield a verdict at each poll while something is wrong, and one when that has passed.

    When this ends, the status says that the engine no longer serves.
    """
    cores, since = context.cores, 0.0
    try:
        await group.census()
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_QUICK_POLL if since and time.monotonic() - since < POLL else POLL):
                    await _until_one_ends(context)
            cores.one_has_ended.clear()
            cores.oom_killer_struck()
            verdict = await _judge(context, group, time.monotonic() - since if since else 0)
            cores.is_impaired = bool(verdict.trouble)
            if verdict.trouble or since:
                yield verdict
            since = (since or time.monotonic()) if verdict.trouble else 0
    finally:
        cores.is_impaired = False
        if group.engine:
            context.update(health={**(context.current.health or {}), "serving": False})


async def _until_one_ends(context: Context) -> None:
    """A core that was woken takes seconds to exit, while its pinned memory is freed. A sleeper need not wait."""
    cores = context.cores
    while context.current.has_sleeper and not cores.one_has_ended.is_set():
        await asyncio.sleep(_QUICK_POLL)
        cores.first_death()
    await cores.one_has_ended.wait()


async def _judge(context: Context, group: Group, lasted: float) -> Verdict:
    cores, engine = context.cores, group.engine
    suspects = {member: (core.who, core.program) for member, core in cores.living.items()}
    for child in group.children.values():
        is_watched = child is engine or child.name in context.role_engines or child.program.role
        if is_watched and isinstance(child, LocalChild) and child.leader and child.state == "ready":
            who = "the engine's server" if child.name == ENGINE else child.name
            suspects[child.leader] = f"{who} (pid {child.leader.pid})", child.name
    if stopped := next((found for member, found in suspects.items() if member.frozen), None):
        return Verdict(f"{stopped[0]} is stopped", lasted >= STOPPED_FOR, stopped[1] if context.role_engines else "")
    if not (death := cores.first_death()) or not engine:
        return Verdict()
    if context.role_engines:
        return Verdict(str(death), True, death.program, Cause.EXITED)
    if context.current.has_sleeper and context.plan.world_size == 1:  # Its server notices only after the core's exit.
        return Verdict(str(death), True, death.program, Cause.EXITED)
    is_alive = await lifetime.in_thread(context.api.is_alive, context.policy.health_timeout)
    if is_alive and lasted >= _OUTLIVED_AFTER:
        cores.forgive()
    return Verdict(str(death), not is_alive, death.program, Cause.EXITED)
