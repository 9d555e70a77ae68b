"""Starting one run: whom it waits for, its placement, its lease, its record and its supervisor."""

import os
import socket
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, replace

from launcher import __version__
from launcher.errors import Busy, Findings, LaunchError
from launcher.host import gpus, leases, ports, processes
from launcher.host.processes import Identity
from launcher.operate import adoption, displacement, fleet, intent
from launcher.operate.adoption import Credentials
from launcher.operate.intent import Intent
from launcher.operate.observe import observe
from launcher.operate.request import Request
from launcher.operate.world import World
from launcher.plan import placement, replicas
from launcher.plan.model import OFF, Plan
from launcher.plan.placement import Placement
from launcher.records import runs
from launcher.records.runs import Run
from launcher.standby import room
from launcher.storage import Json
from launcher.supervise.spawn import spawn


def start_replica(
    request: Request,
    wanted: Intent,
    replica: int,
    credentials: Mapping[str, Credentials],
    is_due: Callable[[World], bool],
    findings: Findings,
    waits_for_others: bool = True,
) -> Run | None:
    """Stores the intent with the new run in it. None if it is no longer due once the nodes have been asked."""
    setup, plan = request.plan, replicas.replica(request.plan, replica)
    with intent.lock():
        world = observe().with_intent(wanted)
    leaving = _leaving(world, wanted, replica, setup, waits_for_others)
    fixed = fleet.check(plan, leaving, findings, wanted.door_port)
    beside = [run_id for run_id in world.predecessors(wanted, replica) if run_id not in leaving]
    way_back = [entry.run_id for entry in world.way_back(wanted)]
    request = replace(request, plan=plan).with_facts(
        warnings=list(dict.fromkeys([*(request.facts.get("warnings") or ()), *map(str, findings)])),
        previous=way_back,
        follow_up=bool(wanted.fallback or plan.door),
        overlaps=beside,
    )
    if plan.door:
        url = ports.url(setup.host, wanted.door_port, setup.tls)
        request = request.with_facts(setup=setup, replica=replica, door_port=wanted.door_port, door_url=url)
    _load_driver(plan)
    with intent.lock():
        if not is_due(world := observe()):
            return None
        check_port(world.with_intent(wanted), wanted, setup)
        doors = [] if plan.door else displacement.door_in_the_way(plan)
        run = create(request, Run(runs.new_id()), list(map(Run, leaving)), fixed, doors, [wanted.run_id, *way_back])
        handed_on = {run_id: credentials[run_id] for run_id in way_back if run_id in credentials}
        handed_on[run.id] = request.secrets, request.environ
        supervisor = _hand_over(run, request, handed_on, wanted.with_run(replica, run.id))
        displacement.reserve(map(Run, way_back), supervisor)
    return run


def start_arm(request: Request, credentials: Mapping[str, Credentials]) -> Run:
    """A sweep's run has no intent. If the sweep is killed, its end brings production back."""
    fixed = fleet.check(request.plan, [], Findings())
    _load_driver(request.plan)
    with intent.lock():
        run = create(request.with_facts(follow_up=bool(credentials)), Run(runs.new_id()), [], fixed)
        _hand_over(run, request, dict(credentials))
    return run


def _load_driver(plan: Plan) -> None:
    """Before the locks that every launch waits for."""
    if any(program.gpus.count for program in plan.local):
        gpus.driver_version()


def _hand_over(run: Run, request: Request, handed_on: dict[str, Credentials], wanted: Intent | None = None) -> Identity:
    try:
        if wanted:
            wanted.write()
        return spawn(run, request.secrets, request.environ, fallback=handed_on)
    except OSError:
        with suppress(LaunchError, OSError):
            adoption.close(run, run.read_status())
        raise


def _leaving(world: World, wanted: Intent, replica: int, setup: Plan, waits_for_others: bool) -> list[str]:
    """Behind a door, what it displaces goes on serving unless the room is needed."""
    plan, kept, before = replicas.replica(setup, replica), world.kept(wanted), world.predecessors(wanted, replica)
    dying = [run for run in world.runs.values() if run.is_live and (run.fate or world.is_unwanted(run))]
    namesakes = [run.id for run in dying if run.name == plan.name]
    leaving = [run_id for run_id in kept if not world.run(run_id).door_port == wanted.door_port != 0]
    if not plan.door or not replicas.can_overlap(setup):
        leaving += [*before, *namesakes]
    spare = [*(run_id for run_id in kept if run_id not in before), *before]
    spare += [run.id for run in dying] if waits_for_others else namesakes
    others = displacement.readable(map(Run, spare))
    leaving += [run.id for run in others if displacement.is_rival_on_a_node(plan, run)]
    candidates = [run.id for run in others if run.id not in leaving]
    returning = [wanted.run_id, *(entry.run_id for entry in world.way_back(wanted))]
    return list(dict.fromkeys(leaving + displacement.fewest_needed(plan, leaving, candidates, returning)))


def check_port(world: World, wanted: Intent, setup: Plan) -> None:
    """`world` has `wanted` in it."""
    port = wanted.door_port or setup.port
    for other in world.in_force:
        if other.name != wanted.name and other.door_port == port != 0:
            raise Busy(f"Port {port} is held by the door of {other.name}. Use --replace, or --set PORT=auto.")
    ours = [*wanted.runs, *world.kept(wanted)]
    ours += [run.id for run in world.runs.values() if run.fate or world.is_unwanted(run)]
    displacement.refuse_taken_port(setup, port, ours, lambda run: run.id in ours)


def create(
    request: Request,
    run: Run,
    displaced: list[Run],
    fixed: Placement | None = None,
    doors: Iterable[str] = (),
    returning: Iterable[str] = (),
) -> Run:
    """Place, lease and record a run. `fixed` has the address of an engine on another node."""
    plan = request.plan
    facts: Json = {"lease_id": run.id, "group": run.id} | request.facts
    replaces = [*(old.id for old in displaced), *doors]
    promised = {*intent.promised_ports(), facts.get("door_port", 0), fixed.port if fixed else 0}
    with leases.locked():
        leases.discard_lapsed()
        held, free = displacement.split_leases([*replaces, facts["lease_id"]], returning)
        chosen = placement.place(plan, held, free, request.environ, promised)
        chosen = replace(chosen, port=fixed.port, url=fixed.url) if fixed else chosen
        room.require(plan, chosen, request.environ)
        lease = placement.lease_for(plan, chosen, facts["lease_id"], facts["group"])
        leases.write(replace(lease, holders=(Identity.own(),)))
    facts = {"replaces": [*replaces, *facts.get("overlaps", ())]} | facts
    try:
        record(replace(request, facts=facts), run, chosen, is_ahead=bool(displaced) and plan.policy.standby != OFF)
    except OSError:
        leases.release(lease.id)
        raise
    return run


def record(request: Request, run: Run, chosen: Placement, is_ahead: bool) -> None:
    plan, used = request.plan, chosen.all_gpus
    facts = {
        "foreground": False,
        "origin": fleet.origin(),
        "name": plan.name,
        "user": processes.user_name(),
        "uid": os.getuid(),
        "host": socket.gethostname(),
        "launcher_version": __version__,
        "plan": plan,
        "placement": chosen,
        "gpu_details": [{"index": gpu.index, "uuid": gpu.uuid, "name": gpu.name, "memory": gpu.total} for gpu in used],
        "driver": gpus.driver_version() if used else None,
    }
    indices = [gpu.index for gpu in chosen.gpus.get("engine", used)]
    run.create(facts | request.facts, url=chosen.url, gpus=indices, starter=asdict(Identity.own()), is_ahead=is_ahead)
