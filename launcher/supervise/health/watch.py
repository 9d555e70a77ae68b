"""A run that is up: the health of its engine, its services and its GPUs."""

import asyncio
import time
from collections.abc import Callable, Collection
from contextlib import aclosing, suppress

from launcher.engines.pair_client import PairClient
from launcher.errors import Busy
from launcher.host import gpus
from launcher.plan import guard, machine
from launcher.state.status import Cause
from launcher.supervise import evidence, holding
from launcher.supervise.context import Context
from launcher.supervise.health import core_watch
from launcher.supervise.health.engine_health import EngineHealth
from launcher.supervise.health.memory_watch import MemoryWatch
from launcher.supervise.health.revivals import Revivals
from launcher.supervise.health.role_health import RoleHealth
from launcher.supervise.process import lifetime
from launcher.supervise.programs.child import Child, Failure
from launcher.supervise.programs.group import Group
from launcher.supervise.start import adapters, readiness
from launcher.supervise.states import Event
from launcher.verify import results, wording

_CHECKS_BETWEEN_CENSUSES = 6  # Reading all of /proc is the dearest part of a check.
_APPLICATION_XIDS = (13, 31, 43, 45, 68, 109)  # These are a program's faults, not the card's, so the probe decides.


class Watch:
    def __init__(self, context: Context, group: Group, post: Callable[[Event, str], None]) -> None:
        self._context, self._group, self._post = context, group, post
        self._policy = context.policy
        self._health = EngineHealth(context, group.engine) if group.engine else None
        pair = context.api if context.role_engines else None
        self._roles = RoleHealth(pair, context.plan) if isinstance(pair, PairClient) else None
        self._memory = MemoryWatch(context, group)
        self._revivals = Revivals(context, self._see_program)
        self._troubles = {"probe": self._health.trouble if self._health else ""}
        self._restart_reasons: dict[str, str] = {}
        self._program_troubles: dict[str, str] = {}  # These are kept apart, since a service may have any name.
        self._sick_since: dict[str, float] = {}
        self._served_at = time.time()
        self._garbage = ""  # This is what the last check found.
        self._gpus: list[gpus.Gpu] = []
        self._was_serving = (context.current.health or {}).get("serving")

    async def run(self) -> None:
        """It ends only by raising the Failure that takes the group down."""
        self._context.check_now = self._check_now
        self._context.warn("guard", guard.warning(self._context.plan))
        try:
            await lifetime.first_of(
                self._handle_exits(), self._check_forever(), self._watch_cores(), self._check_gpus_forever()
            )
        finally:
            self._context.check_now = None
            await self._revivals.cancel()

    async def _handle_exits(self) -> None:
        children, exits = self._group.children, self._group.exits
        while not exits.empty():  # An exit that came as the start ended knows how the program ended.
            failure = exits.get_nowait()
            self._lost(children[failure.program], failure)
        for child in children.values():
            if child.state != "ready" and child not in self._revivals:  # A dead supervisor may have left it so.
                self._lost(child, Failure(f"{child.name} is not running", child.name, cause=Cause.EXITED))
        while True:
            failure = await exits.get()
            self._lost(children[failure.program], failure)

    def _lost(self, child: Child, failure: Failure) -> None:
        has_sibling = child.program.role and self._can_serve(child.program.role, without=[child.name])
        if child.program.required and not has_sibling:
            raise failure
        if self._roles and child.name in self._context.role_engines:
            self._roles.forget(child.name)
            self._context.cores.forget(child.name)
        self._revivals.begin(child, failure)

    def _can_serve(self, role: str, without: Collection[str]) -> bool:
        engines = self._context.role_engines.items()
        children = (self._group.children[name] for name, one in engines if one.role == role and name not in without)
        return any(child.state == "ready" and child not in self._revivals for child in children)

    def _see_program(self, name: str, trouble: str) -> None:
        self._program_troubles[name] = trouble
        if name in self._context.role_engines and not trouble:
            self._context.background(self._find_cores())
        self._report()

    async def _find_cores(self) -> None:
        await self._group.census()

    async def _check_now(self) -> None:
        """A sweep has to know whether the cell that has just ended was sound, and a change what clients have met."""
        if self._health and self._group.engine and self._context.is_measured:
            self._group.engine.new_lines()
            await self._health.check()
        elif self._health:
            await self._health.scrape()
            self._publish_health()
        for child in self._group.children.values():
            if child.is_running and child not in self._revivals:
                self._program_troubles[child.name] = child.trouble()
        self._report()

    async def _check_forever(self) -> None:
        began, checks = time.monotonic(), 0
        if self._health:
            await self._health.sample()
        while True:
            for child in self._group.children.values():
                await self._check_program(child, takes_census=checks % _CHECKS_BETWEEN_CENSUSES == 0)
            self._group.publish()
            self._troubles["memory"] = machine.memory_shortage(self._context.plan)
            await self._memory.check()
            self._publish_health()
            self._report()
            if checks or not self._context.current.is_unchecked:
                await asyncio.sleep(self._policy.health_interval)
            checks += 1
            await self._check_engine()
            await self._check_garbage()
            if time.monotonic() - began > self._policy.stable_after and not (self._health and self._health.failures):
                self._post(Event.STABLE, "")

    async def _check_engine(self) -> None:
        if not (health := self._health) or not self._group.engine:
            return
        self._group.engine.new_lines()
        await health.check()
        await self._check_roles(health)
        self._troubles["probe"] = health.trouble
        self._served_at = self._served_at if health.last_failure else time.time()
        self._publish_health()
        if await self._gives_up("probe", health.restart_reason):
            raise Failure(health.restart_reason, cause=Cause.NO_TOKEN)
        if not health.failures or health.restart_reason:
            self._context.update(is_unchecked=False)
        await adapters.check(self._context)

    async def _check_roles(self, health: EngineHealth) -> None:
        if not (roles := self._roles) or self._context.is_measured:
            return
        self._publish_health()
        children = self._group.children
        await roles.check(away=[name for name in self._context.role_engines if children[name] in self._revivals])
        await health.sample()  # Those probes did not pass the router, so they must not vouch for it.
        if roles.failing:
            health.excuse()
        self._troubles["roles"] = roles.trouble
        for name in roles.failing:
            if await self._gives_up(f"role {name}", reason := roles.restart_reason(name)):
                self._lost(children[name], Failure(reason, name, cause=Cause.NO_TOKEN))

    async def _check_garbage(self) -> None:
        """A replica is restarted for garbage in two checks in a row, but only while a sound one serves."""
        context, before = self._context, self._garbage
        self._garbage = (context.current.health or {}).get("garbage", "")
        if before and self._garbage and context.standing.has_sound_sibling and not await holding.held(context):
            raise Failure(self._garbage)

    async def _watch_cores(self) -> None:
        async with aclosing(core_watch.verdicts(self._context, self._group)) as verdicts:
            async for verdict in verdicts:
                self._troubles["core"] = verdict.trouble
                self._publish_health()
                if await self._gives_up("core", verdict.trouble if verdict.needs_restart else ""):
                    failure = Failure(verdict.trouble, verdict.program, cause=verdict.cause)
                    if verdict.program not in self._context.role_engines:
                        raise failure
                    self._lost(self._group.children[verdict.program], failure)
                self._report()

    async def _gives_up(self, source: str, restart_reason: str) -> bool:
        """A node only reports a program that is in need of a restart: the head knows of holds, and decides."""
        context = self._context
        if not context.record.is_node_run:
            return bool(restart_reason) and not await holding.held(context)
        self._restart_reasons[source] = context.redact(restart_reason)
        if restart_reason and not context.current.restart_reason:
            await evidence.collect(context, self._group, self._restart_reasons[source])
        context.update(restart_reason=next(filter(None, self._restart_reasons.values()), ""))
        return False

    async def _check_program(self, child: Child, takes_census: bool) -> None:
        if child in self._revivals:
            return
        child.new_lines()
        if takes_census:
            with suppress(Busy):
                await lifetime.call_with_timeout(child.family)
        trouble = child.trouble() or await self._silent(child)
        if child in self._revivals:  # It has exited meanwhile.
            return
        self._program_troubles[child.name] = trouble
        if child.program.node:
            restart_reason = child.restart_reason
        elif child.program.is_rank or child.is_server:
            return  # The probe decides.
        else:
            restart_reason = trouble if self._needs_restart(child, trouble) else ""
        if await self._gives_up(f"program {child.name}", restart_reason):
            self._sick_since.pop(child.name, None)
            self._lost(child, Failure(restart_reason, child.name, cause=Cause.NO_TOKEN))

    def _needs_restart(self, service: Child, trouble: str) -> bool:
        """It gets as long as a frozen engine does, so that a short stall only degrades the run."""
        if not trouble:
            self._sick_since.pop(service.name, None)
            return False
        now = time.monotonic()
        return now - self._sick_since.setdefault(service.name, now) > self._policy.time_to_give_up

    async def _silent(self, child: Child) -> str:
        """Only HTTP checks are repeated: a new connection to a drafter's port can evict the engine's."""
        url = self._context.fill(child.program.ready, child.name)
        is_checked = url.startswith("http") and not child.program.node and not self._context.is_measured
        if is_checked and not await lifetime.in_thread(readiness.answers, url, self._policy.health_timeout):
            return f"{child.name} does not answer at {url}"
        return ""

    async def _check_gpus_forever(self) -> None:
        """Check the GPUs apart from the other checks, which a driver that hangs must not hold up."""
        context = self._context
        while True:
            try:
                for code in await context.driver.ask(context.driver.xids.take, list[int]()):
                    context.note("GPU Xid error", xid=code)
                    if code not in _APPLICATION_XIDS:
                        self._troubles["xid"] = f"the GPU reported Xid error {code}"
                self._gpus = await context.driver.refresh()
                unusable = (f"GPU {gpu.index} is {gpu.unusable}" for gpu in self._gpus if gpu.unusable)
                self._troubles["gpu"] = next(unusable, "")
            except Busy as error:
                self._gpus, self._troubles["gpu"] = [], str(error)
            if context.current.health:
                self._publish_health()
            await asyncio.sleep(self._policy.health_interval)

    def _publish_health(self) -> None:
        ours = {member.pid for process in self._context.current.processes for member in process.family}
        memory = [
            {"index": gpu.index, "used": gpu.used, "own": gpu.used_by(ours), "total": gpu.total} for gpu in self._gpus
        ]
        if self._health:
            health, failing = self._health.summary(), self._roles.failing if self._roles else ()
            roles = {role_engine.role for role_engine in self._context.role_engines.values()}
            health["serving"] &= all(self._can_serve(role, without=failing) for role in roles)
            self._context.update(health=health | {"gpu_memory": memory})
            if health["serving"]:
                self._context.downtime.tokens_came_back()
            else:
                self._context.downtime.tokens_ended(self._served_at if self._health.last_failure else None)

    def _report(self) -> None:
        if self._health:
            known = results.stored(self._context.current)
            self._troubles |= {"checks": wording.reason(known) if known else "", "clients": self._context.meter.trouble}
        self._troubles["door"] = self._context.standing.trouble
        troubles = (*self._program_troubles.values(), *self._troubles.values(), *self._context.drafts.alarms)
        reason = "; ".join(filter(None, troubles))
        if (serving := (self._context.current.health or {}).get("serving")) != self._was_serving:
            self._context.note("serving", serving=serving)
            self._was_serving = serving
        self._post(Event.IMPAIRED if reason else Event.RECOVERED, self._context.redact(reason))
