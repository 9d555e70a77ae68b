"""Services that restart alone, for as long as it takes: the engine serves meanwhile, and the run is degraded."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

from launcher import units
from launcher.errors import LaunchError
from launcher.supervise.context import Context
from launcher.supervise.holding import until_released
from launcher.supervise.process import lifetime
from launcher.supervise.programs.child import Child, Failure
from launcher.supervise.programs.local_child import BRIEF_PATIENCE
from launcher.supervise.start import readiness
from launcher.supervise.states import Machine

_LAST_WORDS = 300


class Revivals:
    def __init__(self, context: Context, tell: Callable[[str, str], None]) -> None:
        """`tell` takes a service's name, and what is wrong with it now."""
        self._context, self._tell = context, tell
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._streaks: dict[str, int] = {}
        self._last_exits: dict[str, Failure] = {}

    def __contains__(self, child: Child) -> bool:
        return child.name in self._tasks

    def begin(self, child: Child, failure: Failure) -> None:
        self._last_exits[child.name] = failure
        if child not in self:
            self._tell(child.name, str(failure))
            self._tasks[child.name] = self._context.keep_retrying(
                partial(self._revive, child, failure), program=child.name
            )

    async def cancel(self) -> None:
        await lifetime.cancel(*self._tasks.values())

    async def _revive(self, child: Child, loss: Failure) -> None:
        if time.time() - child.started > self._context.policy.stable_after:
            self._streaks[child.name] = 0
        noted = ""
        while problem := await self._attempt(child, lambda hold: self._tell(child.name, f"{loss}; {hold}")):
            self._tell(child.name, f"{loss}, and cannot restart: {problem}")
            if problem != noted:
                child.logger.info("service cannot restart", problem=(noted := problem))
        child.set_state("ready")
        child.logger.info("service restarted")
        del self._tasks[child.name]
        self._tell(child.name, "")

    async def _attempt(self, child: Child, tell_hold: Callable[[str], None]) -> str:
        """Say why it is not ready again; nothing if it is."""
        context, lines = self._context, list[str]()
        self._streaks[child.name] = streak = self._streaks.get(child.name, 0) + 1
        try:
            await until_released(context, tell_hold)
            await child.terminate(BRIEF_PATIENCE)
            await asyncio.sleep(Machine(streak=streak).backoff)
            await until_released(context, tell_hold)
            await child.start()
            async with asyncio.timeout(context.policy.start_timeout):
                await lifetime.first_of(_read_while_running(child, lines), readiness.until_ready(context, child, lines))
        except TimeoutError:
            return f"it was not ready within {units.span(context.policy.start_timeout)} (LAUNCH_START_TIMEOUT)"
        except LaunchError as error:
            return str(error)
        if child.is_running:
            return ""
        last_words = child.log.tail(_LAST_WORDS).strip().rpartition("\n")[2]
        return f"{self._last_exits[child.name]}: {last_words}".removesuffix(": ")


async def _read_while_running(child: Child, lines: list[str]) -> None:
    while True:
        fresh = child.new_lines()
        if child.program.ready.startswith("log:"):
            lines += fresh
        await asyncio.sleep(readiness.POLL)
        if not child.is_running:
            return
