"""The standbys that a run holds, one for each rank: made in the background, and again whenever one is lost."""

import asyncio
import time
from contextlib import suppress
from typing import Any, NoReturn

from launcher.errors import Busy, LaunchError
from launcher.plan import machine
from launcher.plan.model import ASLEEP
from launcher.records.status import Standby
from launcher.supervise import lifetime
from launcher.supervise.child import Child
from launcher.supervise.context import Context
from launcher.supervise.group import Group
from launcher.supervise.local_child import LocalChild
from launcher.supervise.remote_child import RemoteChild
from launcher.supervise.standby.parked import ParkedOnNode
from launcher.supervise.standby.sleeper import Sleeper
from launcher.supervise.standby.spare import NONE, PREPARING, READY, Lost, Spare
from launcher.supervise.standby.supply import Supply

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 600.0


class Reserve:
    def __init__(self, context: Context, group: Group) -> None:
        self._context, self._group = context, group
        self.supply = Supply(context, self._publish)
        self.spares: dict[str, Spare[Any]] = {}
        self._keepers: dict[str, asyncio.Task[None]] = {}
        saved = context.current.standby
        for child in group.spares.values():  # only a sleeper outlasts its supervisor
            if saved and (saved.kind, saved.state) == (ASLEEP, READY) and isinstance(child, LocalChild):
                self.add_sleeper(child, saved.installation).become(READY, saved.memory)
        self._publish()

    @property
    def sleeper(self) -> Sleeper | None:
        return next((spare for spare in self.spares.values() if isinstance(spare, Sleeper)), None)

    @property
    def is_preparing(self) -> bool:
        coming = (self.spares.get(name) for name, keeper in self._keepers.items() if not keeper.done())
        return any(not spare or spare.state == PREPARING for spare in coming)

    def _publish(self) -> None:
        spares, sleeper = list(self.spares.values()), self.sleeper
        states = {spare.state for spare in spares} | ({NONE} if len(spares) < len(self._group.spares) else set())
        state = next(state for state in (NONE, PREPARING, READY) if state in states)
        kind = spares[0].kind if spares else self._context.policy.standby
        memory = sum(spare.memory for spare in spares)
        self._context.update(standby=Standby(kind, state, memory, sleeper.installation if sleeper else ""))

    def add_sleeper(self, child: LocalChild, installation: str) -> Sleeper:
        self.spares[child.name] = sleeper = Sleeper(self._context, child, self._publish, installation)
        self._publish()
        return sleeper

    def prepare(self) -> None:
        for name, child in self._group.spares.items():
            if name not in self._keepers or self._keepers[name].done():
                self._keepers[name] = self._context.background(self._keep(child))

    async def _keep(self, child: Child) -> None:
        context, pause = self._context, _FIRST_PAUSE
        while context.current.is_serving or context.current.is_ahead:
            began = time.monotonic()
            try:
                spare = self.spares.get(child.name) or await self._make(child)
                self.supply.warn()
                await lifetime.first_of(spare.keep(), self._give_way_to_the_floor())
            except (LaunchError, OSError) as error:
                await self.lose(child, error)
                if isinstance(error, Lost) and error.avoid:
                    await self.supply.avoid(error.avoid)
                    continue
                self.supply.warn(str(error))
            if self.supply.no_imported or (context.current.is_ahead and context.record.verb != "part"):
                return
            pause = _FIRST_PAUSE if time.monotonic() - began > _LONGEST_PAUSE else min(_LONGEST_PAUSE, pause * 2)
            await asyncio.sleep(pause)

    async def _give_way_to_the_floor(self) -> NoReturn:
        """Or LAUNCH_MIN_FREE_RAM would keep a restart waiting for the memory that its own standby holds."""
        while not (shortage := machine.memory_shortage(self._context.plan)):
            await asyncio.sleep(self._context.policy.health_interval)
        raise Lost(shortage)

    async def _make(self, child: Child) -> Spare[Any]:
        await child.terminate(0)  # what an earlier supervisor has left
        if isinstance(child, RemoteChild):
            self.spares[child.name] = ParkedOnNode(self._context, child, self._publish)
        elif isinstance(child, LocalChild) and not await self._put_sleeper_beside(child):
            self.spares[child.name] = await self.supply.parked(child)
        self._publish()
        return self.spares[child.name]

    async def _put_sleeper_beside(self, child: LocalChild) -> bool:
        supply = self.supply
        if self._context.current.is_ahead or not await supply.may_sleep():
            return False
        if not await supply.has_room_beside():
            supply.no_sleeper = "it needs the GPUs' memory to start, which the engine holds"
            return False
        sleeper = self.add_sleeper(child, await lifetime.in_thread(self._context.plan.location.signature))
        self._group.keep_lease(loading=True)
        try:
            await sleeper.start_beside()
        except LaunchError as error:
            supply.no_sleeper = f"the last one failed ({error})"
            await self.lose(child, error)
        finally:
            self._group.keep_lease(loading=False)
        return not supply.no_sleeper

    async def take(self, name: str) -> Spare[Any] | None:
        """It is no longer watched or made again."""
        if keeper := self._keepers.pop(name, None):
            await lifetime.cancel(keeper)
        return self.spares.get(name)

    def strike_off(self, name: str) -> None:
        self.spares.pop(name, None)
        self._publish()

    async def lose(self, child: Child, why: Exception | None = None) -> None:
        if (spare := self.spares.get(child.name)) and why:
            self._context.note("standby lost", why=str(why))
        if isinstance(why, Lost) and why.is_lasting:
            self.supply.no_imported = str(why)
        self.strike_off(child.name)
        with suppress(Busy):  # a stop insists
            await (spare.discard() if spare else child.terminate(0))

    async def discard(self) -> None:
        """Raises Busy while a process is left."""
        for name, child in self._group.spares.items():
            await self.take(name)
            await self.lose(child)
            await child.terminate(0)
        self._context.warn("standby", "")
