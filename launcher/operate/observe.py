"""Reading the Snapshot from the state folder and /proc. Nobody is asked anything, so it may be done under the lock."""

import time
from contextlib import suppress
from dataclasses import replace

from launcher.errors import Busy, LaunchError
from launcher.operate.overview import name_of
from launcher.operate.snapshot import ObservedRun, Outcome, Snapshot
from launcher.state import holds, intent, runs
from launcher.state.runs import Run
from launcher.state.status import Cause, State, Status
from launcher.verify.probation import Tally


def observe() -> Snapshot:
    """Outside the lock, a run that is being created looks like an orphan."""
    intents = {found.name: found for found in intent.every()}
    entries = [entry for found in intents.values() for entry in (found, *found.fallback, *found.restores)]
    listed = {Run(run_id) for entry in entries for run_id in entry.runs if run_id}
    seen = {
        run.id: _observe_run(run)
        for run in sorted({*runs.unfinished(), *listed}, key=lambda run: run.id)
        if run.dir.exists()
    }
    stored = holds.stored()
    by_hand = {hold.name for hold in stored if hold.stands and not hold.sweep}
    sweep = next((hold for hold in stored if hold.sweep), None)
    return Snapshot(
        intents,
        seen,
        damaged=frozenset(intent.damage()) if len(intents) < len(intent.names()) else frozenset(),
        held=frozenset(intents if holds.NODE in by_hand else by_hand),
        set_aside=frozenset(sweep.restore if sweep else ()),
        sweep=sweep.reason if sweep and sweep.stands else "",
        now=time.time(),
    )


def _observe_run(run: Run) -> ObservedRun:
    """A run whose status is damaged counts as live, and in need of a supervisor, until that is known better."""
    seen = ObservedRun(run.id, name_of(run), is_supervised=False)
    is_prewarming = False
    with suppress(LaunchError, OSError):
        status = run.read_status()
        supervisor, is_prewarming = status.supervisor, status.is_prewarming
        seen = replace(
            seen,
            is_live=not status.has_ended,
            outcome=_outcome(status),
            has_served=bool(status.ready_at),
            is_supervised=status.has_ended or bool(supervisor and supervisor.alive and not supervisor.frozen),
            is_orphan=not (status.has_ended or supervisor or status.processes),
            reason=status.reason,
            tally=Tally.of(status),
        )
    with suppress(LaunchError, OSError):
        record = run.read_record()
        seen = replace(
            seen,
            waits_for=tuple(lease for lease in record.replaces if lease not in record.overlaps and not is_prewarming),
            is_arm=record.owner is not None,
            is_orphan=seen.is_orphan or (record.owner is not None and not record.owner.alive),
            door_port=record.door_port,
        )
    return seen


def _outcome(status: Status) -> Outcome | None:
    if not status.has_ended and status.state is not State.STOPPING:
        return None
    if status.state is not State.FAILED and not status.failing:
        return Outcome.STOPPED
    if status.is_lost or status.cause is Cause.LOST:
        return Outcome.LOST
    return Outcome.BUSY if status.code == Busy.code else Outcome.FAILED
