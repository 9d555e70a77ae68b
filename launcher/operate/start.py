"""Starting one run: whom it waits for, its placement, its lease, its record and its supervisor."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

from launcher.errors import Findings, LaunchError, Say
from launcher.host import gpus, ports
from launcher.host.processes import Identity
from launcher.lifecycle import adoption, reservations
from launcher.lifecycle.adoption import Credentials
from launcher.lifecycle.create import create
from launcher.lifecycle.request import Request
from launcher.lifecycle.spawn import spawn
from launcher.nodes import requests
from launcher.operate import displacement
from launcher.operate.displacement import check_port, runs_leaving_for
from launcher.operate.observe import observe
from launcher.operate.snapshot import Snapshot
from launcher.plan import replicas
from launcher.plan.model import Plan
from launcher.preflight import deep as deep_check
from launcher.preflight.fetch import READ_AHEAD, fetch
from launcher.state import intent, runs
from launcher.state.intent import Intent
from launcher.state.runs import Run


def start_replica(
    request: Request,
    wanted: Intent,
    replica: int,
    credentials: Mapping[str, Credentials],
    is_due: Callable[[Snapshot], bool],
    findings: Findings,
    waits_for_others: bool = True,
) -> Run | None:
    """Store the intent with the new run in it. None if it is no longer due once the nodes have been asked."""
    setup, plan = request.plan, replicas.replica(request.plan, replica)
    with intent.lock():
        snapshot = observe().with_intent(wanted)
    leaving = runs_leaving_for(snapshot, wanted, replica, setup, waits_for_others)
    fixed = requests.check(plan, leaving, findings, wanted.door_port)
    beside = [run_id for run_id in snapshot.predecessors(wanted, replica) if run_id not in leaving]
    fallbacks = [entry.run_id for entry in snapshot.fallbacks(wanted)]
    request = replace(request, plan=plan).with_facts(
        warnings=list(dict.fromkeys([*(request.facts.get("warnings") or ()), *map(str, findings)])),
        previous=fallbacks,
        follow_up=bool(wanted.fallback or wanted.probation or plan.door),
        overlaps=beside,
    )
    if plan.door:
        url = ports.url(setup.host, wanted.door_port, setup.tls)
        request = request.with_facts(setup=setup, replica=replica, door_port=wanted.door_port, door_url=url)
    _load_driver(plan)
    with intent.lock():
        if not is_due(snapshot := observe()):
            return None
        check_port(snapshot.with_intent(wanted), wanted, setup)
        doors = [] if plan.door else displacement.door_in_the_way(plan)
        run = create(request, Run(runs.new_id()), list(map(Run, leaving)), fixed, doors, [wanted.run_id, *fallbacks])
        handed_on = {run_id: credentials[run_id] for run_id in fallbacks if run_id in credentials}
        handed_on[run.id] = request.secrets, request.environ
        supervisor = _hand_over(run, request, handed_on, wanted.with_run(replica, run.id))
        reservations.reserve(map(Run, fallbacks), supervisor)
    return run


def start_arm(request: Request, credentials: Mapping[str, Credentials]) -> Run:
    """A sweep's run has no intent. If the sweep is killed, its end brings production back."""
    fixed = requests.check(request.plan, [], Findings())
    _load_driver(request.plan)
    with intent.lock():
        run = create(request.with_facts(follow_up=bool(credentials)), Run(runs.new_id()), [], fixed)
        _hand_over(run, request, dict(credentials))
    return run


def _load_driver(plan: Plan) -> None:
    """Load NVML before the locks that every launch waits for."""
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


def with_models(request: Request, say: Say) -> Request:
    """Fetch the models, and pin the Plan to them."""
    try:
        return replace(request, plan=fetch(request.plan, request.secrets, say))
    except LaunchError as error:
        if not request.plan.policy.before_start:
            raise
        say(f"warning: {error} LAUNCH_BEFORE_START may yet provide it.")
        return request


def preflight_check(request: Request, say: Say, deep: bool, label: str = "") -> Request:
    """Let the engine build its whole configuration, and then have the model at hand."""
    if deep:
        say(f"Checking that {label or request.plan.name} will start, before anything is stopped.")
        findings = deep_check.check(request.plan, request.secrets, request.where)
        findings.raise_errors()
        for finding in findings:
            say(str(finding))
    request = replace(request, plan=fetch(request.plan, request.secrets, say))
    READ_AHEAD.everywhere(request.plan, request.secrets, say)
    return request
