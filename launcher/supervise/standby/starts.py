"""A start that has standbys to draw on. Where one of them fails, the ordinary start follows."""

import asyncio
import time
from typing import Any

from launcher.errors import LaunchError
from launcher.plan.model import ASLEEP
from launcher.supervise import evidence, lifetime, resources
from launcher.supervise.child import Child, Failure
from launcher.supervise.context import Context
from launcher.supervise.group import Group
from launcher.supervise.local_child import LocalChild
from launcher.supervise.standby.reserve import Reserve
from launcher.supervise.standby.spare import Lost, Spare
from launcher.supervise.startup import HeadStart, Startup

_LONGEST_AHEAD = 300  # a successor imports at low priority, so a busy machine could keep it waiting for ever
_POLL = 0.1


class Starts(HeadStart):
    def __init__(self, context: Context, group: Group) -> None:
        self._context, self._group = context, group
        self.reserve = Reserve(context, group)
        self._supply = self.reserve.supply
        self.used: set[str] = set()
        self._installation = ""  # as it was before the engine's start
        context.learn_now = self._learn

    @property
    def wakes(self) -> bool:
        return self.reserve.sleeper is not None or ASLEEP in self.used

    async def get_ahead(self) -> None:
        """Import while the predecessor still serves. A node's part goes on when the head calls it."""
        context, deadline = self._context, time.monotonic() + _LONGEST_AHEAD
        context.update(phase="importing ahead")
        self.reserve.prepare()
        if context.record.verb == "part":
            await context.called.wait()
        else:
            while self.reserve.is_preparing and time.monotonic() < deadline:
                if not await lifetime.in_thread(resources.predecessor, context):
                    break
                await asyncio.sleep(_POLL)
        context.update(is_ahead=False, phase="")

    async def bring_up(self, patience: float, is_planned: bool) -> None:
        """Only a start that `is_planned` takes the time to put a sleeper ahead of its engine."""
        context, group = self._context, self._group
        self.used = set()
        await self._drop_unfit_sleeper()
        try:
            await Startup(context, group, self).run(patience)
        except Failure as failure:
            if not self.used or context.record.verb == "part":  # the head starts all ranks again
                raise
            blamed, self.used = self.used, set()
            context.note("standby lost", why=(why := self._why(failure)))
            await group.clear()
            await Startup(context, group).run(patience)
            await self._supply.blame(blamed, why)
        # Any other rank is ready as soon as it runs. Its start is over when the head asks for its standby.
        if engine := group.engine:
            await self._learn()
            if is_planned and not self.wakes:
                self._supply.no_sleeper = ""
                if await self._supply.may_sleep() and not await self._supply.has_room_beside():
                    await self._put_to_sleep(engine)
                    await self._start_after_sleeper(patience)

    async def _learn(self) -> None:
        if isinstance(rank := self._group.children[next(iter(self._group.spares))], LocalChild):
            await self._supply.learn(rank)

    def _why(self, failure: Failure) -> str:
        return str(evidence.explain(self._context, self._group, failure)["reason"])

    async def _drop_unfit_sleeper(self) -> None:
        """One that is still loading holds the GPU memory that the next engine needs."""
        if sleeper := self.reserve.sleeper:
            try:
                await sleeper.require_fit()
            except Lost as why:
                await self.reserve.take(sleeper.child.name)
                await self.reserve.lose(sleeper.child, why)

    async def start(self, engine: Child) -> None:
        if not (child := self._group.spares.get(engine.name)):
            return await engine.start()
        context, spare = self._context, await self.reserve.take(engine.name)
        if context.policy.standby == ASLEEP and not self.wakes:
            self._installation = await lifetime.in_thread(context.plan.location.signature)
        if spare and spare.is_usable:
            why = await self._hand_over(spare, engine)
            if not why or spare.kind == ASLEEP:
                self.used.add(spare.kind)
            if not why:
                return context.note("started from a standby", kind=spare.kind)
            if spare.kind == ASLEEP:
                raise Failure(why)  # for the hook, and the wait for its memory
        await self.reserve.lose(child, Lost("it was not fit for use"))
        if isinstance(child, LocalChild) and not self._supply.no_imported:
            self._supply.no_imported = await self._hand_over(self._supply.note_taker(child), engine)
            if not self._supply.no_imported:
                return None
        return await engine.start()

    async def _hand_over(self, spare: Spare[Any], engine: Child) -> str:
        """Returns why it has failed."""
        self.reserve.spares[engine.name] = spare
        try:
            await spare.hand_over(engine)
        except (LaunchError, OSError) as error:
            await self.reserve.lose(spare.child, error)
            return str(error)
        self.reserve.strike_off(engine.name)
        return ""

    async def _put_to_sleep(self, engine: LocalChild) -> None:
        """The engine that has just passed its checks becomes the standby."""
        context, child, phase = self._context, self._group.spares[engine.name], "putting the standby to sleep"
        assert isinstance(child, LocalChild)
        await self.reserve.take(child.name)
        await self.reserve.lose(child)
        context.update(phase=phase, health={"serving": False, "asleep": False})
        context.downtime.enter(phase)
        engine.change_places(child)
        sleeper = self.reserve.add_sleeper(child, self._installation)
        await context.save_now()
        try:
            await sleeper.fall_asleep()
            if not await self._supply.has_room_beside():
                raise Lost("it left too little GPU memory for the engine; lower GPU_MEMORY_UTILIZATION")
        except LaunchError as error:
            self._supply.no_sleeper = f"the last one failed ({error})"
            await self.reserve.lose(child, error)
        await self._group.clear()  # the services, which know the engine by its port

    async def _start_after_sleeper(self, patience: float) -> None:
        try:
            await Startup(self._context, self._group).run(patience)
        except Failure as failure:
            if not self.reserve.sleeper:
                raise
            why = self._why(failure)
            await self._group.clear()
            await self.bring_up(patience, is_planned=False)
            self._supply.no_sleeper = f"a second engine did not start beside it ({why})"
