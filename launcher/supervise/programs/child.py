"""One program of a run, as the supervisor sees it."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Self

from launcher.engines.pairing import DECODE
from launcher.errors import Busy, LaunchError
from launcher.host.processes import Identity
from launcher.plan.model import ENGINE, Program
from launcher.state.status import Cause, Process, Status
from launcher.supervise.context import Context
from launcher.supervise.downtime import STOPPING
from launcher.supervise.process.logs import Log


class Failure(LaunchError):
    """Why a run cannot go on as it is, and whose log tells more."""

    def __init__(
        self,
        reason: str,
        program: str = "",
        code: int = 1,
        cause: Cause | None = None,
        signal: int = 0,
        advice: str = "",
    ) -> None:
        super().__init__(reason)
        self.program, self.code, self.signal, self.advice = program, code, signal, advice
        self.cause = cause or (Cause.BUSY if code == Busy.code else Cause.OTHER)


class Child(ABC):
    node_status: Status | None = None  # For a program on another node, this is the status of its run there.

    def __init__(
        self, context: Context, program: Program, changed: Callable[[], None], exits: "asyncio.Queue[Failure] | None"
    ) -> None:
        """Without `exits` it is a standby's, whose end is no failure of the run."""
        self.context, self.program, self.name = context, program, program.name
        self.log = Log(context.run.log(program.name), context.hidden)
        self.logger = context.logger.bind(program=program.name)
        self.is_standby = exits is None
        self.state = "stopped"  # The others are starting, ready and stopping.
        self.has_served = False  # A program that has served since its last start gets time to finish its work.
        self.started = 0.0
        self._changed, self._exits = changed, exits
        self._watcher: asyncio.Task[None] | None = None

    @property
    def is_running(self) -> bool:
        return self.state in ("starting", "ready")

    @property
    def is_server(self) -> bool:
        return self.program == self.context.plan.server

    @property
    def is_first_rank(self) -> bool:
        """Its log tells the phases of a start. This goes by name, since on a node any rank is first in its Plan."""
        return self.name in (ENGINE, DECODE) and self.program.is_rank

    def set_state(self, state: str) -> None:
        if self.is_running and state in ("stopping", "stopped") and self.is_server and not self.is_standby:
            self.context.downtime.tokens_ended()
            self.context.downtime.enter(STOPPING)
        self.state = state
        self.has_served = state == "ready" or (self.has_served and state == "stopping")
        self._changed()

    def report_exit(self, how: str, code: int = 1, cause: Cause | None = None, signal: int = 0) -> None:
        if self.is_running and self._exits:
            self._exits.put_nowait(Failure(f"{self.name} {how}", self.name, code, cause, signal))
        self.set_state("stopped")

    def new_lines(self) -> list[str]:
        lines = self.log.new_lines()
        for line in lines if self.is_first_rank and not self.program.node else ():
            self.context.drafts.see_line(line)
        return lines

    def begin(self) -> None:
        self.log.begin()
        self.started = time.time()

    def adopt(self, saved: Process) -> None:
        self.log.begin(saved.log_offset)
        self.started, self.state = saved.started, saved.state
        self.has_served = self.state == "ready"

    def process(self) -> Process:
        return Process(self.name, self.state, started=self.started, log_offset=self.log.start)

    @abstractmethod
    async def start(self) -> None: ...

    @abstractmethod
    async def terminate(self, patience: float, drain: bool = False) -> None:
        """Returns once nothing of it is left. Raises Busy while that cannot be done."""

    @abstractmethod
    def trouble(self) -> str:
        """Return what is wrong with it although it runs."""

    @property
    def restart_reason(self) -> str:
        """Say why the program's node would have it restarted."""
        why = self.node_status and self.node_status.restart_reason
        return f"{self.name} on {self.program.node}: {why}" if why else ""

    @abstractmethod
    async def take_over(self, standby: Self) -> None:
        """Make a standby's processes this program's own."""

    async def release(self) -> None:  # noqa: B027 - only a node keeps anything
        """Give up what was kept for a restart."""

    def family(self) -> list[Identity]:
        """Return its live processes. This reads all of /proc, so it is for a thread."""
        return []
