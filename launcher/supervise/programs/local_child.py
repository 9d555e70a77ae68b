"""A program on this machine, in a container or not."""

import asyncio
import signal
import subprocess
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from launcher import storage
from launcher.host import containers, ports, processes
from launcher.host.processes import Identity
from launcher.plan import path, secret_flags
from launcher.plan.invocation import Invocation, container_name, invocation, place
from launcher.plan.model import ENGINE, OFF
from launcher.plan.placement import Placement
from launcher.state.runs import names_in
from launcher.state.status import Cause, Process
from launcher.supervise.process import lifetime
from launcher.supervise.programs import drain as draining
from launcher.supervise.programs.child import Child, Failure

BRIEF_PATIENCE = 2.0  # This is for a program with no work to finish. vLLM ignores SIGTERM while it starts.
_LAST_WORDS = 0.5  # An engine gets this long to send what it has left.


class LocalChild(Child):
    slot = 0
    leader: Identity | None = None
    _known: tuple[Identity, ...] = ()
    _process: "subprocess.Popen[bytes] | None" = None

    @property
    def container(self) -> containers.Container | None:
        return self.context.plan.container if self.program.is_rank else None

    @property
    def place(self) -> str:
        return place(self.program, self.slot)

    @property
    def placement(self) -> Placement:
        return self.context.run.placement.of_slot(self.slot)

    async def start(self) -> None:
        self.begin()
        await self.spawn()

    async def spawn(self, through: Callable[[list[str]], list[str]] = list) -> None:
        context, plan = self.context, self.context.plan
        call = await lifetime.in_thread(self._prepare, through) if self.container else self._invocation(through)
        env = context.environ | call.env | plan.secret_env(self.name, context.secret_values)
        try:
            if plan.overlay and self.program.is_rank and not self.container:
                is_in_use = any(entry.pid for entry in self._in_both_slots)
                await lifetime.in_thread(plan.overlay.build_view, context.run.dir / "overlay", is_in_use)
            with open(storage.open_append(self.log.path), "ab") as output, containers.env_file(call.env_file) as stdin:
                self._process = lifetime.spawn(
                    call.argv, env, context.run.marker + self.place, context.placement.cpus.get(self.name, ()),
                    cwd=context.folder, stdin=stdin, stdout=output, stderr=output,
                )  # fmt: skip
        except OSError as error:
            raise Failure(f"{self.name} could not be started: {error}") from None
        self.leader = Identity.of(self._process.pid)
        if not self.is_standby:
            self.logger.info("process started", pid=self.leader.pid)
        self._begin_watching()
        self.set_state("starting")

    @property
    def _in_both_slots(self) -> list[Process]:
        status = self.context.current
        return [entry for entry in (*status.processes, *status.standby_processes) if entry.name == self.name]

    def _invocation(self, through: Callable[[list[str]], list[str]]) -> Invocation:
        context = self.context
        where, program = (self.placement, context.run.dir), context.pinned(self.program)
        return invocation(context.plan, program, *where, context.environ, context.secret_values, self.slot, through)

    def _prepare(self, through: Callable[[list[str]], list[str]]) -> Invocation:
        """For a container, this takes the runtime and a walk through the model's folder."""
        assert self.container
        self.container.remove(containers.name_label(self.context.plan.name), self._labels_in_use)
        return self._invocation(through)

    def _labels_in_use(self) -> list[str]:
        """Return the labels of this name's containers that are in use: a replica's, or a serving predecessor's."""
        others = [containers.run_label(run_id) for run_id in names_in("live") if run_id != self.context.run.id]
        return [*others, *self._other_places()]

    def _other_places(self) -> list[str]:
        """Return the labels of the run's other containers: the standby's, or those of a pair's other engines."""
        context = self.context
        names = [
            container_name(context.run.dir, rank) for rank in context.plan.ranks if rank.role and rank != self.program
        ]
        if context.policy.standby != OFF:
            names.append(container_name(context.run.dir, self.program, 1 - self.slot))
        return list(map(containers.place_label, names))

    def adopt(self, saved: Process) -> None:
        super().adopt(saved)
        self.leader, self._known, self.slot = saved.identity, saved.family, saved.slot
        self._begin_watching()

    async def take_over(self, standby: "LocalChild") -> None:
        for name in ("slot", "leader", "_known", "_process", "state", "has_served"):
            ours = getattr(self, name)
            setattr(self, name, getattr(standby, name))
            setattr(standby, name, ours)
        # It counts as starting even if it has ended since, so that its end is reported.
        self.state = "starting" if self.leader else self.state
        facts = {"pid": self.leader.pid} if self.leader else {}
        self.logger.info("process started" if facts else "became the standby", **facts, slot=self.slot)
        self.context.follow_engine_to(self.slot)
        for child in (self, standby):
            child._begin_watching()
        self._changed()

    def _begin_watching(self) -> None:
        if self._watcher:
            self._watcher.cancel()
        self._watcher = None
        if self.leader:
            self._watcher = self.context.keep_retrying(partial(self._watch, self.leader), program=self.name)

    async def _watch(self, leader: Identity) -> None:
        await lifetime.exit_of(leader)
        how = lifetime.how_it_ended(self._process)
        if not self.is_standby:
            self.logger.info("process ended", pid=leader.pid, how=how)
        number = max(0, -(self._process.returncode or 0)) if self._process else 0
        self.report_exit(how, cause=Cause.KILLED if number else Cause.EXITED, signal=number)

    def family(self) -> list[Identity]:
        leaders = [self.leader] if self.leader else []
        marker = self.context.run.marker + self.place
        sessions = [leader.pid for leader in leaders]
        self._known = tuple(processes.family(marker, [*leaders, *self._known], sessions, self.context.born_after))
        return list(self._known)

    async def listens_on(self, port: int) -> bool:
        if not self.container:
            return await lifetime.in_thread(self._family_listens_on, port)
        if self.container.has_own_network:  # The runtime forwards the port, so the lease and a test bind have to do.
            return True
        named = container_name(self.context.run.dir, self.program, self.slot)
        held = await lifetime.in_thread(self.container.sockets, named)
        return held is None or ports.is_listener(held, port)

    def _family_listens_on(self, port: int) -> bool:
        return ports.is_listener({file for member in self.family() for file in ports.open_files(member.pid)}, port)

    def trouble(self) -> str:
        frozen = [member.pid for member in (self.leader, *self._known) if member and member.frozen]
        return f"{self.name} is frozen (pid {frozen[0]} is stopped)" if frozen else ""

    async def terminate(self, patience: float, drain: bool = False) -> None:
        was_serving = self.has_served and bool(await lifetime.call_with_timeout(self.family)) and not self.trouble()
        patience = patience if was_serving else min(patience, BRIEF_PATIENCE)
        is_entrance = self.program == path.entrance(self.context.plan) and not self.is_standby
        why_cut = ""  # This says why clients' requests could not be waited for.
        if was_serving and is_entrance and self.state == "ready":
            why_cut = await draining.until_idle(self.context, self) if drain else draining.HURRIED
        if self.leader and self.leader.stat():
            self.set_state("stopping")
            is_busy = drain and bool(why_cut)
            hurries = self.context.plan.hurries_stop and self.program.is_rank and not (self.is_standby or is_busy)
            async with draining.counting_cuts(self.context, _LAST_WORDS if hurries else patience, why_cut):
                await self._end_leader(patience, hurries, drain)
            if not self.container and (self.context.plan.hurries_stop or not self.leader.stat()):
                # Python's resource tracker needs this moment to remove what is left in /dev/shm.
                rest = await lifetime.call_with_timeout(self.family)
                await lifetime.ask_to_end(rest, min(patience, BRIEF_PATIENCE) / 2)
        if self.container and self.leader:
            await lifetime.in_thread(
                self.container.remove, containers.run_label(self.context.run.id), self._other_places
            )
        await lifetime.kill_all(self.family)
        secret_flags.remove_file(container_name(self.context.run.dir, self.program, self.slot))
        if self._watcher:
            await asyncio.shield(self._watcher)
        self.leader = self._process = self._watcher = None
        if not self.is_standby:
            self.log.new_lines()
        self.set_state("stopped")

    async def _end_leader(self, patience: float, hurries: bool, drain: bool) -> None:
        """Signal the leader alone: an engine whose workers are signalled too cannot finish its requests.

        After its last request, vLLM's core and then its server each take seconds to collect garbage and unload Python.
        """
        assert self.leader
        context, asked = self.context, lifetime.ask_to_end([self.leader], patience)
        if not hurries:
            return await asked

        async def kill_once_done() -> None:
            await asyncio.sleep(_LAST_WORDS)
            while drain and self.name == ENGINE and await self._may_have_requests():
                await asyncio.sleep(_LAST_WORDS)
            for member in filter(None, (self.leader, *context.cores.of_program(self.name))):
                with suppress(PermissionError):
                    member.signal(signal.SIGKILL)

        return await lifetime.first_of(asked, kill_once_done())

    async def _may_have_requests(self) -> bool:
        """The gauges miss a request until its first step, but every request that was accepted has a connection."""
        if self.container and self.container.has_own_network:
            return True
        return await lifetime.in_thread(ports.has_clients, self.placement.port)

    def process(self) -> Process:
        leader = self.leader if self.state != "stopped" else None
        own = replace(super().process(), pid=leader.pid if leader else None, identity=leader)
        return replace(own, family=self._known, slot=self.slot)
