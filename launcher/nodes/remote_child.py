"""A program on another node. A supervisor there runs it; this mirrors its status and log, and outlasts the link."""

import asyncio
import subprocess
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from launcher.errors import Busy, LaunchError, NotRunning
from launcher.host import ssh
from launcher.plan.model import ENGINE, Plan
from launcher.state.runs import names_in, new_id
from launcher.state.status import Cause, Process, State, Status
from launcher.storage import Json
from launcher.supervise.process import lifetime
from launcher.supervise.programs.child import Child
from launcher.supervise.programs.drain import record_cut
from launcher.verify.terms import Mode, Terms

RECONNECT_SECONDS = 1.0
MIRRORED = ("phase", "timings", "kv_cache_tokens", "model_revision", "health", "sample_seconds")
_LONGEST_LINE = 2**24


class RemoteChild(Child):
    part_id = ""  # Each start has a new id.
    _is_known_there = False
    _machine: Json | None = None
    _offset = 0
    _link_trouble = ""
    _warned_of: tuple[str, ...] = ()

    @property
    def lease_id(self) -> str:
        return f"{self.context.run.id}-{self.name}"

    @property
    def _is_slurm_step(self) -> bool:
        return self.program.node in self.context.plan.link.slurm_nodes

    def _plan(self) -> Plan:
        program = self.context.pinned(self.program).filled(self.context.placement.addresses())
        return replace(self.context.plan.for_node(program), port=self.context.placement.port)

    def _terms(self) -> Terms:
        """A standby may be called on after a crash."""
        terms = self.context.terms()
        return replace(terms, mode=Mode.AFTERWARDS) if self.is_standby and self.context.current.ready_at else terms

    async def start(self) -> None:
        if not self.is_standby:
            self.begin()
        self.part_id, self.node_status, self._offset = f"{new_id()}-{self.name}", None, 0
        self._is_known_there = False
        self.set_state("starting")
        await self.context.save_now()  # A successor of this supervisor has to know what to look for on the node.
        self._watcher = self.context.background(self._mirror())
        while self.node_status is None and self.is_running:
            await asyncio.sleep(0.02)

    def adopt(self, saved: Process) -> None:
        super().adopt(saved)
        self.part_id, self._offset, self._machine = saved.part_id, saved.part_offset, saved.machine
        if self.is_running:
            self._is_known_there = True
            self._watcher = self.context.background(self._mirror())

    async def take_over(self, standby: "RemoteChild") -> None:
        """The node lets a prewarming run go on as soon as it is followed as the engine."""
        if standby._watcher:
            await lifetime.cancel(standby._watcher)
        self.begin()
        self.node_status = None
        self.adopt(replace(standby.process(), state="starting", started=self.started, log_offset=self.log.start))
        standby.part_id, standby.node_status, standby._watcher = "", None, None
        standby.set_state("stopped")

    async def _mirror(self) -> None:
        while self.state != "stopped":
            try:
                complaint = await self._follow()
            except NotRunning as error:
                return self.report_exit(f"is lost: {error}", cause=Cause.LOST)
            except LaunchError as error:
                return self.report_exit(f"cannot run: {error}", error.code)
            except Exception as error:
                complaint = self.context.report_fault(error, program=self.name)
            if self.state == "stopped":
                break
            self._link_trouble = f"node {self.program.node} is unreachable: {complaint}"
            if self._is_slurm_step or not self._is_known_there:
                return self.report_exit(f"is out of reach: {self._link_trouble}", Busy.code)
            await asyncio.sleep(RECONNECT_SECONDS)
        return None

    async def _follow(self) -> str:
        context, plan = self.context, self._plan()
        siblings = [run_id for run_id in names_in("live") if run_id != context.run.id] if context.plan.door else []
        request = ssh.request(
            "run", part_id=self.part_id, lease_id=self.lease_id, group=context.run.id, plan=plan,
            secrets={secret.key: context.secret_values.get(secret.key, "") for secret in plan.secrets},
            origin=context.record.origin, measured=context.is_measured, offset=self._offset,
            is_new=not self._is_known_there, lingers=not self._is_slurm_step, siblings=siblings,
            is_ahead=self.is_standby, replaces=context.record.replaces, terms=self._terms(),
        )  # fmt: skip
        pipes: Json = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        link = lifetime.spawn(context.plan.link.command(self.program.node), context.environ, "link", **pipes)
        reader, complaint = asyncio.StreamReader(_LONGEST_LINE), "the connection closed"
        loop = asyncio.get_running_loop()
        reading, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), link.stdout)
        try:
            writing, _ = await loop.connect_write_pipe(asyncio.Protocol, link.stdin)
            writing.write(request.encode())
            writing.close()
            while line := (await reader.readline()).decode(errors="replace"):
                if ssh.REPLY in line:
                    self._see(ssh.unwrap(self.program.node, line))
                else:
                    complaint = line.strip() or complaint
        except ssh.CutShort:
            complaint = ssh.CUT_SHORT
        finally:
            reading.close()
            link.terminate()
        return complaint

    def _see(self, update: Json) -> None:
        there, before = Status.from_json(update["status"]), self.node_status
        if there.cut and not (before and before.cut):
            record_cut(self.context, there.cut.requests, there.cut.why)
        self.node_status, self._offset, self._link_trouble = there, update["offset"], ""
        self._machine, self._is_known_there = update["machine"], True
        self.log.append(update["log"])
        if self.name == ENGINE and self.is_running and not self.is_standby:
            own = {kind: text for kind, text in self.context.current.warnings.items() if kind not in self._warned_of}
            theirs = {kind: text for kind, text in there.warnings.items() if kind != "standby"}
            self._warned_of = tuple(theirs)
            self.context.update(warnings=own | theirs, **{key: getattr(there, key) for key in MIRRORED})
            # Each start is a new node run, which has neither of these at first.
            self.context.update(**{key: value for key in ("verification", "traffic") if (value := getattr(there, key))})
        if there.is_lost:
            self.report_exit(f"on {self.program.node}: {there.reason}", cause=Cause.LOST)
        elif there.has_ended or (there.state is State.STOPPING and self.is_running):
            how = there.reason.removeprefix(f"{self.name} ") if there.failing else "was stopped there"
            self.report_exit(f"on {self.program.node}: {how}", there.code or 1, there.cause if there.failing else None)
        self._changed()

    def trouble(self) -> str:
        if not self._link_trouble and self.node_status and self.node_status.state is State.DEGRADED:
            return f"{self.program.node}: {self.node_status.reason}"
        return self._link_trouble

    async def terminate(self, patience: float, drain: bool = False) -> None:
        if not self.part_id:
            return
        self.set_state("stopping")
        policy = self.context.policy
        timeout = 60 + policy.longest_drain() + max(patience, self.context.plan.shutdown_timeout)
        try:
            await self._call("stop", timeout, part_id=self.part_id, now=not drain)
        except LaunchError as error:
            if not self._is_slurm_step:  # A step ends with its srun, also in a job that is being cancelled.
                raise Busy(f"{error}. {self.name} is cleaned up when the node returns") from None
        if self._watcher:
            await asyncio.wait([self._watcher], timeout=2)  # The log's last lines may still be on their way.
            await lifetime.cancel(self._watcher)
        self.part_id, self.node_status, self._watcher, self._link_trouble = "", None, None, ""
        self.set_state("stopped")

    async def release(self) -> None:
        """The node keeps a run's lease through a restart. Left alone, it lapses soon."""
        if self.started and not self._is_slurm_step:
            with suppress(LaunchError):
                await self._call("release", 20, lease_id=self.lease_id)

    async def _call(self, do: str, timeout: float, **arguments: Any) -> None:
        await lifetime.in_thread(partial(self.context.plan.link.call, self.program.node, do, timeout, **arguments))

    def process(self) -> Process:
        entry = replace(super().process(), node=self.program.node, machine=self._machine)
        if there := self.node_status:
            entry = replace(entry, pid=there.processes[0].pid if there.processes else None, gpus=there.gpus)
        return replace(entry, part_id=self.part_id, part_offset=self._offset)
