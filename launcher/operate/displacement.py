"""Which runs have to make way for a Plan, and keeping their place in case they have to come back."""

import os
from collections.abc import Iterable
from dataclasses import replace

from launcher.errors import Busy, ConfigError
from launcher.host import leases
from launcher.host.leases import Lease
from launcher.host.processes import Identity
from launcher.plan import placement
from launcher.plan.model import ENGINE, Plan
from launcher.records import runs
from launcher.records.runs import Run


def refuse_other_source(running: Plan, plan: Plan) -> None:
    """From the wrong folder, or under cron, the packaged demo would otherwise take production's place."""
    old, new = running.source, plan.source
    if (old.root, old.site) != (new.root, new.site):
        raise ConfigError(
            f"{running.name} runs from root {old.root} (site {old.site_name}), and {plan.name} would come from "
            f"{new.root} (site {new.site_name}). If you mean that, say so with --root or --site."
        )


def split_leases(leaving: Iterable[str]) -> tuple[list[Lease], list[Lease]]:
    """The leases to respect, and those that count as free."""
    own, leaving = Identity.own(), set(leaving)
    # What was reserved while a run started yields to whoever displaces that run in turn.
    yielding = {earlier for run in map(Run, leaving) if run.exists for earlier in run.record["replaces"]}
    held = [
        lease
        for lease in leases.live()
        if not (lease.is_reservation and (own in lease.holders or lease.group in yielding))
    ]
    return [lease for lease in held if lease.id not in leaving], [lease for lease in held if lease.id in leaving]


def in_the_way(plan: Plan) -> list[Run]:
    """This state folder's runs that hold what the Plan needs: its port, and no more GPUs than it takes."""
    others = {run.id: run for run in runs.unfinished()}
    nodes = {program.node for program in plan.remote}
    held, ports = split_leases(())[0], set(placement.fixed_ports(plan))
    chosen = [lease.id for lease in held if lease.id in others and ports & set(lease.ports)]
    for run in others.values():
        rivals = [program for program in run.plan.remote if program.node in nodes]
        shares_a_port = run.plan.port == plan.port != 0 and any(program.name == ENGINE for program in rivals)
        if run.plan.name == plan.name or shares_a_port or any(program.gpus.count for program in rivals):
            chosen.append(run.id)
    spare = [lease.id for lease in held if lease.id in others and lease.gpus and lease.id not in chosen]
    if spare and not _fits(plan, chosen):
        needed = list(spare)
        for candidate in spare:
            if _fits(plan, [*chosen, *(other for other in needed if other != candidate)]):
                needed.remove(candidate)
        chosen += needed
    return [others[run_id] for run_id in dict.fromkeys(chosen)]


def _fits(plan: Plan, leaving: list[str]) -> bool:
    try:
        placement.place(plan, *split_leases(leaving), os.environ)
    except Busy:
        return False
    return True


def reserve(displaced: Iterable[Run]) -> None:
    """Keep these runs' GPUs and ports for as long as this process lives, so that they can come back."""
    for run in displaced:
        lease = placement.lease_for(run.plan, run.placement, f"{run.id}-reserved-{os.getpid()}", run.id)
        leases.write(replace(lease, holders=(Identity.own(),), is_reservation=True))


def release_reservations() -> None:
    for lease in leases.live():
        if lease.is_reservation and Identity.own() in lease.holders:
            leases.release(lease.id)
