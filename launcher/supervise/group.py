"""All the programs of a run, and the lease that lasts while any of them lives."""

import asyncio
import shutil
import time
from contextlib import suppress
from dataclasses import replace

from launcher.errors import Busy
from launcher.host import leases, processes
from launcher.host.processes import Identity
from launcher.plan.model import ENGINE
from launcher.plan.placement import lease_for
from launcher.records.runs import identity
from launcher.supervise import lifetime
from launcher.supervise.child import Child, Failure
from launcher.supervise.context import Context
from launcher.supervise.local_child import BRIEF_PATIENCE, LocalChild
from launcher.supervise.remote_child import RemoteChild

LEASE_LINGERS = 120  # longer than the longest backoff and a reconnection


class Group:
    def __init__(self, context: Context) -> None:
        self.context, record = context, context.run.record
        self.exits: asyncio.Queue[Failure] = asyncio.Queue()
        self.children: dict[str, Child] = {
            program.name: (RemoteChild if program.node else LocalChild)(context, program, self.publish, self.exits)
            for program in context.plan.programs
        }
        lease = lease_for(context.plan, context.placement, record["lease_id"], record["group"])
        self._lease = replace(lease, since=record["started_at"])
        for saved in context.status["processes"]:
            self.children[saved["name"]].adopt(saved)

    @property
    def engine(self) -> LocalChild | None:
        """The program that serves the API, if it runs on this machine."""
        child = self.children.get(ENGINE)
        return child if isinstance(child, LocalChild) else None

    def members(self) -> list[Identity]:
        known = [Identity(**member) for saved in self.context.status["processes"] for member in saved.get("family", ())]
        return processes.family(self.context.run.marker, known, adopts=None)

    def publish(self) -> None:
        summaries = [child.summary() for child in self.children.values()]
        self.context.publish(processes=summaries)
        members = (identity(m) for saved in summaries for m in (saved.get("identity"), *saved.get("family", ())))
        self.keep_lease(holders=tuple(dict.fromkeys((Identity.own(), *filter(None, members)))))

    def keep_lease(self, holders: tuple[Identity, ...] | None = None, loading: bool | None = None) -> None:
        """Also writes it again if a cleaner of /tmp has taken it."""
        old = self._lease
        self._lease = replace(old, holders=holders or old.holders, loading=old.loading if loading is None else loading)
        if self._lease != old or not leases.exists(old.id):
            with suppress(OSError):
                leases.write(self._lease)

    async def clear(self, drain: bool = False) -> None:
        """In the reverse of the starting order, so that the engine finishes its requests with its drafter."""
        context = self.context
        patience = max(context.policy.stop_timeout, context.plan.shutdown_timeout) + 1
        patience = patience if drain else min(context.policy.stop_timeout, BRIEF_PATIENCE)
        obstacles = []
        for child in reversed(self.children.values()):
            try:
                await child.terminate(patience, drain)
            except Busy as obstacle:
                obstacles.append(str(obstacle))
        await lifetime.kill_all(self.members)
        while not self.exits.empty():
            self.exits.get_nowait()
        self.keep_lease(loading=False)
        if obstacles:
            raise Busy("; ".join(obstacles))

    async def leave(self) -> None:
        shutil.rmtree(self.context.run.dir / "overlay", ignore_errors=True)
        await lifetime.all_of(*(child.release() for child in self.children.values() if isinstance(child, RemoteChild)))
        if self.context.run.record.get("lingers"):
            with suppress(OSError):
                leases.write(replace(self._lease, kept_until=time.time() + LEASE_LINGERS))
        elif not self.members():
            leases.release(self._lease.id)
