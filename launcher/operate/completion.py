"""Seeing an operation through: waiting for its runs, and for what comes back if it fails."""

import time
from contextlib import suppress

from launcher.door import control as door
from launcher.errors import Busy, LaunchError
from launcher.lifecycle import adoption, waiting
from launcher.operate import changes
from launcher.operate.reconcile import Reconciler
from launcher.operate.snapshot import Snapshot
from launcher.state import diff, intent, runs
from launcher.state.intent import Intent
from launcher.state.runs import Run
from launcher.state.status import Cause, State, Status
from launcher.verify import results, terms, wording


class StartFailed(LaunchError):
    """`restored` are the names that were brought back, and serve."""

    def __init__(self, message: str, code: int = 1, restored: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.code, self.restored = code, restored


def explain_end(run: Run, status: Status) -> StartFailed:
    """Return the cause, the advice, the settings that bear on it, and the log."""
    if status.cause is Cause.REFUSED:
        return _refusal(run, status)
    settings = run.read_record().settings or {}
    keys = [key for named in status.keys for key in (named, f"FLAG_{named}") if key in settings]
    lines = [f"{status.name} {'failed' if status.state is State.FAILED else 'did not come up'}: {status.reason}"]
    lines += filter(None, [status.advice])
    lines += (f"{settings[key]['where']}: {key}={settings[key]['value']}" for key in keys)
    if status.advice and status.keys and not keys:
        lines.append(f"Try setting {status.keys[0]}.")
    if status.state is State.FAILED and status.ended_in == wording.PHASE:
        lines.append("It had given a token, and ended during the checks. --no-verify starts it without them.")
    lines.append(f"Log: {status.log or run.dir}")
    return StartFailed("\n  ".join(lines), Busy.code if status.code == Busy.code else 1)


def _refusal(run: Run, status: Status) -> StartFailed:
    lines = [f"{status.name} is refused: {status.reason}"]
    if found := results.stored(status):
        lines += wording.evidence(found)
    with suppress(LaunchError, OSError):  # The predecessor's record may have been pruned.
        if (baseline := terms.recorded(run).baseline) and (changed := _changes_since(Run(baseline.run_id), run)):
            lines += [f"Changed since run {baseline.run_id}:", *(f"  {line}" for line in changed)]
    return StartFailed("\n  ".join([*lines, *filter(None, [status.advice]), wording.WAY_PAST]))


def _changes_since(old: Run, new: Run) -> list[str]:
    lines = diff.in_words(old.setup, old.read_record().settings, new.setup, new.read_record().settings)
    was, now = old.read_record().engine, new.read_record().engine
    if was.get("fingerprint") != now.get("fingerprint"):
        lines.append(f"the installed engine: {was.get('version')} -> {now.get('version')}")
    return lines


def require_serving(run: Run, status: Status) -> None:
    if status.waiting and not status.is_serving:
        raise Busy(f"{status.name} is {status.state}, and waits: {status.phase}")
    if not status.is_serving:
        raise explain_end(run, status)


def complete(reconciler: Reconciler, wanted: Intent) -> None:
    """Returns once every replica serves and what it displaced has gone."""
    name, up = wanted.name, set[str]()
    last = wanted.run

    def progress(status: Status) -> None:
        reconciler.progress(status)
        if wanted.door_port and not door.view(wanted.door_port):  # Its port may have come free since.
            reconciler.run([name])

    while True:
        snapshot = reconciler.run([name])
        current = snapshot.intents.get(name)
        if not current or current.id != wanted.id or not current.wanted:
            raise _not_completed(reconciler, wanted, current, last)
        if not (pending := [run_id for run_id in current.runs if run_id not in up]):
            break
        if run_id := next(filter(None, pending), None):
            status = waiting.until_up(last := Run(run_id), progress)
            if status.is_serving:
                up.add(run_id)
            elif status.waiting or _is_final(reconciler, current, run_id):
                require_serving(last, status)
        elif name in reconciler.problems:
            raise reconciler.problems[name]
        elif snapshot.is_paused(current):
            raise Busy(f"{name} is not started while it is held. See `launch status`.")
        else:
            time.sleep(0.02)
    _wait_for_departed(reconciler, snapshot, name)
    if (current := intent.of(name)) and current.id == changes.rollback_id(wanted):  # A drain can outlast a probation.
        raise _not_completed(reconciler, wanted, current, last)
    if name in reconciler.problems:
        raise reconciler.problems[name]


def _is_final(reconciler: Reconciler, wanted: Intent, run_id: str) -> bool:
    """Return whether nothing follows from this run's end."""
    current = reconciler.run([wanted.name]).intents.get(wanted.name)
    return current is not None and current.id == wanted.id and run_id in current.runs


def wait_for_departures(reconciler: Reconciler, wanted: Intent) -> None:
    _wait_for_departed(reconciler, reconciler.run([wanted.name]), wanted.name)


def _wait_for_departed(reconciler: Reconciler, snapshot: Snapshot, name: str) -> None:
    """Behind a door, the runs that have been taken over from drain after their successors serve."""
    names = snapshot.related([name])
    leaving = [run for run in snapshot.runs.values() if run.is_live and run.name in names and snapshot.is_unwanted(run)]
    for run in leaving:
        with suppress(waiting.StillStopping):
            waiting.until_ended(Run(run.id), reconciler.progress)
    if leaving:
        reconciler.run([name])


def _not_completed(reconciler: Reconciler, wanted: Intent, current: Intent | None, last: Run) -> StartFailed:
    """Return why the operation's intent is no longer in force. After a rollback, wait for what comes back."""
    if not current or current.id != changes.rollback_id(wanted):
        return _explain_once_settled(reconciler, last)
    if not current.failed_run:
        failure = f"{wanted.name} did not come up: {current.failure}"
    elif Run(current.failed_run).read_status().ready_at:
        failure = f"{wanted.name} failed under traffic: {current.failure}\n  {wording.WAY_PAST}"
    else:
        failure = str(_explain_once_settled(reconciler, Run(current.failed_run)))
    restored, problems = bring_back(reconciler, wanted)
    return StartFailed("\n".join([failure, *problems]), 1, restored)


def _explain_once_settled(reconciler: Reconciler, run: Run) -> StartFailed:
    return explain_end(run, waiting.wait(run, lambda status: status.is_serving or status.waiting, reconciler.progress))


def bring_back(reconciler: Reconciler, wanted: Intent) -> tuple[tuple[str, ...], list[str]]:
    """Wait for what an operation had displaced. Returns the names that serve, and what kept the others down."""
    restored, problems = [], []
    for entry in (entry for entry in wanted.fallback if entry.wanted):
        if (back := intent.of(entry.name)) and back.wanted:
            verb = "Keeping" if back.runs == entry.runs and all(back.runs) else "Bringing back"
            reconciler.say(f"{verb} {entry.name} (the Plan of run {entry.run_id}).")
            try:
                complete(reconciler, back)
                restored.append(entry.name)
            except LaunchError as error:
                problems.append(f"{entry.name} is not back: {error}")
    return tuple(restored), problems


def cancel(reconciler: Reconciler, name: str, intent_id: str, even_if_up: bool = False) -> None:
    """Undo an operation that was interrupted. A second interruption skips the drain."""
    with intent.lock():
        snapshot = reconciler.settle([name])
        if not (current := snapshot.intents.get(name)) or current.id != intent_id:
            return
        if snapshot.fallbacks(current):
            changes.rolled_back(snapshot, current, "interrupted").write()
        elif even_if_up or not all(snapshot.run(run_id).has_served for run_id in current.runs):
            changes.stopped(snapshot, current, runs.new_id(), "interrupted").write()
    try:
        wait_for_departures(reconciler, current)
    except KeyboardInterrupt:
        for run_id in set(filter(None, current.runs)) - set(reconciler.run([name]).owners):
            adoption.tell(Run(run_id), "stop", now=True, why="interrupted")
        wait_for_departures(reconciler, current)
    for problem in bring_back(reconciler, current)[1]:
        reconciler.say(problem)
