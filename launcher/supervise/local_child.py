"""A program on this machine, in a container or not."""

import asyncio
import subprocess
import time
from dataclasses import replace
from functools import partial

from launcher import storage
from launcher.host import containers, ports, processes
from launcher.host.processes import Identity
from launcher.plan.invocation import Invocation, container_name, invocation
from launcher.plan.model import ENGINE
from launcher.records.runs import names_in
from launcher.records.status import Cause, Process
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
        call = await lifetime.in_thread(self._prepare) if self.container else self._invocation()
        env = context.environ | call.env | plan.secret_env(self.name, context.secret_values)
        self.begin()
        try:
            if plan.overlay and self.program.is_rank and not self.container:
                await lifetime.in_thread(plan.overlay.build_view, context.run.dir / "overlay")
            with open(storage.open_append(self.log.path), "ab") as output, containers.env_file(call.env_file) as stdin:
                self._process = lifetime.spawn(
                    call.argv, env, context.run.marker + self.name, context.placement.cpus.get(self.name, ()),
                    cwd=context.folder, stdin=stdin, stdout=output, stderr=output,
                )  # fmt: skip
        except OSError as error:
            raise Failure(f"{self.name} could not be started: {error}") from None
        self.leader = Identity.of(self._process.pid)
        self.logger.info("process started", pid=self.leader.pid)
        self._watcher = context.insist(partial(self._watch, self.leader), program=self.name)
        self.set_state("starting")

    def _invocation(self) -> Invocation:
        context = self.context
        where = context.placement, context.run.dir
        return invocation(context.plan, self.program, *where, context.environ, context.secret_values)

    def _prepare(self) -> Invocation:
        """For a container, this takes the runtime and a walk through the model's folder."""
        assert self.container
        self.container.remove(containers.name_label(self.context.plan.name), self._other_runs)
        return self._invocation()

    def _other_runs(self) -> list[str]:
        """Their containers are no leftovers, whatever their name: a replica's, or a predecessor's that still serves."""
        return [containers.run_label(run_id) for run_id in names_in("live") if run_id != self.context.run.id]

    def adopt(self, saved: Process | Json) -> None:
        super().adopt(saved := Process.of(saved))
        self.leader, self._known = saved.identity, saved.family
        if self.leader:
            self._watcher = self.context.insist(partial(self._watch, self.leader), program=self.name)

    async def _watch(self, leader: Identity) -> None:
        await lifetime.exit_of(leader)
        how = lifetime.how_it_ended(self._process)
        self.logger.info("process ended", pid=leader.pid, how=how)
        signal = max(0, -(self._process.returncode or 0)) if self._process else 0
        self.report_exit(how, cause=Cause.KILLED if signal else Cause.EXITED, signal=signal)

    def family(self) -> list[Identity]:
        leaders = [self.leader] if self.leader else []
        marker = self.context.run.marker + self.name
        sessions = [leader.pid for leader in leaders]
        self._known = tuple(processes.family(marker, [*leaders, *self._known], sessions, self.context.born_after))
        return list(self._known)

    async def listens_on(self, port: int) -> bool:
        if not self.container:
            return await lifetime.in_thread(self._family_listens_on, port)
        if self.container.has_own_network:  # its runtime forwards the port; the lease and a test bind have to do
            return True
        held = await lifetime.in_thread(self.container.sockets, container_name(self.context.run.dir, self.program))
        return held is None or ports.is_listener(held, port)

    def _family_listens_on(self, port: int) -> bool:
        return ports.is_listener({file for member in self.family() for file in ports.open_files(member.pid)}, port)

    def trouble(self) -> str:
        frozen = [member.pid for member in (self.leader, *self._known) if member and member.frozen]
        return f"{self.name} is frozen (pid {frozen[0]} is stopped)" if frozen else ""

    async def terminate(self, patience: float, drain: bool = False) -> None:
        was_serving = self.has_served and bool(await lifetime.look(self.family)) and not self.trouble()
        if drain and was_serving and self.name == ENGINE and self.state == "ready":
            await self._drain()
        if self.leader and self.leader.stat():
            self.set_state("stopping")
            # The leader alone: an engine whose workers are signalled too cannot finish its requests.
            await lifetime.ask_to_end([self.leader], patience if was_serving else min(patience, BRIEF_PATIENCE))
            if not self.leader.stat() and not self.container:
                await lifetime.ask_to_end(await lifetime.look(self.family), min(patience, BRIEF_PATIENCE) / 2)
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
        if context.plan.door or (context.status.health or {}).get("asleep"):
            return  # the door has drained it by its own count; a sleeping engine's queue cannot move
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

    def summary(self) -> Process:
        leader = self.leader if self.state != "stopped" else None
        return replace(super().summary(), pid=leader.pid if leader else None, identity=leader, family=self._known)
