"""Which standby can be had, and what it is to import."""

from collections.abc import Callable

from launcher.plan import standbys
from launcher.plan.model import ASLEEP, IMPORTED
from launcher.standby import lessons, room
from launcher.standby.lessons import Lesson
from launcher.supervise import lifetime
from launcher.supervise.context import Context
from launcher.supervise.local_child import LocalChild
from launcher.supervise.standby.parked import Parked, folder_of
from launcher.supervise.standby.spare import Lost


class Supply:
    def __init__(self, context: Context, changed: Callable[[], None]) -> None:
        self._context, self._changed = context, changed
        self._lessons = lessons.Lessons(context.plan, context.run.dir)
        self._lesson: Lesson | None = None
        self.no_imported = "" if context.plan.ranks[0].node else standbys.against_imported(context.plan)  # for good
        self.no_sleeper = ""  # until the next restart

    def warn(self, trouble: str = "") -> None:
        said = [f"No engine sleeps beside it until the next `launch restart`: {self.no_sleeper}."] * bool(
            self.no_sleeper
        )
        said += [f"There is no standby, so the next start is an ordinary one: {trouble}."] * bool(trouble)
        self._context.warn("standby", " ".join(said))

    async def parked(self, child: LocalChild) -> Parked:
        """Raises Lost where there can be none just now."""
        plan = self._context.plan
        self._lesson = self._lesson or await lifetime.look(self._lessons.recall)
        if why := self.no_imported or room.host_shortage(plan, room.for_interpreters(plan)):
            raise Lost(why)
        if not self._lesson:
            raise Lost("no start has shown yet what this engine imports")
        return Parked(self._context, child, self._changed, self._lesson)

    def note_taker(self, child: LocalChild) -> Parked:
        """It imports nothing ahead."""
        self._lesson = None
        return Parked(self._context, child, self._changed, Lesson())

    async def may_sleep(self) -> bool:
        context = self._context
        if context.policy.standby != ASLEEP or self.no_sleeper:
            return False
        needed = await lifetime.look(room.for_sleeper, context.plan, context.environ)
        self.no_sleeper = room.host_shortage(context.plan, needed)
        return not self.no_sleeper

    async def has_room_beside(self) -> bool:
        return room.fits_beside(self._context.plan, await self._context.driver.refresh())

    async def learn(self, engine: LocalChild) -> None:
        """At the end of a start."""
        if steps := await lifetime.look(lessons.collect, folder_of(engine), self._context.hidden):
            self._lesson = Lesson(steps, self._lesson.avoided if self._lesson else ())
            await lifetime.look(self._lessons.keep, self._lesson)

    async def avoid(self, module: str) -> None:
        assert self._lesson
        self._lesson = self._lesson.avoiding(module)
        await lifetime.look(self._lessons.keep, self._lesson)

    async def blame(self, kinds: set[str], why: str) -> None:
        """An ordinary start has worked where one from these has failed."""
        if IMPORTED in kinds:
            self.no_imported = f"a start from it failed, and an ordinary one did not ({why})"
            await lifetime.look(self._lessons.forget)
        if ASLEEP in kinds:
            self.no_sleeper = f"the last one failed as it woke ({why})"
