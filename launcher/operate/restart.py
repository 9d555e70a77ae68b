"""Restarting a name with the Plan that it runs, or with the files as they are today."""

from contextlib import suppress
from pathlib import Path

from launcher.config import names
from launcher.errors import Findings, LaunchError, NotRunning
from launcher.lifecycle import adoption, waiting
from launcher.lifecycle.request import Request
from launcher.nodes import requests
from launcher.operate import completion, displacement, overview, sources, start, up, verification
from launcher.operate.reconcile import Reconciler
from launcher.plan import pins, recovery
from launcher.state import intent, provenance
from launcher.state.runs import Run
from launcher.verify import results


def restart(reconciler: Reconciler, run: Run, now: bool = False, wait: bool = True, verify: bool = True) -> None:
    """Its own supervisor restarts a live run. Behind a door, sleepers or successors take over one at a time."""
    name = run.plan.name
    snapshot = reconciler.run([name], starts=False)
    current = snapshot.intents.get(name)
    if current and current.wanted and not snapshot.run(run.id).is_running and run.id in (current.run_id, *current.runs):
        run = current.run
    replicas = [Run(run_id) for run_id in snapshot.still_running(current.runs)] if current and run.plan.door else []
    in_place = (
        replicas if all(replica.id and overview.live_status_of(replica).has_sleeper for replica in replicas) else []
    )
    if snapshot.run(run.id).is_running and not run.plan.door:
        in_place = [run]
    if in_place:
        intent.end_probation(name)
    # The next one goes down only when this one is back.
    if in_place and all(
        _restart_in_place(reconciler, one, now, wait or one != in_place[-1], verify) for one in in_place
    ):
        return
    if run.read_record().owner:
        raise NotRunning(f"{name} was a sweep's arm. Use `launch replay {run.id}`.")
    is_current = current is not None and current.run_id == run.id
    credentials = reconciler.credentials_of(current) if current and is_current else adoption.still_in_use(run)
    request = Request.again(run, "restart", *credentials, plan=overview.setup_of(run))
    is_live = bool(current and any(snapshot.still_running(current.runs)) and run.plan.door)
    options = displacement.Options(displace=is_live, anywhere=True, now=now, anew=True, verify=verify)
    operation = up.begin(reconciler, request, options)
    if wait:
        completion.complete(reconciler, operation.intent)
        verification.tell(operation.intent.run, reconciler.say)


def _restart_in_place(reconciler: Reconciler, run: Run, now: bool, wait: bool, verify: bool) -> bool:
    """Have the run's supervisor restart it, and return whether there was one to tell."""
    if not adoption.adopt(run):
        return False
    requests.check(run.plan, [run.id], Findings())
    if pins.commits(run.plan):  # The cache may have been cleared since the start.
        secrets = adoption.still_in_use(run, needs_secrets=False)[0]
        start.with_models(Request(run.plan, secrets, {}, {}), reconciler.say)
    status = waiting.wait(run, lambda status: True)
    if verify and not results.of_run(run, status).sets_a_standard and engine_drift(run):
        verification.take_results(status, reconciler.say)
    if (is_told := bool(adoption.tell(run, "restart", now, no_verify=not verify))) and wait:
        _until_restarted(reconciler, run, status.restarts)
        verification.tell(run, reconciler.say)
    return is_told


def _until_restarted(reconciler: Reconciler, run: Run, restarts: int) -> None:
    wanted = intent.of(run.plan.name)
    status = waiting.until_up(run, reconciler.progress, restarts)
    if wanted and wanted.fallback and not status.waiting:  # It was a candidate, and may have to be rolled back.
        completion.complete(reconciler, wanted)
    else:
        completion.require_serving(run, status)


def source_to_reload(run: Run, root: Path | None, site: str | None) -> names.Source:
    """Return the run's own name, root, site and --set."""
    return sources.relocated(recovery.source_of(overview.setup_of(run)), root, site)


def file_drift(run: Run) -> list[str]:
    changed = provenance.changed_layers(run.record)
    return [f"{path} changed since the start; the running settings are kept (--reload reads it)." for path in changed]


def engine_drift(run: Run) -> list[str]:
    with suppress(LaunchError, OSError):
        was = run.read_status().engine or run.read_record().engine
        now = provenance.of_engine(run.plan.location.inspect())
        if now["fingerprint"] not in ("", was["fingerprint"]):
            return [f"The installed engine has changed since the start (then {was['version']}, now {now['version']})."]
    return []
