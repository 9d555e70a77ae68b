"""What every kind of standby has in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Generic, NoReturn, TypeVar

from launcher.host import processes
from launcher.plan.model import IMPORTED
from launcher.supervise.context import Context
from launcher.supervise.process import lifetime
from launcher.supervise.programs.child import Child, Failure

C = TypeVar("C", bound=Child)
PREPARING, READY, NONE = "preparing", "ready", "none"


class StandbyLost(Failure):
    """A standby is of no use any more. That never costs more than its head start."""

    def __init__(self, why: str, is_lasting: bool = False, avoid: str = "") -> None:
        super().__init__(why)
        self.is_lasting, self.avoid = is_lasting, avoid  # `avoid` is a module that the next standby must not import.


class Standby(ABC, Generic[C]):
    kind = IMPORTED

    def __init__(self, context: Context, child: C, changed: Callable[[], None]) -> None:
        self.context, self.child, self._changed = context, child, changed
        self.state, self.memory = PREPARING, 0

    def become(self, state: str, memory: int) -> None:
        self.state, self.memory = state, memory
        self._changed()

    async def become_ready(self) -> None:
        self.become(READY, await lifetime.in_thread(lambda: processes.memory(self.child.family())))
        self.context.note("standby ready", kind=self.kind, pid=self.child.process().pid)

    @property
    def is_usable(self) -> bool:
        return self.child.is_running and not self.child.trouble()

    @abstractmethod
    async def keep(self) -> NoReturn:
        """Make the standby, and watch it until that raises StandbyLost."""

    @abstractmethod
    async def hand_over(self, engine: C) -> None:
        """Give the standby's processes to `engine`, which has none. Raises StandbyLost."""

    async def discard(self) -> None:
        await self.child.terminate(0)
