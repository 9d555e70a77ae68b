"""The intent that each operation stores. Pure."""

from collections.abc import Iterable
from dataclasses import replace

from launcher.operate.snapshot import Outcome, Snapshot
from launcher.state.intent import TO_START, Intent

_FIRST_RETRY, _LONGEST_RETRY = 60, 900
_CRON_JITTER = 5  # Without this margin, a retry would often miss its minute by a moment.


def displacing(snapshot: Snapshot, candidate: Intent, displaced: Iterable[Intent], is_replace: bool = True) -> Intent:
    """A displaced intent that has not been ready itself hands on its own fallback."""
    entries: list[Intent] = []
    for old in displaced:
        handed_on = [
            entry for entry in snapshot.displaced(old) if entry.wanted or any(snapshot.still_running(entry.runs))
        ]
        entries += [replace(entry, id=old.id) if entry.name == old.name else entry for entry in handed_on]
        entries.append(replace(_as_entry(snapshot, old), wanted=_is_worth_restoring(snapshot, old, is_replace)))
    needed = (entry for entry in entries if entry.wanted or any(entry.runs) or entry.name != candidate.name)
    return replace(candidate, fallback=tuple(needed))


def _is_worth_restoring(snapshot: Snapshot, old: Intent, is_replace: bool) -> bool:
    outcomes = [snapshot.run(run_id).outcome for run_id in old.runs]
    is_in_use = None in outcomes or (is_replace and any(outcome is not Outcome.FAILED for outcome in outcomes))
    return old.wanted and is_in_use and snapshot.is_proven(old) and not snapshot.fallbacks(old)


def _as_entry(snapshot: Snapshot, old: Intent) -> Intent:
    """What is still loading is of no use to anybody, and is let go at once."""
    serving = (run_id if snapshot.run(run_id).has_served else TO_START for run_id in snapshot.still_running(old.runs))
    return replace(old, runs=tuple(serving), proven=snapshot.is_proven(old), fallback=(), restores=(), probation=None)


def concluded(snapshot: Snapshot, intent: Intent) -> Intent:
    """Every replica serves, so what it displaced may go. A probation begins, and remembers that."""
    fallback = tuple(replace(entry, runs=(TO_START,) * len(entry.runs)) for entry in snapshot.fallbacks(intent))
    probation = intent.probation
    if probation:
        probation = replace(probation, until=snapshot.now + probation.seconds, fallback=fallback)
    return replace(intent, fallback=(), proven=True, losses=0, probation=probation)


def reopened(intent: Intent) -> Intent:
    """Return a change on probation as it was before it concluded, with its fallback."""
    return replace(intent, fallback=intent.probation.fallback) if intent.probation and not intent.fallback else intent


def rollback_id(intent: Intent) -> str:
    return f"{intent.id} back"


def rolled_back(snapshot: Snapshot, intent: Intent, failure: str, failed_run: str = "") -> Intent:
    """The fallback takes the candidate's place. Replicas that have changed serve until they are changed back."""
    new_id = rollback_id(intent)
    changed = [replace(_as_entry(snapshot, intent), wanted=False, id=new_id)]
    changed += [
        replace(entry, id=new_id) if entry.name == intent.name else entry
        for entry in snapshot.displaced(intent)
        if not entry.wanted and any(entry.runs)
    ]
    restored, returning = [], {entry.name for entry in snapshot.fallbacks(intent)}
    for entry in snapshot.fallbacks(intent):
        may_displace = (other for other in changed if other.name not in returning - {entry.name})
        behind_its_door = tuple(other for other in may_displace if other.door_port == entry.door_port != 0)
        restored.append(replace(_resumed(snapshot, entry), fallback=behind_its_door))
    own = next((entry for entry in restored if entry.name == intent.name), None)
    own = own or replace(_stopped(intent), replaced_by=restored[0].name)
    others = tuple(entry for entry in restored if entry.name != intent.name)
    return replace(own, id=new_id, restores=others, stop_reason="rolled back", failure=failure, failed_run=failed_run)


def _resumed(snapshot: Snapshot, entry: Intent) -> Intent:
    return replace(
        entry, runs=snapshot.still_running(entry.runs), verb="rollback", replaced_by="", stop_now=False, losses=0
    )


def _stopped(intent: Intent) -> Intent:
    ended = replace(intent, wanted=False, runs=(), fallback=(), restores=(), probation=None)
    return replace(ended, replaced_by="", failure="", failed_run="")


def stopped(snapshot: Snapshot, intent: Intent, new_id: str, reason: str, now: bool = False) -> Intent:
    """Another name that it was about to displace, and that still serves whole, is left serving."""
    spared = tuple(
        _resumed(snapshot, entry)
        for entry in snapshot.fallbacks(intent)
        if entry.name != intent.name and all(snapshot.still_running(entry.runs))
    )
    return replace(_stopped(intent), id=new_id, restores=spared, stop_reason=reason, stop_now=now)


def retry_in(snapshot: Snapshot, intent: Intent, clock: float) -> float:
    """Return the seconds until a failed run is tried again: 1, 2, 4 … 15 minutes after the last try."""
    pause = min(_LONGEST_RETRY, _FIRST_RETRY << min(10, max(0, _retries(snapshot, intent) - 1)))
    waited = clock - intent.retried_at
    return pause - waited if 0 <= waited < pause - _CRON_JITTER else 0  # The clock may have been set back.


def _retries(snapshot: Snapshot, intent: Intent) -> int:
    failed = [run for run in map(snapshot.run, intent.runs) if run.outcome is Outcome.FAILED]
    return 0 if any(run.has_served for run in failed) else intent.retries


def revived(snapshot: Snapshot, intent: Intent, verb: str, clock: float | None = None) -> Intent:
    """Return the intent with its ended replicas to be started again.

    Given the `clock`, one that failed is retried only now and then.
    """
    if not intent.wanted or snapshot.fallbacks(intent):
        return intent
    may_retry = clock is None or not retry_in(snapshot, intent, clock)
    outcomes = [snapshot.run(run_id).outcome for run_id in intent.runs]
    runs = tuple(
        run_id if outcome is None or (outcome is Outcome.FAILED and not may_retry) else TO_START
        for run_id, outcome in zip(intent.runs, outcomes, strict=True)
    )
    if runs == intent.runs:
        return intent
    if clock is not None and may_retry and Outcome.FAILED in outcomes:
        intent = replace(intent, retried_at=clock, retries=_retries(snapshot, intent) + 1)
    return replace(intent, runs=runs, verb=verb, proven=snapshot.is_proven(intent))
