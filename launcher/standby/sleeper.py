"""LAUNCH_STANDBY=asleep: a second engine on the same GPUs, with its weights in host memory."""

import asyncio
import time
from collections.abc import Callable
from typing import NoReturn, TypeVar

from launcher.engines.client import ProbeFailed
from launcher.errors import ignore
from launcher.plan import path
from launcher.plan.model import ASLEEP
from launcher.standby.base import PREPARING, READY, Standby, StandbyLost
from launcher.supervise.context import Context
from launcher.supervise.process import lifetime
from launcher.supervise.programs.local_child import LocalChild
from launcher.supervise.start import gates, readiness
from launcher.verify import garbage

T = TypeVar("T")
_LONGEST_SLEEP = 600  # Pinning host memory for a large model takes minutes.
_LOG_POLL, _IN_A_HURRY = 0.5, 3.0


class SleepingStandby(Standby[LocalChild]):
    kind = ASLEEP

    def __init__(self, context: Context, child: LocalChild, changed: Callable[[], None], installation: str) -> None:
        super().__init__(context, child, changed)
        self._api = path.client(context.plan, child.placement, context.secret_values)
        self._patience = context.policy.health_timeout
        self.installation = installation  # This signature is from before the engine's start.

    @property
    def is_usable(self) -> bool:
        return self.state == READY and super().is_usable

    async def _ask(self, request: Callable[[float], T], patience: float) -> T:
        try:
            return await lifetime.in_thread(request, patience)
        except ProbeFailed as failure:
            raise StandbyLost(str(failure)) from None

    async def start_beside(self) -> None:
        """Start it while the engine serves. It passes what an ordinary start has to."""
        self.child.log.begin(self.child.log.size())
        await self.child.spawn()
        log_gates = gates.LogGates(self.context.policy, has_new_engine=True)
        try:
            async with asyncio.timeout(self.context.policy.start_timeout):
                await lifetime.first_of(self._pass_checks(), self._read_log_while_it_lives(log_gates))
        except TimeoutError:
            raise StandbyLost("it was not ready within LAUNCH_START_TIMEOUT") from None
        for line in self.child.log.new_lines():
            log_gates.see("it", line)
        log_gates.require_expected()
        self.child.set_state("ready")
        await self.fall_asleep()

    async def _pass_checks(self) -> None:
        await readiness.until_token(self.context, self.child, self._api)
        await gates.warm_up(self._api, self.context.policy, ignore)
        if wrong := garbage.in_answer(await self._ask(self._api.sample, self._patience)):
            raise StandbyLost(wrong)

    async def _read_log_while_it_lives(self, log_gates: gates.LogGates) -> None:
        while self.child.is_running:
            for line in self.child.log.new_lines():
                log_gates.see("it", line)
            await asyncio.sleep(_LOG_POLL)
        raise StandbyLost("it ended as it started; see the engine's log")

    async def fall_asleep(self) -> None:
        began = time.monotonic()
        await self._ask(self._api.sleep, _LONGEST_SLEEP)
        self._patience = max(self._patience, 2 * (time.monotonic() - began))  # The same bytes have to come back.
        await self._require_asleep(self._patience)
        await self.become_ready()

    async def require_fit(self) -> None:
        """Check it quickly, while requests wait for it."""
        if not self.is_usable:
            raise StandbyLost("it was not fit for use")
        await lifetime.all_of(self._require_asleep(_IN_A_HURRY), self._require_fresh())

    async def _require_asleep(self, patience: float) -> None:
        """Its core answers this, and is not woken by it."""
        if not await self._ask(self._api.is_asleep, patience):
            raise StandbyLost("it does not say that it sleeps")

    async def _require_fresh(self) -> None:
        if await lifetime.in_thread(self.context.plan.location.signature) != self.installation:
            raise StandbyLost("the installed engine has changed")

    async def keep(self) -> NoReturn:
        policy, failures = self.context.policy, 0
        while self.child.is_running:
            await asyncio.sleep(policy.health_interval)
            if trouble := self.child.trouble():
                raise StandbyLost(trouble)
            try:
                await self._require_asleep(policy.health_timeout)
                failures = 0
            except StandbyLost:
                if (failures := failures + 1) >= policy.health_failures or not self.child.is_running:
                    raise
            await self._require_fresh()
        raise StandbyLost("it has ended")

    async def hand_over(self, engine: LocalChild) -> None:
        engine.begin()
        self.become(PREPARING, self.memory)  # If this is interrupted, the engine is neither awake nor asleep.
        await self._ask(self._api.wake, self._patience)
        await self._ask(self._api.probe, self.context.policy.health_timeout)
        await engine.take_over(self.child)
        engine.set_state("ready")
