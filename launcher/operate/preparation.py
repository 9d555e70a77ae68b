"""What is done while the old runs still serve: saying what will change, and making sure that it can."""

from collections.abc import Callable
from dataclasses import replace

from launcher.errors import ConfigError, Findings, LaunchError
from launcher.operate import displacement, fleet
from launcher.operate.intent import TO_START, Intent
from launcher.operate.reconcile import Reconciler
from launcher.operate.request import Request
from launcher.operate.world import World
from launcher.plan import pins, recovery, replicas
from launcher.records import diff
from launcher.records.runs import Run

_MOST_CHANGES_TOLD = 12


def prepare(
    reconciler: Reconciler, request: Request, world: World, wanted: Intent, displaced: list[Intent], deep: bool
) -> Request:
    """`world` has `wanted` in it. Returns the request with its models pinned; raises if it is known not to start."""
    plan = request.plan
    live = [run for run in world.runs.values() if run.is_live and run.name in {old.name for old in displaced}]
    if plan.replicas > 1:  # the first is checked as it starts; the last must not be the one to find no room
        leaving = [run.id for run in live]
        displacement.place_all(plan, leaving, (entry.run_id for entry in world.way_back(wanted)))
        for index in range(1, plan.replicas):
            fleet.check(replicas.replica(plan, index), leaving, Findings())
    kept = displacement.readable(map(Run, world.kept(wanted)))
    if any(run.plan.essence() != replicas.replica(plan, 0).essence() for run in kept if not _is_surplus(run, wanted)):
        request = prove(request, reconciler.say, deep)
    elif TO_START in wanted.runs:
        request = with_models(request, reconciler.say)
    for old in displaced:
        reconciler.keep_credentials(old)
    for entry in world.way_back(wanted):
        try:
            recovery.secret_values(entry.plan, reconciler.credentials_of(entry)[0])
        except LaunchError as error:
            problem = f"{entry.name} could not come back if this start fails: {error}"
            if any(world.going_on(entry.runs)):
                raise ConfigError(f"{problem} To do without it, stop it first.") from None
            reconciler.say(f"warning: {problem}")
    for old in displaced:
        if going := [run_id for run_id in world.going_on(old.runs) if run_id and run_id not in wanted.runs]:
            for line in describe(list(map(Run, going)), request):
                reconciler.say(line)
    return request


def _is_surplus(run: Run, wanted: Intent) -> bool:
    return any(wanted.runs) or (wanted.verb == "restart" and run.plan.name == wanted.name)


def with_models(request: Request, say: Callable[[str], None]) -> Request:
    """Fetch the models, and pin the Plan to them."""
    from launcher.preflight.fetch import fetch

    try:
        return replace(request, plan=fetch(request.plan, request.secrets, say))
    except LaunchError as error:
        if not request.plan.policy.before_start:
            raise
        say(f"warning: {error} LAUNCH_BEFORE_START may yet provide it.")
        return request


def prove(request: Request, say: Callable[[str], None], deep: bool) -> Request:
    """Let the engine build its whole configuration, and then have the model at hand."""
    from launcher.preflight import deep as deep_check
    from launcher.preflight.fetch import READ_AHEAD, fetch

    if deep:
        say(f"Checking that {request.plan.name} will start, before anything is stopped.")
        findings = deep_check.check(request.plan, request.secrets, request.where)
        findings.raise_errors()
        for finding in findings:
            say(str(finding))
    request = replace(request, plan=fetch(request.plan, request.secrets, say))
    READ_AHEAD.everywhere(request.plan, request.secrets, say)
    return request


def describe(going: list[Run], request: Request) -> list[str]:
    """Which runs of one name will be stopped, and the settings that will change."""
    old = going[0]
    verb = "takes over from" if old.plan.door and request.plan.door else "stops"
    lines = [f"This {verb} {old.plan.name} (run {', '.join(run.id for run in going)})."]
    before = diff.plan_facts(old.setup, old.read_record().settings or {})
    after = diff.plan_facts(request.plan, request.facts.get("settings") or {})
    differences = diff.compare({"settings": before["settings"]}, after)
    changed = [change for change in differences if change.name != "LAUNCH_REPLICAS"]  # a run outlives their number
    for change in changed[:_MOST_CHANGES_TOLD]:
        was, becomes = ("(absent)" if value is None else value[:80] for value in (change.a, change.b))
        lines.append(f"  {change.name}: {was} -> {becomes}")
    if len(changed) > _MOST_CHANGES_TOLD:
        lines.append(f"  and {len(changed) - _MOST_CHANGES_TOLD} more settings")
    for name, (was, becomes) in pins.changes(old.setup, request.plan).items():
        lines.append(f"  the weights of {name}: commit {was[:12]} -> {becomes[:12]}")
    return lines
