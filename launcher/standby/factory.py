"""Which standby can be had, and what it is to import."""

from collections.abc import Callable

from launcher.plan.model import ASLEEP, IMPORTED
from launcher.plan.standbys import against_imported
from launcher.standby import room, traces
from launcher.standby.base import StandbyLost
from launcher.standby.parked import ImportedStandby, folder_of
from launcher.standby.traces import ImportTrace
from launcher.supervise.context import Context
from launcher.supervise.process import lifetime
from launcher.supervise.programs.local_child import LocalChild


class StandbyFactory:
    def __init__(self, context: Context, changed: Callable[[], None]) -> None:
        self._context, self._changed = context, changed
        self._traces = traces.ImportTraces(context.plan, context.run.dir)
        self._trace: ImportTrace | None = None
        # This is why there can be no imported standby, for the rest of the run.
        self.no_imported = "" if context.plan.ranks[0].node else against_imported(context.plan)
        self.no_sleeper = ""  # This is why there can be no sleeper until the next restart.

    def warn(self, trouble: str = "") -> None:
        said = []
        if self.no_sleeper:
            said.append(f"No engine sleeps beside it until the next `launch restart`: {self.no_sleeper}.")
        if trouble:
            said.append(f"There is no standby, so the next start is an ordinary one: {trouble}.")
        self._context.warn("standby", " ".join(said))

    async def parked(self, child: LocalChild) -> ImportedStandby:
        """Raises StandbyLost where there can be no standby just now."""
        plan = self._context.plan
        self._trace = self._trace or await lifetime.call_with_timeout(self._traces.recall)
        if why := self.no_imported or room.host_shortage(plan, room.for_interpreters(plan)):
            raise StandbyLost(why)
        if not self._trace:
            raise StandbyLost("no start has shown yet what this engine imports")
        return ImportedStandby(self._context, child, self._changed, self._trace)

    def recorder_only(self, child: LocalChild) -> ImportedStandby:
        """Return a standby that imports nothing ahead, and only records the start's imports."""
        self._trace = None
        return ImportedStandby(self._context, child, self._changed, ImportTrace())

    async def may_sleep(self) -> bool:
        context = self._context
        if context.policy.standby != ASLEEP or self.no_sleeper:
            return False
        needed = await lifetime.call_with_timeout(room.for_sleeper, context.plan, context.environ)
        self.no_sleeper = room.host_shortage(context.plan, needed)
        return not self.no_sleeper

    async def has_room_beside(self) -> bool:
        return room.fits_beside(self._context.plan, await self._context.driver.refresh())

    async def learn(self, engine: LocalChild) -> None:
        """Keep the import trace at the end of a start."""
        if steps := await lifetime.call_with_timeout(traces.collect, folder_of(engine), self._context.hidden):
            self._trace = ImportTrace(steps, self._trace.avoided if self._trace else ())
            await lifetime.call_with_timeout(self._traces.keep, self._trace)

    async def avoid(self, module: str) -> None:
        assert self._trace
        self._trace = self._trace.avoiding(module)
        await lifetime.call_with_timeout(self._traces.keep, self._trace)

    async def blame(self, kinds: set[str], why: str) -> None:
        """Give up these kinds of standby, since a start from them has failed."""
        if IMPORTED in kinds:
            self.no_imported = f"a start from it failed, and an ordinary one did not ({why})"
            await lifetime.call_with_timeout(self._traces.forget)
        if ASLEEP in kinds:
            self.no_sleeper = f"the last one failed as it woke ({why})"
