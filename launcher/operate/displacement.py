"""Which runs have to make way for a Plan, and keeping their place in case they have to come back."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace

from launcher.door import control as door
from launcher.errors import Busy, ConfigError, Findings, LaunchError
from launcher.host import leases
from launcher.host.leases import Lease
from launcher.host.processes import Identity
from launcher.operate import fleet
from launcher.plan import placement, replicas
from launcher.plan.model import ENGINE, Plan
from launcher.plan.placement import Placement
from launcher.records import runs
from launcher.records.runs import Run
from launcher.standby import room

_FOR_A_RETURN = "-reserved"  # ends the id of a reservation that an operation made; a sweep's also has its pid


def refuse_other_source(running: Plan, plan: Plan) -> None:
    """From the wrong folder, or under cron, the packaged demo would otherwise take production's place."""
    old, new = running.source, plan.source
    if (old.root, old.site) != (new.root, new.site):
        raise ConfigError(
            f"{running.name} runs from root {old.root} (site {old.site_name}), and {plan.name} would come from "
            f"{new.root} (site {new.site_name}). If you mean that, say so with --root or --site."
        )


def readable(among: Iterable[Run]) -> list[Run]:
    """A run with a damaged record keeps its lease, and so its place, until it is stopped."""
    found = []
    for run in among:
        with suppress(LaunchError, OSError, TypeError):
            run.read_record()
            found += [run] if run.plan else []
    return found


def split_leases(leaving: Iterable[str], returning: Iterable[str] = ()) -> tuple[list[Lease], list[Lease]]:
    """The leases to respect, and those that count as free. The places kept for `returning` runs may be taken."""
    own, leaving = Identity.own(), set(leaving)
    # What was reserved while a run started yields to whoever displaces that run in turn.
    earlier = (run_id for run in readable(map(Run, leaving)) for run_id in run.read_record().previous)
    yielding = {run_id + _FOR_A_RETURN for run_id in (*returning, *earlier)}

    def yields(lease: Lease) -> bool:
        return lease.id in yielding if lease.id.endswith(_FOR_A_RETURN) else own in lease.holders

    held = [lease for lease in leases.live() if not (lease.is_reservation and yields(lease))]
    return [lease for lease in held if lease.id not in leaving], [lease for lease in held if lease.id in leaving]


def door_in_the_way(plan: Plan) -> list[str]:
    """The lease of a door of ours on the Plan's port. Whether that may go is for the intents to say."""
    return [door.lease_id(plan.port)] if plan.port in door.ports() else []


def place_all(plan: Plan, leaving: Iterable[str], returning: Iterable[str] = ()) -> list[Placement]:
    """Where each replica would go, without taking anything. Raises Busy."""
    held, free = split_leases([*leaving, *door_in_the_way(plan)], returning)
    chosen = []
    for share in (replicas.replica(plan, index) for index in range(plan.replicas)):
        chosen.append(placement.place(share, held, free, os.environ))
        held.append(placement.lease_for(share, chosen[-1], "", ""))
    return chosen


def fewest_needed(plan: Plan, leaving: list[str], candidates: list[str], returning: Iterable[str] = ()) -> list[str]:
    """Those of the candidates that have to leave too. The earlier one stands, the more likely it is spared."""

    def fits(more: Iterable[str]) -> bool:
        try:
            place_all(plan, [*leaving, *more], returning)
        except Busy:
            return False
        return True

    if not candidates or fits(()):
        return []
    needed = list(candidates)
    for candidate in candidates:
        if fits(other for other in needed if other != candidate):
            needed.remove(candidate)
    return needed


def is_rival_on_a_node(plan: Plan, run: Run) -> bool:
    nodes = {program.node for program in plan.remote}
    rivals = [program for program in run.plan.remote if program.node in nodes]
    shares_a_port = run.plan.port == plan.port != 0 and any(program.name == ENGINE for program in rivals)
    return shares_a_port or any(program.gpus.count for program in rivals)


def in_the_way(plan: Plan) -> list[Run]:
    """This state folder's runs that hold what the Plan needs: its name, its port, and no more GPUs than it takes."""
    others = {run.id: run for run in readable(runs.unfinished())}
    held = [lease for lease in split_leases(())[0] if lease.id in others]
    ports = {*placement.fixed_ports(plan), *([plan.port] if plan.door else [])} - {0}
    chosen = [lease.id for lease in held if ports & set(lease.ports)]
    chosen += [
        run.id
        for run in others.values()
        if run.plan.name == plan.name or run.read_record().door_port in ports or is_rival_on_a_node(plan, run)
    ]
    chosen += fewest_needed(plan, chosen, [lease.id for lease in held if lease.gpus and lease.id not in chosen])
    return [others[run_id] for run_id in dict.fromkeys(chosen)]


def try_placement(plan: Plan, findings: Findings, displace: bool = False) -> Placement:
    """As a launch would place its first replica now, without taking anything. Raises as that launch would."""
    namesakes = [run for run in readable(runs.unfinished()) if run.plan.name == plan.name]
    leaving = [run.id for run in (in_the_way(plan) if displace else namesakes)]
    refuse_taken_port(plan, plan.port, leaving, lambda run: run.id in leaving)
    fixed, *_ = (fleet.check(replicas.replica(plan, index), leaving, findings) for index in range(plan.replicas))
    chosen = place_all(plan, leaving)[0]
    room.require(plan, chosen, os.environ)
    return replace(chosen, port=fixed.port, url=fixed.url) if fixed else chosen


def refuse_taken_port(plan: Plan, port: int, leaving: list[str], makes_way: Callable[[Run], bool]) -> None:
    """What placement cannot see: a door's port belongs to the runs behind it, and to none of their leases."""
    if port in door.ports():
        for run in readable(runs.unfinished()):
            if run.read_record().door_port == port and not makes_way(run):
                raise Busy(f"Port {port} is held by the door of {run.plan.name}. Use --replace, or --set PORT=auto.")
    elif plan.door and port:
        held, free = split_leases(leaving)
        is_leaving = any(port in lease.ports for lease in free)
        held = [lease for lease in held if not lease.is_reservation]
        if not is_leaving and (obstacle := placement.port_obstacle(plan.host, port, held)):
            raise Busy(obstacle)


def reserve(displaced: Iterable[Run], newcomer: Identity | None = None) -> None:
    """Keep these runs' GPUs and ports while this process lives, or the supervisor of the run that displaces them."""
    for run in readable(displaced):
        suffix = _FOR_A_RETURN if newcomer else f"{_FOR_A_RETURN}-{os.getpid()}"
        lease = placement.lease_for(run.plan, run.placement, run.id + suffix, run.id)
        with suppress(OSError):  # a colleague's stands there already
            leases.write(replace(lease, holders=tuple(filter(None, (newcomer, Identity.own()))), is_reservation=True))


def release_reservations() -> None:
    """A sweep's."""
    for lease in leases.live():
        if lease.is_reservation and not lease.id.endswith(_FOR_A_RETURN) and Identity.own() in lease.holders:
            leases.release(lease.id)


def keep_places_only_for(returning: set[str]) -> None:
    for lease in leases.live():
        if lease.id == lease.group + _FOR_A_RETURN and lease.group not in returning and Run(lease.group).exists:
            leases.release(lease.id)
