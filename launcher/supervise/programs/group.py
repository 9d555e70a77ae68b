"""All the programs of a run, and the lease that lasts while any of them lives."""

import asyncio
import shutil
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial

from launcher.errors import Busy
from launcher.host import leases, processes
from launcher.host.processes import Identity
from launcher.plan import path
from launcher.plan.model import ENGINE, OFF, Program
from launcher.plan.placement import lease_for
from launcher.state.status import Cause
from launcher.supervise.context import Context
from launcher.supervise.downtime import WAITING
from launcher.supervise.process import lifetime
from launcher.supervise.programs.admission import Admission
from launcher.supervise.programs.child import Child, Failure
from launcher.supervise.programs.local_child import BRIEF_PATIENCE, LocalChild

LEASE_LINGERS = 120  # This outlasts the longest backoff and a reconnection.


class Group:
    def __init__(self, context: Context, remote_child: type[Child]) -> None:
        self._remote_child = remote_child
        self.context, record = context, context.record
        self.exits: asyncio.Queue[Failure] = asyncio.Queue()
        self.children = {program.name: self._child(program, self.exits) for program in context.plan.programs}
        has_standby = context.policy.standby != OFF and not context.is_measured
        self.standbys = {rank.name: self._child(rank, None) for rank in context.plan.ranks if has_standby}
        lease = lease_for(context.plan, context.placement, record.lease_id, record.group)
        self._lease = replace(lease, since=record.started_at)
        self._has_left = False
        self._spared: list[Child] = []
        self.admission = Admission(context)
        for saved in context.current.processes:
            self.children[saved.name].adopt(saved)
        for saved in context.current.standby_processes:
            self.standbys[saved.name].adopt(saved)
        for name, standby in self.standbys.items():
            if isinstance(standby, LocalChild) and isinstance(rank := self.children[name], LocalChild):
                standby.slot = 1 - rank.slot
                context.follow_engine_to(rank.slot)

    def _child(self, program: Program, exits: "asyncio.Queue[Failure] | None") -> Child:
        return (self._remote_child if program.node else LocalChild)(self.context, program, self.publish, exits)

    @property
    def _holds_lease(self) -> bool:
        """A prewarming node run shares the lease's id with the node run that serves."""
        return not self._has_left and not (self.context.current.is_prewarming and self.context.record.is_node_run)

    @property
    def engine(self) -> LocalChild | None:
        """Return the program that serves the API, if it runs on this machine."""
        child = self.children[server.name] if (server := self.context.plan.server) else None
        return child if isinstance(child, LocalChild) else None

    def members(self, takes_orphans: bool = True) -> list[Identity]:
        """Return every live process of the run on this machine. This reads all of /proc, so it is for a thread."""
        known = [member for saved in self.context.current.processes for member in saved.family]
        return processes.family(self.context.run.marker, known, None if takes_orphans else (), self.context.born_after)

    async def census(self) -> list[Identity]:
        """Find the processes of the ranks on this machine. From here on, the end of a core is noticed."""
        members = []
        for child in self.children.values():
            has_role = bool(child.program.role) or (child.name in self.context.role_engines and child.name != ENGINE)
            if (child.program.is_rank or has_role) and child.is_running:
                members += (family := await lifetime.in_thread(child.family))
                owner = child.name if has_role else "the engine"
                self.context.cores.track(child.name, family, self.context.plan.kind.core_titles, owner)
        return members

    def _all_but(self, kept: list[Child]) -> list[Identity]:
        """Return the run's processes, without those of the kept programs and the standbys.

        Orphans may be left out too: podman's monitor of a container has no marker, and may be a standby's.
        """
        waiting = [*kept, *(standby for standby in self.standbys.values() if standby.is_running)]
        # The members are listed first, so that a process that a standby starts meanwhile is never killed.
        members = self.members(takes_orphans=not (waiting and self.context.plan.container))
        spared = {member for standby in waiting for member in standby.family()}
        return [member for member in members if member not in spared]

    def publish(self) -> None:
        summaries = tuple(child.process() for child in self.children.values())
        standbys = tuple(standby.process() for standby in self.standbys.values())
        self.context.update(processes=summaries, standby_processes=standbys)
        members = (member for saved in (*summaries, *standbys) for member in (saved.identity, *saved.family))
        self.keep_lease(holders=tuple(dict.fromkeys((Identity.own(), *filter(None, members)))))

    def keep_lease(self, holders: tuple[Identity, ...] | None = None, loading: bool | None = None) -> None:
        old = self._lease
        self._lease = replace(old, holders=holders or old.holders, loading=old.loading if loading is None else loading)
        if self._lease != old:
            self._write_lease()

    async def repair_lease(self) -> None:
        """Write it again if it is damaged, or a cleaner of /tmp has taken it."""
        if not await lifetime.in_thread(leases.exists, self._lease.id):
            self._write_lease()

    def _write_lease(self) -> None:
        if self._holds_lease:
            with suppress(OSError):
                leases.write(self._lease)

    def blame(self, failure: Failure) -> None:
        """If one program of a pair has failed, the sound engines stay. The router goes, so that its clients know."""
        culprit = self.children.get(failure.program)
        has_router_ended = culprit is self.engine and failure.cause in (Cause.EXITED, Cause.KILLED)
        is_alone = culprit and self.context.plan.has_roles and (culprit.program.role or has_router_ended)
        self._spared = [child for child in self.children.values() if is_alone and child not in (culprit, self.engine)]

    async def clear(self, drain: bool = False, is_recovery: bool = False) -> None:
        """Stop the programs in the reverse of the starting order, so that the engine finishes its requests with its
        drafter. A router goes first, since it would send requests to engines that have gone.
        """
        context, entrance = self.context, path.entrance(self.context.plan)
        kept = [child for child in self._spared if is_recovery and child.state == "ready"]
        going = [child for child in reversed(self.children.values()) if child not in kept]
        going.sort(key=lambda child: child.program.is_rank or child.program != entrance)
        await self.admission.withdraw(drain)
        patience = max(context.policy.stop_timeout, context.plan.shutdown_timeout) + 1
        patience = patience if drain else min(context.policy.stop_timeout, BRIEF_PATIENCE)
        obstacles = []
        for child in going:
            try:
                await child.terminate(patience, drain)
            except Busy as obstacle:
                obstacles.append(str(obstacle))
        await lifetime.kill_all(partial(self._all_but, kept))
        context.downtime.enter(WAITING)
        self.forget_exits()
        self.keep_lease(loading=False)
        if obstacles:
            raise Busy("; ".join(obstacles))

    def forget_exits(self) -> None:
        while not self.exits.empty():
            self.exits.get_nowait()

    async def leave(self) -> None:
        with suppress(Busy):
            for folder in ("overlay", "standby"):
                await lifetime.call_with_timeout(shutil.rmtree, self.context.run.dir / folder, True)
        await lifetime.all_of(*(child.release() for child in self.children.values()))
        held, self._has_left = self._holds_lease, True
        with suppress(OSError, Busy):
            if held and self.context.record.lingers:
                leases.write(replace(self._lease, kept_until=time.time() + LEASE_LINGERS))
            elif held and not await lifetime.call_with_timeout(self.members):
                leases.release(self._lease.id)
