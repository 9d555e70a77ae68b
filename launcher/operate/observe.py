"""Reading the World from the state folder and /proc. Nobody is asked anything, so it may be done under the lock."""

from contextlib import suppress
from dataclasses import replace

from launcher.errors import Busy, LaunchError
from launcher.operate import intent
from launcher.operate.overview import name_of
from launcher.operate.world import Fate, Seen, World
from launcher.records import holds, runs
from launcher.records.runs import Run
from launcher.records.status import Cause, State, Status


def observe() -> World:
    """Outside the lock, a run that is being created looks like an orphan."""
    intents = {found.name: found for found in intent.every()}
    entries = [entry for found in intents.values() for entry in (found, *found.fallback, *found.restores)]
    listed = {Run(run_id) for entry in entries for run_id in entry.runs if run_id}
    seen = {
        run.id: _see(run) for run in sorted({*runs.unfinished(), *listed}, key=lambda run: run.id) if run.dir.exists()
    }
    stored = holds.stored()
    by_hand = {hold.name for hold in stored if hold.stands and not hold.sweep}
    sweep = next((hold for hold in stored if hold.sweep), None)
    return World(
        intents,
        seen,
        damaged=frozenset(intent.damage()) if len(intents) < len(intent.names()) else frozenset(),
        held=frozenset(intents if holds.NODE in by_hand else by_hand),
        set_aside=frozenset(sweep.restore if sweep else ()),
        sweep=sweep.reason if sweep and sweep.stands else "",
    )


def _see(run: Run) -> Seen:
    """A run whose status is damaged counts as live, and in need of a supervisor, until that is known better."""
    seen = Seen(run.id, name_of(run), is_supervised=False)
    is_ahead = False
    with suppress(LaunchError, OSError):
        status = run.read_status()
        supervisor, is_ahead = status.supervisor, status.is_ahead
        seen = replace(
            seen,
            is_live=not status.has_ended,
            fate=_fate(status),
            has_served=bool(status.ready_at),
            is_supervised=status.has_ended or bool(supervisor and supervisor.alive and not supervisor.frozen),
            is_orphan=not (status.has_ended or supervisor or status.processes),
            reason=status.reason,
        )
    with suppress(LaunchError, OSError):
        record = run.read_record()
        seen = replace(
            seen,
            waits_for=tuple(lease for lease in record.replaces if lease not in record.overlaps and not is_ahead),
            is_arm=record.owner is not None,
            is_orphan=seen.is_orphan or (record.owner is not None and not record.owner.alive),
            door_port=record.door_port,
        )
    return seen


def _fate(status: Status) -> Fate | None:
    if not status.has_ended and status.state is not State.STOPPING:
        return None
    if status.state is not State.FAILED and not status.failing:
        return Fate.STOPPED
    if status.is_lost or status.cause is Cause.LOST:
        return Fate.LOST
    return Fate.BUSY if status.code == Busy.code else Fate.FAILED
