"""Starting a Plan, perhaps in the place of others."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import NamedTuple

from launcher.config.secrets import joint_digest
from launcher.errors import Busy, Findings
from launcher.host import leases, ports
from launcher.lifecycle.request import Request
from launcher.operate import changes, completion, displacement, preparation, start, verification
from launcher.operate.displacement import Options, intents_displaced, standing_intent
from launcher.operate.observe import observe
from launcher.operate.predecessor import Predecessor
from launcher.operate.reconcile import Reconciler
from launcher.operate.snapshot import Snapshot
from launcher.plan import pins, replicas
from launcher.state import intent, runs
from launcher.state.intent import TO_START, Intent
from launcher.state.runs import Run
from launcher.supervise import control

_MOST_ATTEMPTS = 8  # An attempt is repeated if another command has changed one of its names while the checks ran.


class Operation(NamedTuple):
    intent: Intent
    is_new: bool = True


def up(reconciler: Reconciler, request: Request, options: Options, wait: bool = True) -> Operation:
    """Start the request's Plan. A KeyboardInterrupt undoes the operation."""
    intent_id = runs.new_id()
    try:
        operation = begin(reconciler, request, options, intent_id)
        if wait:
            completion.complete(reconciler, operation.intent)
            if operation.is_new and not operation.intent.setup:  # Otherwise replicas were only taken away.
                verification.tell(operation.intent.run, reconciler.say)
    except KeyboardInterrupt:
        completion.cancel(reconciler, request.plan.name, intent_id)
        raise
    return operation


def begin(reconciler: Reconciler, request: Request, options: Options, intent_id: str = "") -> Operation:
    """Check all that can be checked, then store the whole operation in one write and set it going."""
    name = request.plan.name
    for _ in range(_MOST_ATTEMPTS):
        if operation := _attempt(reconciler, request, options, intent_id or runs.new_id()):
            reconciler.run([name])
            problem = reconciler.problems.get(name)
            # One such problem is a door that cannot open.
            if operation.is_new and problem and not isinstance(problem, Busy):
                completion.cancel(reconciler, name, operation.intent.id)
                raise problem
            return operation
    raise Busy(f"Other commands keep changing {name}. See `launch status`.")


def _attempt(reconciler: Reconciler, request: Request, options: Options, intent_id: str) -> Operation | None:
    plan = request.plan
    in_the_way = displacement.in_the_way(plan) if options.displace else []
    snapshot = reconciler.run({plan.name, options.instead_of, *(run.plan.name for run in in_the_way)}, starts=False)
    own = standing_intent(snapshot, plan.name)
    same = _unchanged_replicas(snapshot, own, request) if own and not options.anew else {}
    if own and same and own.plan.identity() == plan.identity():
        return _already_running(reconciler, snapshot, own)
    is_resized = own is not None and bool(same) and len(own.runs) != plan.replicas
    if own and any(snapshot.still_running(own.runs)) and not (options.displace or is_resized):
        raise Busy(
            f"{plan.name} is running with other settings (launch diff {own.run_id} {plan.source.name}). "
            "Use --replace to put these in its place."
        )
    if (displacer := snapshot.displacer(plan.name)) and not options.displace:
        raise Busy(
            f"{displacer.name} is taking the place of {plan.name}. To give that up: launch rollback {displacer.name}"
        )
    displaced = intents_displaced(snapshot, request, options, own, in_the_way)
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
    wanted = changes.displacing(snapshot, fresh, displaced, options.displace)
    if own and is_resized:  # The new replicas serve what the others do.
        request = replace(request, plan=pins.with_pins(plan, pins.by_node(own.plan)))
    predecessor = Predecessor.find(snapshot, snapshot.fallbacks(wanted), plan, options.verify)
    (lost := predecessor.compare(request)).raise_errors()
    for finding in lost:
        reconciler.say(str(finding))
    request = preparation.prepare(reconciler, request, snapshot.with_intent(wanted), wanted, displaced, options.deep)
    request = request.with_facts(terms=predecessor.terms_for(request, reconciler.say))
    wanted = replace(wanted, probation=predecessor.probation_for(wanted, request.plan))
    names = snapshot.related([plan.name, *(old.name for old in displaced)])

    def is_due(now: Snapshot) -> bool:
        return all(now.intents.get(name) == snapshot.intents.get(name) for name in names)

    return _store(reconciler, request, wanted, is_due, waits_for_others=options.displace)


def _store(
    reconciler: Reconciler, request: Request, wanted: Intent, is_due: Callable[[Snapshot], bool], waits_for_others: bool
) -> Operation | None:
    if TO_START not in wanted.runs:
        with intent.lock():
            if not is_due(observe()):
                return None
            (wanted := replace(wanted, setup=asdict(request.plan))).write()
        return Operation(wanted)
    first, findings = wanted.runs.index(TO_START), Findings()
    run = start.start_replica(request, wanted, first, reconciler.credentials, is_due, findings, waits_for_others)
    if not run:
        return None
    reconciler.credentials[run.id] = request.secrets, request.environ
    for finding in findings:
        reconciler.say(str(finding))
    return Operation(wanted.with_run(first, run.id))


def _unchanged_replicas(snapshot: Snapshot, own: Intent, request: Request) -> dict[int, str]:
    """The live runs that execute what the request would, at the same address and with the same secrets."""
    plan, same = request.plan, {}
    for index, run_id in enumerate(snapshot.still_running(own.runs)[: plan.replicas]):
        run, share = Run(run_id), replicas.replica(plan, index)
        wanted = plan.host, plan.port, share.identity()
        if not run_id or (run.setup.host, run.setup.port, run.plan.identity()) != wanted:
            continue
        if pins.changes(run.plan, share):  # A rollback may differ in nothing but its weights.
            continue
        if (control.ask(run, "compare", secrets=joint_digest(request.secrets)) or {}).get("same"):
            same[index] = run_id
    return same


def _already_running(reconciler: Reconciler, snapshot: Snapshot, own: Intent) -> Operation | None:
    """Also starts a replica that has failed, and writes a damaged intent anew."""
    with intent.lock():
        if (now := reconciler.settle([own.name])).intents.get(own.name) != snapshot.intents.get(own.name):
            return None
        if (wanted := changes.revived(now, own, "up")) != now.intents.get(own.name):
            wanted.write()
    return Operation(wanted, is_new=False)


def _door_port(request: Request, own: Intent | None) -> int:
    plan = request.plan
    if not plan.door or plan.port:
        return plan.port if plan.door else 0
    if own and own.wanted and own.door_port:
        return own.door_port
    return ports.pick(plan.host, {*intent.promised_ports(), *(port for lease in leases.live() for port in lease.ports)})
