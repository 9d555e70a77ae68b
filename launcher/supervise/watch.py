"""A run that is up: its health, and the services that restart alone."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from launcher.errors import LaunchError
from launcher.host import gpus
from launcher.plan import machine
from launcher.records import holds
from launcher.supervise import evidence, lifetime, readiness
from launcher.supervise.child import Child, Failure
from launcher.supervise.context import Context
from launcher.supervise.engine_health import EngineHealth
from launcher.supervise.group import Group
from launcher.supervise.local_child import BRIEF_PATIENCE
from launcher.supervise.logs import Log
from launcher.supervise.remote_child import RemoteChild
from launcher.supervise.startup import until_ready
from launcher.supervise.states import Event, Machine

HOLD_POLL = 0.25
_CHECKS_BETWEEN_CENSUSES = 6  # reading all of /proc is the dearest part of a check
_APPLICATION_XIDS = (13, 31, 43, 45, 68, 109)  # a program's fault, not the card's; the probe decides on these


def hold_on(context: Context) -> holds.Hold | None:
    return None if context.is_measured else holds.covering(context.plan.name)


class Watch:
    def __init__(self, context: Context, group: Group, xids: gpus.XidWatch, post: Callable[[Event, str], None]) -> None:
        self._context, self._group, self._xids, self._post = context, group, xids, post
        self._policy = context.policy
        self._health = EngineHealth(context, group.engine) if group.engine else None
        self._troubles: dict[str, str] = {}
        self._sick_since: dict[str, float] = {}
        self._revivals: dict[str, asyncio.Task[None]] = {}
        self._streaks: dict[str, int] = {}

    async def run(self) -> None:
        """Ends only by raising the Failure that takes the group down."""
        self._context.check_now = self._check_now
        try:
            await lifetime.first_of(self._handle_exits(), self._check_forever())
        finally:
            self._context.check_now = None
            await lifetime.cancel(*self._revivals.values())

    async def _handle_exits(self) -> None:
        children, exits = self._group.children, self._group.exits
        while not exits.empty():  # one that came as the start ended knows how it ended
            failure = exits.get_nowait()
            self._lost(children[failure.program], failure)
        for child in children.values():
            if child.state != "ready" and child.name not in self._revivals:  # as a dead supervisor left it
                self._lost(child, Failure(f"{child.name} is not running", child.name))
        while True:
            failure = await exits.get()
            self._lost(children[failure.program], failure)

    def _lost(self, child: Child, failure: Failure) -> None:
        if child.program.required:
            raise failure
        self._troubles[child.name] = str(failure)
        self._report()
        if child.name not in self._revivals:
            self._revivals[child.name] = asyncio.create_task(self._revive(child))

    async def _revive(self, child: Child) -> None:
        """For as long as it takes: the engine serves meanwhile, and the run says that it is degraded."""
        if time.time() - child.started > self._policy.stable_after:
            self._streaks[child.name] = 0
        while True:
            self._streaks[child.name] = streak = self._streaks.get(child.name, 0) + 1
            with suppress(LaunchError, TimeoutError):
                await self._while_held()
                await child.terminate(BRIEF_PATIENCE)
                await asyncio.sleep(Machine(streak=streak).backoff)
                await self._while_held()
                await child.start()
                lines: list[str] = []
                async with asyncio.timeout(self._policy.start_timeout):
                    await lifetime.first_of(
                        self._read_while_running(child, lines), until_ready(self._context, child, lines)
                    )
                if child.is_running:
                    break
        child.set_state("ready")
        self._context.note("service restarted", process=child.name)
        del self._revivals[child.name]
        self._troubles.pop(child.name, None)
        self._report()

    async def _while_held(self) -> None:
        while hold_on(self._context):
            await asyncio.sleep(HOLD_POLL)

    async def _read_while_running(self, child: Child, lines: list[str]) -> None:
        while child.is_running:
            lines += child.new_lines()
            await asyncio.sleep(readiness.POLL)

    async def _check_now(self) -> None:
        """For a sweep, which has to know whether the cell that has just ended was sound."""
        if self._health and self._group.engine and self._context.is_measured:
            self._group.engine.new_lines()
            await self._health.check()
        for child in self._group.children.values():
            if child.is_running and child.name not in self._revivals:
                self._troubles[child.name] = child.trouble()
        self._report()

    async def _check_forever(self) -> None:
        began, checks = time.monotonic(), 0
        if self._health:
            await self._health.sample()
        while True:
            await self._check_services(takes_census=checks % _CHECKS_BETWEEN_CENSUSES == 0)
            self._check_machine()
            self._report()
            await asyncio.sleep(self._policy.health_interval)
            checks += 1
            await self._check_engine()
            if time.monotonic() - began > self._policy.stable_after and not (self._health and self._health.failures):
                self._post(Event.STABLE, "")

    async def _check_engine(self) -> None:
        if not (health := self._health) or not self._group.engine:
            return
        self._group.engine.new_lines()
        await health.check()
        limit, why = self._policy.health_failures, health.last_failure
        self._troubles["probe"] = why and f"no token in {health.failures} of {limit} probes: {why}"
        hopeless = f"the engine gave no token in {health.failures} probes in a row: {why}"
        if self._gives_up(hopeless if health.failures >= limit else ""):
            raise Failure(hopeless)

    def _gives_up(self, hopeless: str) -> bool:
        """A node only reports a program that is past hope: the head knows of holds, and decides."""
        context = self._context
        if context.run.record["verb"] != "part":
            return bool(hopeless) and not hold_on(context)
        if hopeless and not context.status.get("hopeless"):
            evidence.save(context, self._group, context.redact(hopeless))
        context.publish(hopeless=context.redact(hopeless))
        return False

    async def _check_services(self, takes_census: bool) -> None:
        for child in [child for child in self._group.children.values() if child.name not in self._revivals]:
            child.new_lines()
            child.log.cap(self._policy.log_max)
            if takes_census:
                child.family()
            self._troubles[child.name] = trouble = child.trouble() or await self._silent(child)
            if isinstance(child, RemoteChild):
                hopeless = child.hopeless
            elif child.program.is_rank:
                continue  # the probe decides
            else:
                hopeless = trouble if self._is_past_hope(child, trouble) else ""
            if self._gives_up(hopeless):
                self._sick_since.pop(child.name, None)
                self._lost(child, Failure(hopeless, child.name))
        self._group.publish()

    def _is_past_hope(self, service: Child, trouble: str) -> bool:
        """It gets as long as a frozen engine does, so that a short stall only degrades the run."""
        if not trouble:
            self._sick_since.pop(service.name, None)
            return False
        policy, now = self._policy, time.monotonic()
        allowance = policy.health_failures * (policy.health_interval + policy.health_timeout)
        return now - self._sick_since.setdefault(service.name, now) > allowance

    async def _silent(self, child: Child) -> str:
        """Only HTTP checks are repeated: a new connection to a drafter's port can evict the engine's."""
        url = self._context.fill(child.program.ready, child.name)
        is_checked = url.startswith("http") and not child.program.node and not self._context.is_measured
        if is_checked and not await lifetime.in_thread(readiness.answers, url, self._policy.health_timeout):
            return f"{child.name} does not answer at {url}"
        return ""

    def _check_machine(self) -> None:
        context = self._context
        self._troubles["memory"] = machine.memory_shortage(context.plan)
        for code in self._xids.take():
            context.note("GPU Xid error", xid=code)
            if code not in _APPLICATION_XIDS:
                self._troubles["xid"] = f"the GPU reported Xid error {code}"
        for name in ("supervisor.log", "hook.log", "events.jsonl"):
            Log(context.run.dir / name).cap(self._policy.log_max)
        now = gpus.refresh(context.placement.all_gpus)
        self._troubles["gpu"] = next((f"GPU {gpu.index} is {gpu.unusable}" for gpu in now if gpu.unusable), "")
        memory = [
            {"index": gpu.index, "used": gpu.total and gpu.total - (gpu.free or 0), "total": gpu.total} for gpu in now
        ]
        if self._health:
            context.publish(health=self._health.summary() | {"gpu_memory": memory})

    def _report(self) -> None:
        reason = "; ".join(filter(None, (*self._troubles.values(), *self._context.drafts.alarms)))
        self._post(Event.IMPAIRED if reason else Event.RECOVERED, self._context.redact(reason))
