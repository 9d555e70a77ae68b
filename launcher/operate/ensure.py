"""For cron and boot: making names run as their intents say."""

import time
from collections.abc import Callable
from contextlib import suppress

from launcher import units
from launcher.config.names import SHIPPED
from launcher.errors import Busy, Damaged, LaunchError, combined
from launcher.host import processes
from launcher.lifecycle.request import Request
from launcher.operate import changes, completion, displacement, overview, rollback, up
from launcher.operate.observe import observe
from launcher.operate.reconcile import Reconciler
from launcher.operate.snapshot import Outcome, Snapshot
from launcher.state import history, holds, intent
from launcher.state.intent import Intent
from launcher.state.runs import Run, readable
from launcher.state.status import State


def ensure(
    reconciler: Reconciler, name: str | None, from_files: Callable[[], Request] | None = None, anywhere: bool = False
) -> list[str]:
    """Ensure one name, or all.

    Returns those that had to be started or adopted; raises, at the end, for what is not well.
    """
    errors, waited_for = list[LaunchError](), dict[str, Intent]()
    if name and from_files and name not in intent.damage() and not intent.of(name):
        _refuse_held(name)
        waited_for[name] = _start_first_time(reconciler, from_files(), anywhere)
    names = [name] if name else intent.names()
    left_by_a_sweep = [wanted.name for wanted in intent.every() if _was_set_aside(wanted) and wanted.name not in names]
    for each in (*names, *left_by_a_sweep):
        try:
            if wanted := _reconcile_name(reconciler, each):
                waited_for.setdefault(wanted.name, wanted)
        except (LaunchError, OSError) as error:
            _note(reconciler, errors, error, is_asked_for=each in names)
    done = []
    for each, wanted in waited_for.items():
        try:
            done += _wait_for_result(reconciler, wanted)
        except (LaunchError, OSError) as error:
            _note(reconciler, errors, error, is_asked_for=each not in left_by_a_sweep)
    if errors:
        raise combined(errors, done=[f"{each} is up again." for each in done])
    return list(dict.fromkeys(done))


def _note(reconciler: Reconciler, errors: list[LaunchError], error: Exception, is_asked_for: bool) -> None:
    if is_asked_for:
        errors.append(error if isinstance(error, LaunchError) else LaunchError(str(error)))
    else:
        reconciler.say(f"warning: {error}")


def _was_set_aside(wanted: Intent) -> bool:
    return any(hold.sweep and not hold.stands and wanted.run_id in hold.restore for hold in holds.stored())


def _refuse_held(name: str) -> None:
    if hold := holds.covering(name):
        raise Busy(f"Nothing done: {hold}.")


def _start_first_time(reconciler: Reconciler, request: Request, anywhere: bool) -> Intent:
    if request.plan.source.root == str(SHIPPED) and not anywhere:
        for run in readable(other.run for other in intent.every() if other.wanted):
            displacement.refuse_other_source(run.setup, request.plan)
    operation = up.begin(reconciler, request, displacement.Options())
    reconciler.touched.add(operation.intent.run_id)
    return operation.intent


def _reconcile_name(reconciler: Reconciler, asked: str) -> Intent | None:
    """Take the steps that are due for a name, or for what has replaced it. Returns the intent to see through."""
    _refuse_held(asked)
    with intent.lock():
        snapshot = reconciler.settle([asked])
    name = snapshot.successor(asked)
    _refuse_held(name)
    if name in snapshot.damaged:
        raise Damaged(intent.damage().get(name, f"The intent of {name} is damaged."))
    if (wanted := snapshot.intents.get(name)) and wanted.wanted:
        for run_id in (*wanted.runs, *snapshot.kept(wanted)):
            if snapshot.run(run_id).is_live:
                reconciler.adopt(Run(run_id), is_wanted=True, upgrade=True)
    name = reconciler.run([asked], starts=False).successor(asked)
    with intent.lock():
        snapshot = reconciler.settle([name])
        stored = snapshot.intents.get(name)
        is_left_over = stored is not None and _is_failed_candidate_of_version_0_1(snapshot, stored)
        revived = changes.revived(snapshot, stored, "ensure", time.time()) if stored and not is_left_over else None
        if revived and revived != stored:
            revived.write()
    if stored and is_left_over:
        name = rollback.rollback(reconciler, stored.run, wait=False, deep=False)[0]
    snapshot = reconciler.run([name])
    if not (wanted := snapshot.intents.get(snapshot.successor(name))):
        return None
    if not wanted.wanted and reconciler.touched:
        completion.wait_for_departures(reconciler, wanted)
    if wanted.name in reconciler.problems:
        raise reconciler.problems[wanted.name]
    return wanted if wanted.wanted else None


def _is_failed_candidate_of_version_0_1(snapshot: Snapshot, stored: Intent) -> bool:
    """Version 0.1 kept the fallback only in the candidate's record."""
    seen = snapshot.run(stored.run_id)
    if not stored.wanted or stored.id != stored.run_id or seen.outcome is not Outcome.FAILED or seen.has_served:
        return False
    record = stored.run.read_record()
    return bool(record.replaces and record.verb != "rollback" and history.rollback_targets(stored.run))


def _wait_for_result(reconciler: Reconciler, wanted: Intent, retries: bool = True) -> list[str]:
    """Wait for runs that `ensure` has touched or nobody else waits for. Return the names that came up."""
    name, runs = wanted.name, [Run(run_id) for run_id in wanted.runs if run_id]
    is_touched = bool(reconciler.touched & set(wanted.runs))
    if is_touched or _is_unattended(wanted) or _is_recovering(runs):
        try:
            completion.complete(reconciler, wanted)
        except completion.StartFailed as failure:
            if failure.restored:
                reconciler.say(f"warning: {failure}")
                return list(failure.restored)
            was_lost = any(run.read_status().is_lost for run in runs)
            if not (retries and was_lost and (again := _reconcile_name(reconciler, name))):
                raise
            return _wait_for_result(reconciler, again, retries=False)
        return [name] if is_touched else []
    if reconciler.touched:
        completion.wait_for_departures(reconciler, wanted)
    for status in map(overview.live_status_of, runs):
        if status.state is State.FAILED:
            left = units.span(changes.retry_in(observe(), wanted, time.time()))
            raise LaunchError(
                f"{name} has failed: {status.reason}\nIt is tried again in {left}; `launch restart {name}` does so now."
            )
        if status.state is State.DEGRADED:
            raise LaunchError(f"{name} is degraded: {status.reason}")
        if status.waiting or status.blocked:
            raise Busy(f"{name} is {status.state}, and waits: {status.phase}")
    return []


def _is_unattended(wanted: Intent) -> bool:
    """Return whether it is an operation, or a return, whose command has gone."""
    with suppress(LaunchError):
        status = wanted.run.read_status()
        is_open = wanted.fallback or (wanted.verb in ("rollback", "restore") and status.state is State.STARTING)
        return bool(is_open and not (status.starter and status.starter.alive and _is_a_command(status.starter.pid)))
    return False


def _is_recovering(runs: list[Run]) -> bool:
    """Nothing serves after a crash. Exit 0 would claim otherwise, whoever has adopted or restarted the run."""
    statuses = list(map(overview.live_status_of, runs))
    if any(status.is_serving and not status.is_unchecked for status in statuses):
        return False
    coming = (status for status in statuses if not (status.has_ended or status.blocked or status.waiting))
    return any(status.is_unchecked or (status.state is State.RESTARTING and status.streak) for status in coming)


def _is_a_command(pid: int) -> bool:
    return processes.environment(pid).get(processes.MARKER) != "reconcile"
