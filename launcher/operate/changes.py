"""The intent that each operation stores. Pure."""

from collections.abc import Iterable
from dataclasses import replace

from launcher.operate.intent import TO_START, Intent
from launcher.operate.world import Fate, World

_FIRST_RETRY, _LONGEST_RETRY = 60, 900
_CRON_JITTER = 5  # without this margin, a retry would often miss its minute by a moment


def displacing(world: World, newcomer: Intent, displaced: Iterable[Intent], is_replace: bool = True) -> Intent:
    """A displaced intent that has not been ready itself hands on its own way back."""
    entries: list[Intent] = []
    for old in displaced:
        handed_on = [entry for entry in world.fallback(old) if entry.wanted or any(world.going_on(entry.runs))]
        entries += [replace(entry, id=old.id) if entry.name == old.name else entry for entry in handed_on]
        entries.append(replace(_as_entry(world, old), wanted=_is_worth_a_return(world, old, is_replace)))
    needed = (entry for entry in entries if entry.wanted or any(entry.runs) or entry.name != newcomer.name)
    return replace(newcomer, fallback=tuple(needed))


def _is_worth_a_return(world: World, old: Intent, is_replace: bool) -> bool:
    fates = [world.run(run_id).fate for run_id in old.runs]
    is_in_use = None in fates or (is_replace and any(fate is not Fate.FAILED for fate in fates))
    return old.wanted and is_in_use and world.is_proven(old) and not world.way_back(old)


def _as_entry(world: World, old: Intent) -> Intent:
    """What is still loading is of no use to anybody, and is let go at once."""
    serving = (run_id if world.run(run_id).has_served else TO_START for run_id in world.going_on(old.runs))
    return replace(old, runs=tuple(serving), proven=world.is_proven(old), fallback=(), restores=())


def id_of_return(intent: Intent) -> str:
    return f"{intent.id} back"


def turned_back(world: World, intent: Intent, failure: str, failed_run: str = "") -> Intent:
    """The way back takes the newcomer's place. Replicas that have changed serve until they are changed back."""
    new_id = id_of_return(intent)
    changed = [replace(_as_entry(world, intent), wanted=False, id=new_id)]
    changed += [
        replace(entry, id=new_id) if entry.name == intent.name else entry
        for entry in world.fallback(intent)
        if not entry.wanted and any(entry.runs)
    ]
    restored, returning = [], {entry.name for entry in world.way_back(intent)}
    for entry in world.way_back(intent):
        may_displace = (other for other in changed if other.name not in returning - {entry.name})
        behind_its_door = tuple(other for other in may_displace if other.door_port == entry.door_port != 0)
        restored.append(replace(_resumed(world, entry), fallback=behind_its_door))
    own = next((entry for entry in restored if entry.name == intent.name), None)
    own = own or replace(_stopped(intent), replaced_by=restored[0].name)
    others = tuple(entry for entry in restored if entry.name != intent.name)
    return replace(own, id=new_id, restores=others, stop_reason="rolled back", failure=failure, failed_run=failed_run)


def _resumed(world: World, entry: Intent) -> Intent:
    return replace(entry, runs=world.going_on(entry.runs), verb="rollback", replaced_by="", stop_now=False, losses=0)


def _stopped(intent: Intent) -> Intent:
    return replace(intent, wanted=False, runs=(), fallback=(), restores=(), replaced_by="", failure="", failed_run="")


def stopped(world: World, intent: Intent, new_id: str, reason: str, now: bool = False) -> Intent:
    """Another name that it was about to displace, and that still serves whole, is left serving."""
    spared = tuple(
        _resumed(world, entry)
        for entry in world.way_back(intent)
        if entry.name != intent.name and all(world.going_on(entry.runs))
    )
    return replace(_stopped(intent), id=new_id, restores=spared, stop_reason=reason, stop_now=now)


def retry_in(world: World, intent: Intent, clock: float) -> float:
    """The seconds until a failed run is tried again: 1, 2, 4 … 15 minutes after the last try."""
    pause = min(_LONGEST_RETRY, _FIRST_RETRY << min(10, max(0, _retries(world, intent) - 1)))
    waited = clock - intent.retried_at
    return pause - waited if 0 <= waited < pause - _CRON_JITTER else 0  # the clock may have been set back


def _retries(world: World, intent: Intent) -> int:
    failed = [run for run in map(world.run, intent.runs) if run.fate is Fate.FAILED]
    return 0 if any(run.has_served for run in failed) else intent.retries


def revived(world: World, intent: Intent, verb: str, clock: float | None = None) -> Intent:
    """With its ended replicas to be started again. Given the `clock`, one that failed is retried only now and then."""
    if not intent.wanted or world.way_back(intent):
        return intent
    may_retry = clock is None or not retry_in(world, intent, clock)
    fates = [world.run(run_id).fate for run_id in intent.runs]
    runs = tuple(
        run_id if fate is None or (fate is Fate.FAILED and not may_retry) else TO_START
        for run_id, fate in zip(intent.runs, fates, strict=True)
    )
    if runs == intent.runs:
        return intent
    if clock is not None and may_retry and Fate.FAILED in fates:
        intent = replace(intent, retried_at=clock, retries=_retries(world, intent) + 1)
    return replace(intent, runs=runs, verb=verb, proven=world.is_proven(intent))
