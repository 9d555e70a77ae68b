"""Starting a Plan, perhaps in the place of others."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace

from launcher.config.secrets import joint_digest
from launcher.errors import Busy, Findings, LaunchError
from launcher.host import leases, ports
from launcher.operate import changes, completion, displacement, intent, preparation, start
from launcher.operate.intent import TO_START, Intent
from launcher.operate.observe import observe
from launcher.operate.reconcile import Reconciler
from launcher.operate.request import Request
from launcher.operate.world import World
from launcher.plan import pins, replicas
from launcher.records import runs
from launcher.records.runs import Run
from launcher.supervise import control

_MOST_ATTEMPTS = 8  # each time, another command has changed one of its names while the checks ran


@dataclass(frozen=True)
class Options:
    displace: bool = False
    anywhere: bool = False  # it may displace a run of another root or site
    deep: bool = True
    now: bool = False  # what it displaces is not drained
    anew: bool = False  # even if the same Plan runs
    instead_of: str = ""  # a name that it displaces, whether or not that is in its way
    restores: tuple[Intent, ...] = ()


@dataclass(frozen=True)
class Begun:
    intent: Intent
    is_new: bool = True


def up(reconciler: Reconciler, request: Request, options: Options, wait: bool = True) -> Begun:
    """An interruption undoes it."""
    intent_id = runs.new_id()
    try:
        begun = begin(reconciler, request, options, intent_id)
        if wait:
            completion.complete(reconciler, begun.intent)
    except KeyboardInterrupt:
        completion.cancel(reconciler, request.plan.name, intent_id)
        raise
    return begun


def begin(reconciler: Reconciler, request: Request, options: Options, intent_id: str = "") -> Begun:
    """Check all that can be checked, then store the whole operation in one write and set it going."""
    name = request.plan.name
    for _ in range(_MOST_ATTEMPTS):
        if begun := _attempt(reconciler, request, options, intent_id or runs.new_id()):
            reconciler.run([name])
            problem = reconciler.problems.get(name)
            if begun.is_new and problem and not isinstance(problem, Busy):  # such as a door that cannot open
                completion.cancel(reconciler, name, begun.intent.id)
                raise problem
            return begun
    raise Busy(f"Other commands keep changing {name}. See `launch status`.")


def _attempt(reconciler: Reconciler, request: Request, options: Options, intent_id: str) -> Begun | None:
    plan = request.plan
    in_the_way = displacement.in_the_way(plan) if options.displace else []
    world = reconciler.run({plan.name, options.instead_of, *(run.plan.name for run in in_the_way)}, starts=False)
    own = _standing(world, plan.name)
    same = _unchanged_replicas(world, own, request) if own and not options.anew else {}
    if own and same and own.plan.essence() == plan.essence():
        return _already_running(reconciler, world, own)
    is_resized = own is not None and bool(same) and len(own.runs) != plan.replicas
    if own and any(world.going_on(own.runs)) and not (options.displace or is_resized):
        raise Busy(
            f"{plan.name} is running with other settings (launch diff {own.run_id} {plan.source.name}). "
            "Use --replace to put these in its place."
        )
    if (displacer := world.displacer(plan.name)) and not options.displace:
        raise Busy(
            f"{displacer.name} is taking the place of {plan.name}. To give that up: launch rollback {displacer.name}"
        )
    displaced = _displaced(world, request, options, own, in_the_way)
    fresh = Intent(
        plan.name,
        run_id=own.run_id if own and is_resized else "",
        root=plan.source.root,
        id=intent_id,
        runs=tuple(same.get(index, TO_START) if is_resized else TO_START for index in range(plan.replicas)),
        verb=request.facts["verb"],
        door_port=_door_port(request, own),
        proven=request.facts["verb"] in ("restart", "rollback") and bool(options.instead_of or (own and own.proven)),
        restores=options.restores,
        stop_reason="rolled back" if options.instead_of else f"replaced by {plan.name}",
        stop_now=options.now,
    )
    wanted = changes.displacing(world, fresh, displaced, options.displace)
    if own and is_resized:  # the new replicas serve what the others do
        request = replace(request, plan=pins.with_pins(plan, pins.by_node(own.plan)))
    request = preparation.prepare(reconciler, request, world.with_intent(wanted), wanted, displaced, options.deep)
    names = world.related([plan.name, *(old.name for old in displaced)])

    def is_due(now: World) -> bool:
        return all(now.intents.get(name) == world.intents.get(name) for name in names)

    return _store(reconciler, request, wanted, is_due, waits_for_others=options.displace)


def _store(
    reconciler: Reconciler, request: Request, wanted: Intent, is_due: Callable[[World], bool], waits_for_others: bool
) -> Begun | None:
    if TO_START not in wanted.runs:
        with intent.lock():
            if not is_due(observe()):
                return None
            (wanted := replace(wanted, setup=asdict(request.plan))).write()
        return Begun(wanted)
    first, findings = wanted.runs.index(TO_START), Findings()
    run = start.start_replica(request, wanted, first, reconciler.credentials, is_due, findings, waits_for_others)
    if not run:
        return None
    reconciler.credentials[run.id] = request.secrets, request.environ
    for finding in findings:
        reconciler.say(str(finding))
    return Begun(wanted.with_run(first, run.id))


def _standing(world: World, name: str) -> Intent | None:
    """The name's intent. Where that is missing or damaged, its live runs stand for it."""
    if name in world.intents:
        return world.intents[name]
    live = [run for run in world.runs.values() if run.name == name and run.goes_on]
    if not live:
        return None
    newest, runs_ = live[-1], tuple(run.id for run in live)
    return Intent(name, newest.id, not newest.is_arm, id=newest.id, runs=runs_, door_port=newest.door_port)


def _unchanged_replicas(world: World, own: Intent, request: Request) -> dict[int, str]:
    """The live runs that execute what the request would, at the same address and with the same secrets."""
    plan, same = request.plan, {}
    for index, run_id in enumerate(world.going_on(own.runs)[: plan.replicas]):
        run, share = Run(run_id), replicas.replica(plan, index)
        wanted = plan.host, plan.port, share.essence()
        if not run_id or (run.setup.host, run.setup.port, run.plan.essence()) != wanted:
            continue
        if pins.changes(run.plan, share):  # a rollback may differ in nothing but its weights
            continue
        if (control.ask(run, "compare", secrets=joint_digest(request.secrets)) or {}).get("same"):
            same[index] = run_id
    return same


def _already_running(reconciler: Reconciler, world: World, own: Intent) -> Begun | None:
    """Also starts a replica that has failed, and writes a damaged intent anew."""
    with intent.lock():
        if (now := reconciler.settle([own.name])).intents.get(own.name) != world.intents.get(own.name):
            return None
        if (wanted := changes.revived(now, own, "up")) != now.intents.get(own.name):
            wanted.write()
    return Begun(wanted, is_new=False)


def _displaced(
    world: World, request: Request, options: Options, own: Intent | None, in_the_way: list[Run]
) -> list[Intent]:
    plan = request.plan
    found = [own, world.displacer(plan.name), _standing(world, options.instead_of)]
    for seen in (world.run(run.id) for run in in_the_way):
        if seen.goes_on and not world.is_unwanted(seen):
            found.append(world.owners.get(seen.id) or _standing(world, seen.name))
    for other in world.in_force:
        # One that has failed holds no lease, but `ensure` would bring it back to the same port.
        with suppress(LaunchError):
            theirs = other.run.setup
            is_same_machine = other.door_port or plan.door or theirs.ranks[0].node == plan.ranks[0].node
            if options.displace and is_same_machine and (other.door_port or theirs.port) == plan.port != 0:
                found.append(other)
    displaced = list({old.name: old for old in found if old}.values())
    for old in displaced:
        if options.displace and not options.anywhere and any(world.going_on(old.runs)):
            displacement.refuse_other_source(old.run.setup, plan)
    return displaced


def _door_port(request: Request, own: Intent | None) -> int:
    plan = request.plan
    if not plan.door or plan.port:
        return plan.port if plan.door else 0
    if own and own.wanted and own.door_port:
        return own.door_port
    return ports.pick(plan.host, {*intent.promised_ports(), *(port for lease in leases.live() for port in lease.ports)})
