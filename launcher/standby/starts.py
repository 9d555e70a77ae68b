"""A start that has standbys to draw on. Where one of them fails, the ordinary start follows."""

import asyncio
import time
from typing import Any

from launcher.errors import Busy, LaunchError
from launcher.plan.model import ASLEEP
from launcher.standby.base import Standby, StandbyLost
from launcher.standby.pool import StandbyPool
from launcher.state.status import Cause
from launcher.supervise import evidence, holding
from launcher.supervise.context import Context
from launcher.supervise.process import lifetime
from launcher.supervise.programs.child import Child, Failure
from launcher.supervise.programs.group import Group
from launcher.supervise.programs.local_child import LocalChild
from launcher.supervise.start import resources
from launcher.supervise.start.startup import WAKING, Starter, Startup

_LONGEST_AHEAD = 300  # A successor imports at low priority, so a busy machine could keep it waiting for ever.
_POLL = 0.1


class StandbyStarter(Starter):
    def __init__(self, context: Context, group: Group) -> None:
        super().__init__(context, group)
        self.pool = StandbyPool(context, group)
        self._factory = self.pool.factory
        self._used: set[str] = set()  # The start under way has drawn on standbys of these kinds.
        self._has_failed_over = False
        self._installation = ""  # This signature is from before the engine's start.
        context.learn_now = self._learn

    @property
    def wakes(self) -> bool:
        return self.pool.sleeper is not None or ASLEEP in self._used

    async def prewarm(self) -> None:
        """Import while the predecessor still serves. A node run goes on when the head calls it."""
        context, deadline = self._context, time.monotonic() + _LONGEST_AHEAD
        context.update(phase="importing ahead")
        self.pool.prepare()
        if context.record.is_node_run:
            await context.called.wait()
        else:
            while self.pool.is_preparing and time.monotonic() < deadline:
                if not await lifetime.in_thread(resources.predecessor, context):
                    break
                await asyncio.sleep(_POLL)
        context.update(is_prewarming=False, phase="")

    async def fail_over(self) -> bool:
        """An engine that was woken takes seconds to exit, and locks the driver for part of them. So where the GPUs
        have room for both, the sleeper is woken first, and the pool ends the old engine afterwards.
        """
        context, group, engine = self._context, self._group, self._group.engine
        if not (engine and context.current.has_sleeper) or len(group.children) > 1 or await holding.held(context):
            return False
        await group.admission.withdraw(drain=False)
        await self._drop_unfit_sleeper()
        try:
            if not (sleeper := self.pool.sleeper) or not await self._factory.has_room_beside():
                return False
        except Busy:
            return False
        engine.set_state("stopped")
        group.forget_exits()
        context.update(phase=WAKING)
        context.downtime.enter(WAKING)
        await self.pool.take(engine.name)
        if why := await self._hand_over(sleeper, engine):
            await self._factory.blame({ASLEEP}, why)
            return False
        context.note("started from a standby", kind=ASLEEP)
        self._has_failed_over = True
        return True

    async def bring_up(self, patience: float, is_planned: bool) -> None:
        """Only a start that `is_planned` takes the time to put a sleeper ahead of its engine."""
        context, group = self._context, self._group
        self._used, self._has_failed_over = {ASLEEP} if self._has_failed_over else set(), False
        await self._drop_unfit_sleeper()
        try:
            await Startup(context, group, self).run(patience)
        except Failure as failure:
            # On nodes, the head starts all ranks again.
            if not self._used or context.record.is_node_run or failure.cause is Cause.REFUSED:
                raise
            blamed, self._used = self._used, set()
            context.note("standby lost", why=(why := self._why(failure)))
            await group.clear()
            await Startup(context, group).run(patience)
            await self._factory.blame(blamed, why)
        # Any other rank is ready as soon as it runs. Its start is over when the head asks for its standby.
        if engine := group.engine:
            await self._learn()
            if is_planned and not self.wakes:
                self._factory.no_sleeper = ""
                if await self._factory.may_sleep() and not await self._factory.has_room_beside():
                    await self._put_to_sleep(engine)
                    await self._start_after_sleeper(patience)

    def prepare(self) -> None:
        if not self._context.record.is_node_run:  # The head makes a node's standby, as a run of its own.
            self.pool.prepare()

    async def discard(self) -> None:
        await self.pool.discard()
        await self._group.clear()

    async def _learn(self) -> None:
        if isinstance(rank := self._group.children[next(iter(self._group.standbys))], LocalChild):
            await self._factory.learn(rank)

    def _why(self, failure: Failure) -> str:
        return str(evidence.explain(self._context, self._group, failure)["reason"])

    async def _drop_unfit_sleeper(self) -> None:
        """A sleeper that is still loading holds the GPU memory that the next engine needs."""
        if sleeper := self.pool.sleeper:
            try:
                await sleeper.require_fit()
            except StandbyLost as why:
                await self.pool.take(sleeper.child.name)
                await self.pool.lose(sleeper.child, why)

    async def start(self, engine: Child) -> None:
        if not (child := self._group.standbys.get(engine.name)):
            return await engine.start()
        context, standby = self._context, await self.pool.take(engine.name)
        if context.policy.standby == ASLEEP and not self.wakes:
            self._installation = await lifetime.in_thread(context.plan.location.signature)
        if standby and standby.is_usable:
            if not (why := await self._hand_over(standby, engine)):
                self._used.add(standby.kind)
                return context.note("started from a standby", kind=standby.kind)
            if standby.kind == ASLEEP:
                self._used.add(ASLEEP)
                raise Failure(why)  # The ordinary start runs the hook, and waits for the memory.
        await self.pool.lose(child, StandbyLost("it was not fit for use"))
        if isinstance(child, LocalChild) and not self._factory.no_imported:
            self._factory.no_imported = await self._hand_over(self._factory.recorder_only(child), engine)
            if not self._factory.no_imported:
                return None
        return await engine.start()

    async def _hand_over(self, standby: Standby[Any], engine: Child) -> str:
        """Return why the hand-over has failed, or "" if it has worked."""
        self.pool.standbys[engine.name] = standby
        try:
            await standby.hand_over(engine)
        except (LaunchError, OSError) as error:
            await self.pool.lose(standby.child, error)
            return str(error)
        self.pool.forget(engine.name)
        return ""

    async def _put_to_sleep(self, engine: LocalChild) -> None:
        """The engine that has just passed its checks becomes the standby."""
        context, child, phase = self._context, self._group.standbys[engine.name], "putting the standby to sleep"
        assert isinstance(child, LocalChild)
        await self.pool.take(child.name)
        await self.pool.lose(child)
        context.update(phase=phase, health={"serving": False, "asleep": False})
        context.downtime.enter(phase)
        await engine.take_over(child)
        sleeper = self.pool.add_sleeper(child, self._installation)
        await context.save_now()
        try:
            await sleeper.fall_asleep()
            if not await self._factory.has_room_beside():
                raise StandbyLost("it left too little GPU memory for the engine; lower GPU_MEMORY_UTILIZATION")
        except LaunchError as error:
            self._factory.no_sleeper = f"the last one failed ({error})"
            await self.pool.lose(child, error)
        await self._group.clear()  # The services know the engine by its port, so they start again.

    async def _start_after_sleeper(self, patience: float) -> None:
        try:
            await Startup(self._context, self._group).run(patience)
        except Failure as failure:
            if not self.pool.sleeper:
                raise
            why = self._why(failure)
            await self._group.clear()
            await self.bring_up(patience, is_planned=False)
            self._factory.no_sleeper = f"a second engine did not start beside it ({why})"
