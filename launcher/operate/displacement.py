"""Who makes way for a Plan: the runs that hold what it needs, their intents, and when each has to stop."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from launcher.door import protocol
from launcher.errors import Busy, ConfigError, Findings, LaunchError
from launcher.lifecycle.request import Request
from launcher.lifecycle.reservations import split_leases
from launcher.nodes import requests
from launcher.operate.snapshot import Snapshot
from launcher.plan import placement, replicas
from launcher.plan.model import ENGINE, Plan
from launcher.plan.placement import Placement
from launcher.standby import room
from launcher.state import runs
from launcher.state.intent import Intent
from launcher.state.runs import Run, readable


class Options(NamedTuple):
    displace: bool = False
    anywhere: bool = False  # It may displace a run of another root or site.
    deep: bool = True
    verify: bool = True
    now: bool = False  # The displaced runs are then not drained.
    anew: bool = False  # A start is made even if the same Plan runs.
    instead_of: str = ""  # This name is displaced, whether or not it is in the way.
    restores: tuple[Intent, ...] = ()


def refuse_other_source(running: Plan, plan: Plan) -> None:
    """From the wrong folder, or under cron, the packaged demo would otherwise take production's place."""
    old, new = running.source, plan.source
    if (old.root, old.site) != (new.root, new.site):
        raise ConfigError(
            f"{running.name} runs from root {old.root} (site {old.site_name}), and {plan.name} would come from "
            f"{new.root} (site {new.site_name}). If you mean that, say so with --root or --site."
        )


def door_in_the_way(plan: Plan) -> list[str]:
    """Return the lease of a door of ours on the Plan's port. Whether that may go is for the intents to say."""
    return [protocol.lease_id(plan.port)] if plan.port in protocol.ports() else []


def place_all(plan: Plan, leaving: Iterable[str], returning: Iterable[str] = ()) -> list[Placement]:
    """Return where each replica would go, without taking anything. Raises Busy."""
    held, free = split_leases([*leaving, *door_in_the_way(plan)], returning)
    chosen = []
    for share in (replicas.replica(plan, index) for index in range(plan.replicas)):
        chosen.append(placement.place(share, held, free, os.environ))
        held.append(placement.lease_for(share, chosen[-1], "", ""))
    return chosen


def require_room(plan: Plan, leaving: list[str], findings: Findings) -> Placement:
    """Return where the first replica would go. Raises unless each could start once these runs have gone."""
    refuse_taken_port(plan, plan.port, leaving, lambda run: run.id in leaving)
    fixed, *_ = (requests.check(replicas.replica(plan, index), leaving, findings) for index in range(plan.replicas))
    chosen = place_all(plan, leaving)[0]
    return replace(chosen, port=fixed.port, url=fixed.url) if fixed else chosen


def fewest_needed(plan: Plan, leaving: list[str], candidates: list[str], returning: Iterable[str] = ()) -> list[str]:
    """Return the candidates that have to leave too. Those early in the list are spared first."""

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
    chosen = require_room(plan, leaving, findings)
    room.require(plan, chosen, os.environ)
    return chosen


def refuse_taken_port(plan: Plan, port: int, leaving: list[str], makes_way: Callable[[Run], bool]) -> None:
    """Check what placement cannot see: a door's port belongs to the runs behind it, and to none of their leases."""
    if port in protocol.ports():
        for run in readable(runs.unfinished()):
            if run.read_record().door_port == port and not makes_way(run):
                raise Busy(f"Port {port} is held by the door of {run.plan.name}. Use --replace, or --set PORT=auto.")
    elif plan.door and port:
        held, free = split_leases(leaving)
        is_leaving = any(port in lease.ports for lease in free)
        held = [lease for lease in held if not lease.is_reservation]
        if not is_leaving and (obstacle := placement.port_obstacle(plan.host, port, held)):
            raise Busy(obstacle)


def standing_intent(snapshot: Snapshot, name: str) -> Intent | None:
    """Return the name's intent. Where that is missing or damaged, its live runs stand for it."""
    if name in snapshot.intents:
        return snapshot.intents[name]
    live = [run for run in snapshot.runs.values() if run.name == name and run.is_running]
    if not live:
        return None
    newest, runs_ = live[-1], tuple(run.id for run in live)
    return Intent(name, newest.id, not newest.is_arm, id=newest.id, runs=runs_, door_port=newest.door_port)


def intents_displaced(
    snapshot: Snapshot, request: Request, options: Options, own: Intent | None, in_the_way: list[Run]
) -> list[Intent]:
    plan = request.plan
    found = [own, snapshot.displacer(plan.name), standing_intent(snapshot, options.instead_of)]
    for seen in (snapshot.run(run.id) for run in in_the_way):
        if seen.is_running and not snapshot.is_unwanted(seen):
            found.append(snapshot.owners.get(seen.id) or standing_intent(snapshot, seen.name))
    for other in snapshot.in_force:
        # One that has failed holds no lease, but `ensure` would bring it back to the same port.
        with suppress(LaunchError):
            theirs = other.run.setup
            is_same_machine = other.door_port or plan.door or theirs.ranks[0].node == plan.ranks[0].node
            if options.displace and is_same_machine and (other.door_port or theirs.port) == plan.port != 0:
                found.append(other)
    displaced = list({old.name: old for old in found if old}.values())
    for old in displaced:
        if options.displace and not options.anywhere and any(snapshot.still_running(old.runs)):
            refuse_other_source(old.run.setup, plan)
    return displaced


def runs_leaving_for(
    snapshot: Snapshot, wanted: Intent, replica: int, setup: Plan, waits_for_others: bool
) -> list[str]:
    """Behind a door, what it displaces goes on serving unless the room is needed."""
    plan, kept, before = replicas.replica(setup, replica), snapshot.kept(wanted), snapshot.predecessors(wanted, replica)
    dying = [run for run in snapshot.runs.values() if run.is_live and (run.outcome or snapshot.is_unwanted(run))]
    namesakes = [run.id for run in dying if run.name == plan.name]
    leaving = [run_id for run_id in kept if not snapshot.run(run_id).door_port == wanted.door_port != 0]
    if not plan.door or not replicas.can_overlap(setup):
        leaving += [*before, *namesakes]
    may_leave = [*(run_id for run_id in kept if run_id not in before), *before]
    may_leave += [run.id for run in dying] if waits_for_others else namesakes
    others = runs.readable(map(Run, may_leave))
    leaving += [run.id for run in others if is_rival_on_a_node(plan, run)]
    candidates = [run.id for run in others if run.id not in leaving]
    returning = [wanted.run_id, *(entry.run_id for entry in snapshot.fallbacks(wanted))]
    return list(dict.fromkeys(leaving + fewest_needed(plan, leaving, candidates, returning)))


def check_port(snapshot: Snapshot, wanted: Intent, setup: Plan) -> None:
    """`snapshot` has `wanted` in it."""
    port = wanted.door_port or setup.port
    for other in snapshot.in_force:
        if other.name != wanted.name and other.door_port == port != 0:
            raise Busy(f"Port {port} is held by the door of {other.name}. Use --replace, or --set PORT=auto.")
    ours = [*wanted.runs, *snapshot.kept(wanted)]
    ours += [run.id for run in snapshot.runs.values() if run.outcome or snapshot.is_unwanted(run)]
    refuse_taken_port(setup, port, ours, lambda run: run.id in ours)
