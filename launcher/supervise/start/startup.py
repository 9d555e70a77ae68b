"""One start: the programs in order, their readiness, the gates and the warm-up."""

import asyncio
import time
from collections import defaultdict

from launcher import storage, units
from launcher.engines import metrics
from launcher.engines.diagnosis import STALLED
from launcher.errors import Busy
from launcher.host.processes import Identity
from launcher.plan import machine, path, pins, weights
from launcher.plan.model import ENGINE
from launcher.state.status import Cause
from launcher.supervise.context import Context
from launcher.supervise.process import lifetime
from launcher.supervise.process.logs import Log
from launcher.supervise.programs.child import Child, Failure
from launcher.supervise.programs.group import Group
from launcher.supervise.programs.local_child import LocalChild
from launcher.supervise.start import adapters, gates, readiness, resources, verification
from launcher.supervise.start.progress import Progress

WAKING = "waking the standby"
_LOG_POLL = 0.05


class Starter:
    """Starts a run's programs anew. A run with standbys has a subclass that draws on them."""

    def __init__(self, context: Context, group: Group) -> None:
        self._context, self._group = context, group

    @property
    def wakes(self) -> bool:
        """Return whether the engine is only woken, and so has passed its hook, its gates and its warm-up already."""
        return False

    async def prewarm(self) -> None:
        """Do what can be done while the predecessor still serves."""

    async def fail_over(self) -> bool:
        """Put a standby in a failed engine's place without waiting for that one's end, and return whether it worked."""
        return False

    async def bring_up(self, patience: float, is_planned: bool) -> None:
        await Startup(self._context, self._group).run(patience)

    async def start(self, child: Child) -> None:
        await child.start()

    def prepare(self) -> None:
        """Get ready for the next start, in the background."""

    async def discard(self) -> None:
        """End what was prepared. Raises Busy while a process is left."""


class Startup:
    def __init__(self, context: Context, group: Group, starter: Starter | None = None) -> None:
        self._starter = starter or Starter(context, group)
        self._context, self._group, self._policy = context, group, context.policy
        # The sound engines of a pair outlast the restart of another.
        is_ready = (child.program.role and child.state == "ready" for child in group.children.values())
        self._has_kept_roles = bool(context.current.restarts) and any(is_ready)
        self._ready = {name: asyncio.Event() for name in group.children}
        self._unread: dict[str, list[str]] = defaultdict(list)
        has_new_engine = bool(group.engine) and not (self._starter.wakes or self._has_kept_roles)
        self._gates = gates.LogGates(context.policy, has_new_engine)
        self._progress = Progress(context, group)

    @property
    def _loads_engine_here(self) -> bool:
        return not self._starter.wakes and any(program.is_rank for program in self._context.plan.local)

    async def run(self, patience: float) -> None:
        """Programs that already run, as after an adoption, are only waited for."""
        context, group = self._context, self._group
        is_new = not any(child.is_running for child in group.children.values())
        context.cores.forget()
        context.update(host_memory=None, sample_seconds=())
        if group.engine:
            context.update(health={"serving": False, "asleep": False})
        if is_new or (self._has_kept_roles and not (group.engine and group.engine.is_running)):
            await resources.wait_for(context, group, patience)
        if is_new and not context.current.ready_at:
            await context.downtime.take_over()
        if is_new and context.current.restarts and self._loads_engine_here:
            await self._check_pins()
        began, context.drafts = time.monotonic(), context.fresh_draft_health()
        stalls = context.background(self._progress.tell_stalls())
        try:
            async with asyncio.timeout(self._policy.start_timeout):
                await lifetime.first_of(self._first_exit(), self._bring_up(is_new), self._read_logs_forever())
        except TimeoutError:
            raise self._too_late() from None
        finally:
            await lifetime.cancel(stalls)
        self._progress.enter("")
        if group.engine:
            context.update(health={"serving": True, "asleep": False, "garbage": ""})
        context.update(start_seconds=round(time.monotonic() - began, 3), last_probe="")
        group.keep_lease(loading=False)

    def _too_late(self) -> Failure:
        status, is_stalled = self._context.current, self._progress.is_stalled
        late = next((name for name, ready in self._ready.items() if not ready.is_set()), "the warm-up")
        limit = f"{units.span(self._policy.start_timeout)} (LAUNCH_START_TIMEOUT)"
        reason = f"{late} was not ready within {limit}; last: {status.last_probe or status.phase}"
        return Failure(reason, cause=Cause.TIMED_OUT, advice=STALLED if is_stalled else "")

    async def _check_pins(self) -> None:
        if self._context.plan.overlay or self._context.plan.container:
            await lifetime.in_thread(machine.check_pins, self._context.plan)

    async def _first_exit(self) -> None:
        raise await self._group.exits.get()

    async def _bring_up(self, is_new: bool) -> None:
        if is_new and self._policy.before_start and self._loads_engine_here:
            await self._before_start()
        await lifetime.all_of(*map(self._start, self._group.children.values()))
        if self._group.engine:
            if not self._starter.wakes:
                await gates.warm_up(self._context.api, self._policy, self._progress.enter)
            await self._inspect()
        self._read_logs()
        self._gates.require_expected()

    async def _inspect(self) -> None:
        context = self._context
        plan = pins.to_served(context.plan, context.current.model_revision)
        context.update(model_revision=await lifetime.in_thread(weights.revision, plan, context.environ))
        await lifetime.in_thread(gates.require_guarded, context)
        await verification.before_traffic(context, self._progress.enter)
        await adapters.check_after_start(context)
        ranks, usage = await lifetime.in_thread(context.api.scrape, context.policy.health_timeout)
        for kind, text in gates.warnings(context, metrics.total(ranks)).items():
            context.warn(kind, text)
        context.meter.begin(time.monotonic(), usage)

    async def _start(self, child: Child) -> None:
        for name in self._awaited_by(child):
            await self._ready[name].wait()
        if not child.is_running:
            if self._starter.wakes and child is self._group.engine:
                self._progress.enter(WAKING)
            await self._starter.start(child)
        if child.state != "ready":
            self._progress.enter(f"starting {child.name}")
            if child is self._group.engine:
                await self._until_token(self._group.engine)
                self._context.note("first token")
            else:
                await readiness.until_ready(self._context, child, self._unread[child.name])
            if not child.is_running:
                await asyncio.Future()  # Its exit is on the way, with the reason.
            self._read_logs()  # The phases are taken only from a program that is starting.
            child.set_state("ready")
        if child.is_server and not self._context.plan.door:  # A door holds requests until the start is over.
            self._context.downtime.stop()
        self._ready[child.name].set()

    async def _until_token(self, engine: LocalChild) -> None:
        """An engine that was kept may have hung meanwhile. The failure names none, so all are started anew."""
        patience = self._policy.time_to_give_up
        try:
            async with asyncio.timeout(patience if self._has_kept_roles else None):
                await readiness.until_token(self._context, engine)
        except TimeoutError:
            raise Failure(f"no token came through the router in {units.span(patience)}", cause=Cause.NO_TOKEN) from None

    def _awaited_by(self, child: Child) -> list[str]:
        """The halves of a hand-written pair load side by side, unless they share a GPU."""
        context, after = self._context, child.program.after
        gpus, entrance = context.placement.gpus, path.entrance(context.plan)
        shares = any(
            set(gpus.get(name, ())) & set(gpus.get(child.name, ())) for name in after if name in context.role_engines
        )
        if child.name != ENGINE or not context.role_engines or shares:
            return list(after)
        return [name for name in after if name not in context.role_engines and not (entrance and name == entrance.name)]

    async def _before_start(self) -> None:
        context, log = self._context, Log(self._context.run.log("hook"), self._context.hidden)
        self._progress.enter("LAUNCH_BEFORE_START")
        rank = context.plan.ranks[0]
        env = {name: context.fill(value, rank.name) for name, value in rank.env.items()}
        env = context.environ | env | context.plan.secret_env(rank.name, context.secret_values)
        log.begin()
        try:
            with open(storage.open_append(log.path), "ab") as output:
                argv = [context.fill(word) for word in self._policy.before_start]
                hook = lifetime.spawn(
                    argv, env, f"{context.run.marker}hook", stdout=output, stderr=output, cwd=context.folder
                )
        except OSError as error:
            raise Failure(f"LAUNCH_BEFORE_START could not be started: {error}", cause=Cause.GATE) from None
        await lifetime.exit_of(Identity.of(hook.pid))
        how, said = lifetime.how_it_ended(hook), log.tail().strip().rpartition("\n")[2]
        if hook.returncode:
            reason = f"LAUNCH_BEFORE_START {how}: {said}".rstrip(": ")
            raise Failure(reason, code=Busy.code) if hook.returncode == Busy.code else Failure(reason, cause=Cause.GATE)

    async def _read_logs_forever(self) -> None:
        while True:
            await asyncio.sleep(_LOG_POLL)
            self._read_logs()

    def _read_logs(self) -> None:
        for child in self._group.children.values():
            lines = child.new_lines() if child.is_running and not child.program.node else []
            if child.state == "starting" and child.program.ready.startswith("log:"):
                self._unread[child.name] += lines
            for line in lines:
                self._gates.see(child.name, line)
                if child.is_first_rank and child.state == "starting":
                    self._progress.see(line)
