"""What every part of a supervisor shares: the run, its secrets, its logger, and the status that it publishes."""

import asyncio
import os
import sys
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import replace
from functools import cached_property
from typing import Any

from launcher import __version__
from launcher.config import secrets
from launcher.config.expansion import fill
from launcher.door.protocol import Standing
from launcher.engines.client import EngineClient
from launcher.engines.dspark.health import DraftHealth
from launcher.host.processes import Identity
from launcher.plan import path, pins
from launcher.plan.model import Program
from launcher.state.runs import Run
from launcher.state.status import Status
from launcher.supervise.downtime import Stopwatch
from launcher.supervise.process.cores import Cores
from launcher.supervise.process.driver import Driver
from launcher.supervise.run_files import RunFiles, logger_of
from launcher.supervise.states import FIRST_BACKOFF, LONGEST_BACKOFF
from launcher.verify.terms import Terms, of_start
from launcher.verify.traffic import Meter

_SAVE_DELAY = 0.03  # The delay gathers a restart's changes into one write, after the successor has been started.


class Context:
    def __init__(
        self, run: Run, secret_values: dict[str, str], environ: dict[str, str], is_adoption: bool = False
    ) -> None:
        self.record, self.is_adoption = run.read_record(), is_adoption
        self.run, self.plan, self.placement = run, run.plan, run.placement
        self.role_engines = path.behind_router(self.plan)
        self.policy, self.secret_values = run.plan.policy, secret_values
        self.environ = {name: value for name, value in environ.items() if name not in self.plan.unset}
        self.hidden = [*secrets.parts(secret_values), *secrets.in_environment(environ)]
        self.is_measured = self.record.measured  # A sweep's arm gets no probes once it is ready.
        self.hook_marker = f"event-{run.id}/"  # A hook may outlast a restart, so it is not under the run's own marker.
        self.current = replace(run.read_status(), supervisor=Identity.own(), launcher_version=__version__)
        if is_adoption and self.current.is_serving and self.plan.server in self.plan.local and not self.is_measured:
            self.current = replace(self.current, is_unchecked=True)
        self.told = self.current  # The socket answers with this status.
        # No process of a new run is older than its supervisor, which spares a look at the environment of the others.
        self.born_after = 0 if is_adoption else Identity.own().started
        self.files = RunFiles(run)
        self.journal = self.files.journal
        self.logger = logger_of(run.id, self._record_event, self._complain, self.redact)
        self.driver = Driver(self.placement.all_gpus, self.policy.health_timeout)
        self.drafts, self.cores = DraftHealth(), Cores()
        self.last_metrics: dict[str, float] = {}
        self.standing = Standing()  # The door has said this last.
        self.meter = Meter(self.current.traffic)
        self.skips_checks = False  # The restart under way was asked for with --no-verify.
        self.downtime = Stopwatch(self)
        self.called = asyncio.Event()  # The head wants a prewarming node run to go on.
        self.check_now: Callable[[], Coroutine[Any, Any, None]] | None = None
        self.learn_now: Callable[[], Awaitable[None]] | None = None
        self.followers: list[Callable[[], None]] = []
        self._saved_milestones = _milestones(self.current)
        self._is_unsaved = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()

    @cached_property
    def api(self) -> "EngineClient":
        return path.client(self.plan, self.placement, self.secret_values)

    def follow_engine_to(self, slot: int) -> None:
        if (moved := self.run.placement.of_slot(slot)) != self.placement:
            self.placement = moved
            vars(self).pop("api", None)
            self.update(url=moved.url)

    @property
    def folder(self) -> str:
        """Return the programs' working directory, unless it has gone."""
        return self.plan.folder if os.access(self.plan.folder, os.X_OK) else str(self.run.dir)

    @property
    def are_cores_hidden(self) -> bool:
        """What a container daemon starts is not among our processes."""
        return bool(self.plan.container) and not self.cores.living

    def terms(self) -> Terms:
        return of_start(self.run, self.current, self.skips_checks)

    def fresh_draft_health(self) -> DraftHealth:
        return DraftHealth.of(self.plan.speculation, self.plan.ranks[0].env if self.plan.server else {})

    def fill(self, text: str, program: str = "") -> str:
        return fill(text, self.placement.late_values(program, self.run.dir))

    def pinned(self, program: Program) -> Program:
        """A restart serves the commit that this run has served, also where its Plan has no pins."""
        plan = pins.to_served(self.plan, self.current.model_revision)
        return next(each for each in plan.programs if each.name == program.name)

    def redact(self, text: str) -> str:
        return secrets.redact(text, self.hidden)

    def update(self, **changes: Any) -> None:
        """Followers hear at once, and the file follows. Only the first `ready` and the end are on disk first."""
        if (status := replace(self.current, **changes)) != self.current:
            self.current = status
            self._is_unsaved.set()
            self._tell()

    def warn(self, kind: str, text: str) -> None:
        """Replace the warning of this kind. No text takes it back."""
        warnings = self.current.warnings | {kind: self.redact(text)}
        self.update(warnings={kind: text for kind, text in warnings.items() if text})

    def _tell(self) -> None:
        if self.told is not self.current and _milestones(self.current) == self._saved_milestones:
            self.told = self.current
            for follower in list(self.followers):
                follower()

    def save(self) -> None:
        """Have the status written in a moment."""
        self._is_unsaved.set()

    async def save_now(self) -> None:
        self._is_unsaved.clear()
        await self.files.save(status := self.current)
        self._saved_milestones = tuple(map(max, self._saved_milestones, _milestones(status)))
        self._tell()

    async def save_forever(self) -> None:
        while await self._is_unsaved.wait():
            await asyncio.sleep(_SAVE_DELAY)
            if self._is_unsaved.is_set():
                await self.save_now()

    def on_disk(self, write: Callable[[], object]) -> None:
        """Have something written before the status is next."""
        self.files.add(write)
        self.save()

    def note(self, event: str, **facts: Any) -> None:
        self.logger.info(event, **facts)

    def _record_event(self, event: str, **facts: Any) -> None:
        self.journal.add(event, **facts)
        self._is_unsaved.set()

    def _complain(self, text: str) -> None:
        self.on_disk(lambda: print(text, file=sys.stderr, flush=True))

    def report_fault(self, error: BaseException, **facts: Any) -> str:
        """Log an error in the supervisor's own code, and return the words for the run's status."""
        self.logger.error("the supervisor failed", problem=repr(error), exc_info=error, **facts)
        return self.redact(f"the supervisor failed: {error!r} (see supervisor.log)")

    def background(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        """Start a task whose error is reported."""

        def see_end(task: "asyncio.Task[None]") -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self.report_fault(error)

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(see_end)
        return task

    def keep_retrying(self, work: Callable[[], Awaitable[None]], **facts: Any) -> "asyncio.Task[None]":
        """Start a task that the run cannot do without: after an error, which is reported, it begins again."""

        async def attempts() -> None:
            pause = FIRST_BACKOFF
            while True:
                try:
                    return await work()
                except Exception as error:
                    self.report_fault(error, **facts)
                await asyncio.sleep(pause := min(LONGEST_BACKOFF, pause * 2))

        return self.background(attempts())


def _milestones(status: Status) -> tuple[bool, ...]:
    """Return what a command that has waited for it goes on to read from the file."""
    return bool(status.ready_at), status.has_ended
