"""The standbys that a run holds, one for each rank: made in the background, and again whenever one is lost."""

import asyncio
import time
from contextlib import suppress
from typing import Any, NoReturn

from launcher.errors import Busy, LaunchError
from launcher.plan import machine
from launcher.plan.model import ASLEEP
from launcher.standby.base import NONE, PREPARING, READY, Standby, StandbyLost
from launcher.standby.factory import StandbyFactory
from launcher.standby.parked import NodeStandby
from launcher.standby.sleeper import SleepingStandby
from launcher.state.status import StandbyStatus
from launcher.supervise.context import Context
from launcher.supervise.process import lifetime
from launcher.supervise.programs.child import Child
from launcher.supervise.programs.group import Group
from launcher.supervise.programs.local_child import LocalChild

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 600.0
_LAST_MOMENTS = 5  # Python's resource tracker clears /dev/shm once the others have ended.


class StandbyPool:
    def __init__(self, context: Context, group: Group) -> None:
        self._context, self._group = context, group
        self.factory = StandbyFactory(context, self._publish)
        self.standbys: dict[str, Standby[Any]] = {}
        self._keepers: dict[str, asyncio.Task[None]] = {}
        saved = context.current.standby
        for child in group.standbys.values():  # Only a sleeper outlasts its supervisor.
            if saved and (saved.kind, saved.state) == (ASLEEP, READY) and isinstance(child, LocalChild):
                self.add_sleeper(child, saved.installation).become(READY, saved.memory)
        self._publish()

    @property
    def sleeper(self) -> SleepingStandby | None:
        return next((standby for standby in self.standbys.values() if isinstance(standby, SleepingStandby)), None)

    @property
    def is_preparing(self) -> bool:
        coming = (self.standbys.get(name) for name, keeper in self._keepers.items() if not keeper.done())
        return any(not standby or standby.state == PREPARING for standby in coming)

    def _publish(self) -> None:
        standbys, sleeper = list(self.standbys.values()), self.sleeper
        states = {standby.state for standby in standbys}
        if len(standbys) < len(self._group.standbys):
            states.add(NONE)
        state = next(state for state in (NONE, PREPARING, READY) if state in states)
        kind = standbys[0].kind if standbys else self._context.policy.standby
        memory = sum(standby.memory for standby in standbys)
        self._context.update(standby=StandbyStatus(kind, state, memory, sleeper.installation if sleeper else ""))

    def add_sleeper(self, child: LocalChild, installation: str) -> SleepingStandby:
        self.standbys[child.name] = sleeper = SleepingStandby(self._context, child, self._publish, installation)
        self._publish()
        return sleeper

    def prepare(self) -> None:
        for name, child in self._group.standbys.items():
            if name not in self._keepers or self._keepers[name].done():
                self._keepers[name] = self._context.background(self._keep(child))

    async def _keep(self, child: Child) -> None:
        context, pause = self._context, _FIRST_PAUSE
        while context.current.is_serving or context.current.is_prewarming:
            began = time.monotonic()
            try:
                standby = self.standbys.get(child.name) or await self._make(child)
                self.factory.warn()
                await lifetime.first_of(standby.keep(), self._give_way_to_the_floor())
            except (LaunchError, OSError) as error:
                await self.lose(child, error)
                if isinstance(error, StandbyLost) and error.avoid:
                    await self.factory.avoid(error.avoid)
                    continue
                self.factory.warn(str(error))
            if self.factory.no_imported or (context.current.is_prewarming and not context.record.is_node_run):
                return
            pause = _FIRST_PAUSE if time.monotonic() - began > _LONGEST_PAUSE else min(_LONGEST_PAUSE, pause * 2)
            await asyncio.sleep(pause)

    async def _give_way_to_the_floor(self) -> NoReturn:
        """End the standby when memory runs short, so that LAUNCH_MIN_FREE_RAM never keeps a restart waiting for it."""
        while not (shortage := machine.memory_shortage(self._context.plan)):
            await asyncio.sleep(self._context.policy.health_interval)
        raise StandbyLost(shortage)

    async def _make(self, child: Child) -> Standby[Any]:
        # A failover leaves the old engine here, and an earlier supervisor may have left a standby.
        await lifetime.ask_to_end(await lifetime.call_with_timeout(child.family), _LAST_MOMENTS)
        await child.terminate(0)
        if child.program.node:
            self.standbys[child.name] = NodeStandby(self._context, child, self._publish)
        elif isinstance(child, LocalChild) and not await self._put_sleeper_beside(child):
            self.standbys[child.name] = await self.factory.parked(child)
        self._publish()
        return self.standbys[child.name]

    async def _put_sleeper_beside(self, child: LocalChild) -> bool:
        factory = self.factory
        if self._context.current.is_prewarming or not await factory.may_sleep():
            return False
        if not await factory.has_room_beside():
            factory.no_sleeper = "it needs the GPUs' memory to start, which the engine holds"
            return False
        sleeper = self.add_sleeper(child, await lifetime.in_thread(self._context.plan.location.signature))
        self._group.keep_lease(loading=True)
        try:
            await sleeper.start_beside()
        except LaunchError as error:
            factory.no_sleeper = f"the last one failed ({error})"
            await self.lose(child, error)
        finally:
            self._group.keep_lease(loading=False)
        return not factory.no_sleeper

    async def take(self, name: str) -> Standby[Any] | None:
        """Stop watching and remaking a rank's standby, and return it if there is one."""
        if keeper := self._keepers.pop(name, None):
            await lifetime.cancel(keeper)
        return self.standbys.get(name)

    def forget(self, name: str) -> None:
        self.standbys.pop(name, None)
        self._publish()

    async def lose(self, child: Child, why: Exception | None = None) -> None:
        if (standby := self.standbys.get(child.name)) and why:
            self._context.note("standby lost", why=str(why))
        if isinstance(why, StandbyLost) and why.is_lasting:
            self.factory.no_imported = str(why)
        self.forget(child.name)
        with suppress(Busy):  # A stop tries again.
            await (standby.discard() if standby else child.terminate(0))

    async def discard(self) -> None:
        """Raises Busy while a process is left."""
        for name, child in self._group.standbys.items():
            await self.take(name)
            await self.lose(child)
            await child.terminate(0)
        self._context.warn("standby", "")
