"""A program on another node. A supervisor there runs it; this mirrors its status and log, and outlasts the link."""

import asyncio
import subprocess
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from launcher.config.expansion import fill
from launcher.errors import Busy, LaunchError
from launcher.host import nodes
from launcher.plan.model import ENGINE, Plan
from launcher.records.runs import ENDED, SERVING, new_id
from launcher.storage import Json
from launcher.supervise import lifetime
from launcher.supervise.child import Child

RECONNECT_SECONDS = 1.0
MIRRORED = ("phase", "timings", "kv_cache_tokens", "model_revision", "health")
_LONGEST_LINE = 2**24


class RemoteChild(Child):
    part_id = ""  # one for each start
    part: Json | None = None  # its status on the node
    _machine: Json | None = None
    _offset = 0
    _link_trouble = ""

    @property
    def lease_id(self) -> str:
        return f"{self.context.run.id}-{self.name}"

    @property
    def _is_slurm_step(self) -> bool:
        return self.program.node in self.context.plan.link.slurm_nodes

    def _plan(self) -> Plan:
        addresses = self.context.placement.addresses()
        argv = tuple(fill(word, addresses) for word in self.program.argv)
        env = {name: fill(value, addresses) for name, value in self.program.env.items()}
        program = replace(self.program, argv=argv, env=env, ready=fill(self.program.ready, addresses))
        return replace(self.context.plan.part(program), port=self.context.placement.port)

    async def start(self) -> None:
        self.begin()
        self.part_id, self.part, self._offset = f"{new_id()}-{self.name}", None, 0
        self.set_state("starting")
        self.context.save()  # or a successor of this supervisor would not know what to look for on the node
        self._watcher = asyncio.create_task(self._mirror())
        while self.part is None and self.is_running:
            await asyncio.sleep(0.02)

    def adopt(self, saved: Json) -> None:
        super().adopt(saved)
        self.part_id, self._offset = saved["part_id"], saved["part_offset"]
        self._machine = saved["machine"]
        if self.is_running:
            self.part = {}
            self._watcher = asyncio.create_task(self._mirror())

    async def _mirror(self) -> None:
        while self.state != "stopped":
            try:
                complaint = await self._follow()
            except LaunchError as error:
                return self.report_exit(f"cannot run: {error}", error.code)
            if self.state == "stopped":
                break
            self._link_trouble = f"node {self.program.node} is unreachable: {complaint}"
            if self._is_slurm_step or self.part is None:
                return self.report_exit(f"is out of reach: {self._link_trouble}", Busy.code)
            await asyncio.sleep(RECONNECT_SECONDS)
        return None

    async def _follow(self) -> str:
        context, plan = self.context, self._plan()
        request = nodes.request(
            "run", part_id=self.part_id, lease_id=self.lease_id, group=context.run.id, plan=plan,
            secrets={secret.key: context.secret_values.get(secret.key, "") for secret in plan.secrets},
            origin=context.run.record["origin"], measured=context.is_measured, offset=self._offset,
            is_new=self.part is None, lingers=not self._is_slurm_step,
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
                if nodes.REPLY in line and line.endswith("\n"):
                    self._see(nodes.unwrap(self.program.node, line))
                elif nodes.REPLY not in line:
                    complaint = line.strip() or complaint
        finally:
            reading.close()
            link.terminate()
        return complaint

    def _see(self, update: Json) -> None:
        part: Json = update["status"]
        self.part, self._offset, self._link_trouble = part, update["offset"], ""
        self._machine = update["machine"]
        self.log.append(update["log"])
        if self.name == ENGINE and self.is_running:
            self.context.publish(**{key: part[key] for key in MIRRORED if key in part})
        if part["state"] in ENDED or (part["state"] == "stopping" and self.is_running):
            how = part["reason"].removeprefix(f"{self.name} ") if part.get("failing") else "was stopped there"
            self.report_exit(f"on {self.program.node}: {how}", part.get("code") or 1)
        self._changed()

    @property
    def is_up(self) -> bool:
        return (self.part or {}).get("state") in SERVING

    @property
    def hopeless(self) -> str:
        """Why its node would have it restarted."""
        why = (self.part or {}).get("hopeless")
        return f"{self.name} on {self.program.node}: {why}" if why else ""

    def trouble(self) -> str:
        part = self.part or {}
        return self._link_trouble or (
            f"{self.program.node}: {part['reason']}" if part.get("state") == "degraded" else ""
        )

    async def terminate(self, patience: float, drain: bool = False) -> None:
        if not self.part_id:
            return
        self.set_state("stopping")
        policy = self.context.policy
        timeout = 60 + policy.drain_timeout + max(patience, self.context.plan.shutdown_timeout)
        try:
            await self._call("stop", timeout, part_id=self.part_id, now=not drain)
        except LaunchError as error:
            if not self._is_slurm_step:  # a step ends with its srun, also in a job that is being cancelled
                raise Busy(f"{error}. {self.name} is cleaned up when the node returns") from None
        if self._watcher:
            await asyncio.wait([self._watcher], timeout=2)  # for the log's last lines
            await lifetime.cancel(self._watcher)
        self.part_id, self.part, self._watcher, self._link_trouble = "", None, None, ""
        self.set_state("stopped")

    async def release(self) -> None:
        """The node keeps a part's lease through a restart. Left alone, it lapses soon."""
        if self.started and not self._is_slurm_step:
            with suppress(LaunchError):
                await self._call("release", 20, lease_id=self.lease_id)

    async def _call(self, do: str, timeout: float, **arguments: Any) -> None:
        await lifetime.in_thread(partial(self.context.plan.link.call, self.program.node, do, timeout, **arguments))

    def summary(self) -> dict[str, Any]:
        there = ((self.part or {}).get("processes") or [{}])[0]
        mirror = {"machine": self._machine, "part_id": self.part_id, "part_offset": self._offset}
        return super().summary() | {
            "pid": there.get("pid"),
            "node": self.program.node,
            "gpus": (self.part or {}).get("gpus", []),
            **mirror,
        }
