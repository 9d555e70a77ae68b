"""What the supervisor does in each state. An action runs until it has an event to report, or is cancelled."""

import asyncio
import math
from collections.abc import Awaitable, Callable

from launcher.errors import Busy
from launcher.supervise import holding
from launcher.supervise.context import Context
from launcher.supervise.health.watch import Watch
from launcher.supervise.process import lifetime
from launcher.supervise.programs.child import Failure
from launcher.supervise.programs.group import Group
from launcher.supervise.start import resources, verification
from launcher.supervise.start.startup import Starter
from launcher.supervise.states import Event, Machine

_RETRY_SECONDS = 2.0


class Actions:
    def __init__(
        self,
        context: Context,
        group: Group,
        starter: Starter,
        post: Callable[[Event, str], None],
        follow_up: Callable[[], object],
    ) -> None:
        self._context, self._group, self._starter = context, group, starter
        self._post, self._follow_up = post, follow_up
        self._has_started = False  # An adopted engine may be older than what is installed now.
        context.drafts = context.fresh_draft_health()

    async def start(self) -> Event:
        for child in self._group.children.values():
            if self._context.is_adoption and not child.is_running:
                await child.terminate(0)  # The last supervisor may have started it, and died before it wrote that down.
        await self._bring_up(self._context.policy.start_timeout, is_planned=True)
        return Event.UP

    async def watch(self) -> Event:
        self._starter.prepare()
        watch = Watch(self._context, self._group, self._post)
        has_started, self._has_started = self._has_started, False
        await lifetime.all_of(watch.run(), *([verification.once_serving(self._context)] if has_started else []))
        return Event.DIED

    async def recover(self, machine: Machine) -> Event:
        """A sleeper has taken a whole start to prepare, so it needs no backoff."""
        backoff = 0 if self._context.current.has_sleeper else machine.backoff
        if await self._starter.fail_over():
            return await self.restart()
        await self._persist(lambda: self._group.clear(is_recovery=True))
        self._context.update(phase=f"backing off for {backoff:g} s" if backoff else "")
        if backoff:
            self._context.driver.let_go()
            await asyncio.sleep(backoff)
        await holding.until_released(self._context, self._block)
        return await self.restart()

    async def cycle(self, now: bool) -> Event:
        await self._persist(lambda: self._group.clear(drain=not now))
        return await self.restart(is_planned=True)

    async def restart(self, is_planned: bool = False) -> Event:
        """What may pass by itself is waited out, and spends no restart."""
        self._context.update(waiting=False)

        async def attempt() -> None:
            try:
                await self._bring_up(math.inf, is_planned)
            except Failure as failure:
                if failure.code != Busy.code:
                    raise
                self._group.blame(failure)
                await self._group.clear(is_recovery=True)
                raise Busy(str(failure)) from None

        await self._persist(attempt)
        return Event.UP

    async def shut_down(self, now: bool) -> Event:
        await self._persist(lambda: self._group.clear(drain=not now))
        await self._persist(self._starter.discard)
        # A stop must not return while the predecessor is still on the GPUs.
        while await lifetime.in_thread(resources.is_predecessor_stopping, self._context):
            await asyncio.sleep(0.05)
        return Event.CLEARED

    async def _bring_up(self, patience: float, is_planned: bool) -> None:
        context = self._context
        if context.current.is_prewarming:
            await self._starter.prewarm()
            self._follow_up()  # The predecessor's stop is now due.
        await self._starter.bring_up(patience, is_planned)
        await self._group.admission.admit()
        context.downtime.stop()
        self._has_started, context.skips_checks = True, False

    async def _persist(self, attempt: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                await attempt()
                return self._context.update(waiting=False)
            except Busy as obstacle:
                self._block(str(obstacle))
                await asyncio.sleep(_RETRY_SECONDS)

    def _block(self, reason: str) -> None:
        self._context.update(phase=self._context.redact(reason), waiting=True)
        self._context.driver.let_go()
