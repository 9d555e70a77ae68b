"""A program on this machine, in a container or not."""

import asyncio
import subprocess
import time
from dataclasses import asdict
from typing import Any

from launcher import storage
from launcher.host import containers, ports, processes
from launcher.host.processes import Identity
from launcher.plan.invocation import container_name, invocation
from launcher.plan.model import ENGINE
from launcher.records.runs import identity
from launcher.storage import Json
from launcher.supervise import lifetime
from launcher.supervise.child import Child, Failure

BRIEF_PATIENCE = 2.0  # for what has no work to finish; vLLM ignores SIGTERM while it starts
_DRAIN_POLL = 0.1


class LocalChild(Child):
    leader: Identity | None = None
    _known: tuple[Identity, ...] = ()
    _process: "subprocess.Popen[bytes] | None" = None

    @property
    def container(self) -> containers.Container | None:
        return self.context.plan.container if self.program.is_rank else None

    async def start(self) -> None:
        context, plan = self.context, self.context.plan
        if self.container:
            await lifetime.in_thread(self.container.remove, containers.name_label(plan.name))
        call = invocation(plan, self.program, context.placement, context.run.dir, context.environ)
        env = context.environ | call.env | plan.secret_env(self.name, context.secret_values)
        self.begin()
        try:
            if plan.overlay and self.program.is_rank and not self.container:
                plan.overlay.build_view(context.run.dir / "overlay")
            with open(storage.open_append(self.log.path), "ab") as output:
                self._process = lifetime.spawn(
                    call.argv, env, context.run.marker + self.name, context.placement.cpus.get(self.name, ()),
                    cwd=context.folder, stdout=output, stderr=output,
                )  # fmt: skip
        except OSError as error:
            raise Failure(f"{self.name} could not be started: {error}") from None
        self.leader = Identity.of(self._process.pid)
        context.note("process started", process=self.name, pid=self.leader.pid)
        self._watcher = asyncio.create_task(self._watch(self.leader))
        self.set_state("starting")

    def adopt(self, saved: Json) -> None:
        super().adopt(saved)
        self.leader = identity(saved.get("identity"))
        self._known = tuple(Identity(**member) for member in saved.get("family", ()))
        if self.leader:
            self._watcher = asyncio.create_task(self._watch(self.leader))

    async def _watch(self, leader: Identity) -> None:
        await lifetime.exit_of(leader)
        how = lifetime.how_it_ended(self._process)
        self.context.note("process ended", process=self.name, pid=leader.pid, how=how)
        self.report_exit(how)

    def family(self) -> list[Identity]:
        leaders = [self.leader] if self.leader else []
        marker = self.context.run.marker + self.name
        self._known = tuple(processes.family(marker, [*leaders, *self._known], [leader.pid for leader in leaders]))
        return list(self._known)

    async def listens_on(self, port: int) -> bool:
        if not self.container:
            return ports.is_listener({file for member in self.family() for file in ports.open_files(member.pid)}, port)
        if self.container.has_own_network:  # its runtime forwards the port; the lease and a test bind have to do
            return True
        held = await lifetime.in_thread(self.container.sockets, container_name(self.context.run.dir, self.program))
        return held is None or ports.is_listener(held, port)

    def trouble(self) -> str:
        frozen = [member.pid for member in (self.leader, *self._known) if member and member.frozen]
        return f"{self.name} is frozen (pid {frozen[0]} is stopped)" if frozen else ""

    async def terminate(self, patience: float, drain: bool = False) -> None:
        was_serving = self.has_served and bool(self.family()) and not self.trouble()
        if drain and was_serving and self.name == ENGINE and self.state == "ready":
            await self._drain()
        if self.leader and self.leader.stat():
            self.set_state("stopping")
            # The leader alone: an engine whose workers are signalled too cannot finish its requests.
            await lifetime.ask_to_end([self.leader], patience if was_serving else min(patience, BRIEF_PATIENCE))
            if not self.leader.stat() and not self.container:
                await lifetime.ask_to_end(self.family(), min(patience, BRIEF_PATIENCE) / 2)
        if self.container and self.leader:
            await lifetime.in_thread(self.container.remove, containers.run_label(self.context.run.id))
        await lifetime.kill_all(self.family)
        if self._watcher:
            await asyncio.shield(self._watcher)
        self.leader = self._process = self._watcher = None
        self.log.new_lines()
        self.set_state("stopped")

    async def _drain(self) -> None:
        """Idle means that both gauges are there and zero. Missing metrics say nothing."""
        context = self.context
        deadline = time.monotonic() + context.policy.drain_timeout
        while (left := deadline - time.monotonic()) > 0 and self.is_running:
            metrics = await lifetime.in_thread(context.api.metrics, min(5, left))
            if metrics.get("running") == 0 and metrics.get("waiting") == 0:
                return
            load = (
                f"{metrics['running'] + metrics.get('waiting', 0):g} requests" if "running" in metrics else "no metrics"
            )
            context.publish(phase=f"draining ({load})")
            await asyncio.sleep(_DRAIN_POLL)
        context.note("drain timed out")

    def summary(self) -> dict[str, Any]:
        leader = self.leader if self.state != "stopped" else None
        known = {"identity": leader and asdict(leader), "family": list(map(asdict, self._known))}
        return super().summary() | {"pid": leader and leader.pid, **known}
