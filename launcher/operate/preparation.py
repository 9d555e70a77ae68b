"""What is done while the old runs still serve: saying what will change, and making sure that it can."""

from launcher.config.secrets import digests
from launcher.errors import ConfigError, Findings, LaunchError
from launcher.lifecycle.request import Request
from launcher.nodes import requests
from launcher.operate import displacement
from launcher.operate.reconcile import Reconciler
from launcher.operate.snapshot import Snapshot
from launcher.operate.start import preflight_check, with_models
from launcher.plan import recovery, replicas
from launcher.state import diff, runs
from launcher.state.intent import TO_START, Intent
from launcher.state.runs import Run


def prepare(
    reconciler: Reconciler, request: Request, snapshot: Snapshot, wanted: Intent, displaced: list[Intent], deep: bool
) -> Request:
    """`snapshot` has `wanted` in it. Returns the request with its models pinned; raises if it is known not to start."""
    plan = request.plan
    live = [run for run in snapshot.runs.values() if run.is_live and run.name in {old.name for old in displaced}]
    if plan.replicas > 1:  # The first is checked as it starts; the last must not be the one to find no room.
        leaving = [run.id for run in live]
        displacement.place_all(plan, leaving, (entry.run_id for entry in snapshot.fallbacks(wanted)))
        for index in range(1, plan.replicas):
            requests.check(replicas.replica(plan, index), leaving, Findings())
    kept = runs.readable(map(Run, snapshot.kept(wanted)))
    if any(run.plan.identity() != replicas.replica(plan, 0).identity() for run in kept if not _is_surplus(run, wanted)):
        request = preflight_check(request, reconciler.say, deep)
    elif TO_START in wanted.runs:
        request = with_models(request, reconciler.say)
    for old in displaced:
        reconciler.keep_credentials(old)
    for entry in snapshot.fallbacks(wanted):
        try:
            recovery.secret_values(entry.plan, reconciler.credentials_of(entry)[0])
        except LaunchError as error:
            problem = f"{entry.name} could not come back if this start fails: {error}"
            if any(snapshot.still_running(entry.runs)):
                raise ConfigError(f"{problem} To do without it, stop it first.") from None
            reconciler.say(f"warning: {problem}")
    for old in displaced:
        if going := [run_id for run_id in snapshot.still_running(old.runs) if run_id and run_id not in wanted.runs]:
            for line in describe(list(map(Run, going)), request):
                reconciler.say(line)
            for key in _changed_secrets(reconciler.credentials.get(old.run_id, ({}, {}))[0], request):
                reconciler.say(f"  {key}: a new value")
    return request


def _changed_secrets(before: dict[str, str], request: Request) -> list[str]:
    """The settings that are compared have every secret masked, so a new key would not show among them."""
    old, new = (digests({key: value for key, value in one.items() if value}) for one in (before, request.secrets))
    return [key for key, digest in new.items() if old.get(key, digest) != digest]


def _is_surplus(run: Run, wanted: Intent) -> bool:
    return any(wanted.runs) or (wanted.verb == "restart" and run.plan.name == wanted.name)


def describe(going: list[Run], request: Request) -> list[str]:
    """Return which runs of one name will be stopped, and the settings that will change."""
    old = going[0]
    verb = "takes over from" if old.plan.door and request.plan.door else "stops"
    changed = diff.in_words(old.setup, old.read_record().settings, request.plan, request.facts.get("settings"))
    return [
        f"This {verb} {old.plan.name} (run {', '.join(run.id for run in going)}).",
        *(f"  {line}" for line in changed),
    ]
