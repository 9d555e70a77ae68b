"""From the stored intents and what is live to the next step. Pure, so that anybody can finish what another began.

No step depends on who takes it, and the state after each is one that this function can go on from.
"""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace

from launcher.operate import changes
from launcher.operate.snapshot import Outcome, Snapshot
from launcher.state.intent import TO_START, Intent

_LOSSES_TO_ROLL_BACK = 2  # A candidate may be what takes the machine down.


@dataclass(frozen=True)
class Save:
    intent: Intent


@dataclass(frozen=True)
class RollBack(Save):
    pass


@dataclass(frozen=True)
class Adopt:
    name: str
    run_id: str


@dataclass(frozen=True)
class Stop:
    name: str
    run_id: str
    reason: str
    now: bool


@dataclass(frozen=True)
class Start:
    name: str
    intent_id: str
    replica: int


@dataclass(frozen=True)
class TakeBack:
    """A probation has failed. It has reserved nothing, so whoever takes this step first asks whether there is room."""

    name: str
    intent_id: str
    why: str
    run_id: str


Step = Save | Adopt | Stop | Start | TakeBack


def next_step(
    snapshot: Snapshot, names: Iterable[str], tried: Container[Step] = (), starts: bool = True
) -> Step | None:
    """Choose a step for these names and those in one operation with them. A `tried` step does not block the rest."""
    allowed = (step for step in due(snapshot, names) if starts or not isinstance(step, Start))
    return next((step for step in allowed if isinstance(step, Save) or step not in tried), None)


def due(snapshot: Snapshot, names: Iterable[str]) -> Iterator[Step]:
    """Writes come first: whatever follows one is due only once it has been made."""
    names = snapshot.related(names)
    for intent in snapshot.intents.values():
        if intent.name in names and intent.restores:
            yield _restore(snapshot, intent)
    intents = [intent for intent in snapshot.in_force if intent.name in names]
    for rule in (_withdraw_displaced, _conclude, _end_probation, _set_aside, _release_predecessors):
        for intent in intents:
            if step := rule(snapshot, intent):
                yield step
    for intent in intents:
        if not intent.fallback and (breach := snapshot.breach(intent)):
            yield TakeBack(intent.name, intent.id, *breach)
    live = [run for run in snapshot.runs.values() if run.is_live and run.name in names]
    yield from (Adopt(run.name, run.id) for run in live if not run.is_supervised)
    for run in live:
        if run.is_running and snapshot.is_unwanted(run):
            told = snapshot.intents.get(run.name)
            reason = told.stop_reason if told else "its sweep has gone"
            yield Stop(run.name, run.id, reason or "no longer wanted", told.stop_now if told else True)
    for intent in intents:
        if not snapshot.is_paused(intent) and all(snapshot.run(id_).is_supervised for id_ in intent.runs):
            yield from _starts(snapshot, intent)


def _restore(snapshot: Snapshot, intent: Intent) -> Save:
    for entry in filter(snapshot.counts, intent.restores):
        return Save(replace(entry, id=f"{intent.id} restored"))
    return Save(replace(intent, restores=()))


def _withdraw_displaced(snapshot: Snapshot, intent: Intent) -> Save | None:
    for entry in snapshot.displaced(intent):
        own = snapshot.intents.get(entry.name)
        if entry.name != intent.name and (not own or own.wanted or own.replaced_by != intent.name):
            gone = replace(own or entry, wanted=False, runs=(), fallback=(), replaced_by=intent.name)
            return Save(replace(gone, stop_reason=intent.stop_reason, stop_now=intent.stop_now))
    return None


def _conclude(snapshot: Snapshot, intent: Intent) -> Save | None:
    if not intent.fallback:
        return None
    runs = [snapshot.run(run_id) for run_id in intent.runs]
    if all(run.has_served for run in runs):
        return Save(changes.concluded(snapshot, intent))
    if not snapshot.fallbacks(intent):
        return None if snapshot.kept(intent) else Save(replace(intent, fallback=()))
    if breach := snapshot.breach(intent):  # The first replicas have clients while the last are still to change.
        return RollBack(changes.rolled_back(snapshot, intent, *breach))
    ended = [run for run in runs if run.outcome]
    failed = [run for run in ended if run.outcome is not Outcome.LOST]
    if failed or (ended and intent.losses + 1 >= _LOSSES_TO_ROLL_BACK):
        culprit = (failed or ended)[0]
        return RollBack(changes.rolled_back(snapshot, intent, culprit.reason, culprit.id))
    if ended and all(run.is_supervised for run in runs):
        return Save(replace(intent, runs=snapshot.still_running(intent.runs), losses=intent.losses + 1))
    return None


def _end_probation(snapshot: Snapshot, intent: Intent) -> Save | None:
    """A hold or a sweep ends it too, as does an operation on the name that it would bring back."""
    if not intent.probation or intent.fallback:
        return None
    is_disturbed = intent.name in snapshot.held or intent.run_id in snapshot.set_aside
    if intent.probation.is_running(snapshot.now) and snapshot.fallbacks(changes.reopened(intent)) and not is_disturbed:
        return None
    return Save(replace(intent, probation=None))


def _set_aside(snapshot: Snapshot, intent: Intent) -> Save | None:
    if intent.run_id not in snapshot.set_aside or not (snapshot.sweep or not any(snapshot.still_running(intent.runs))):
        return None
    if intent.verb == "restore" and not any(intent.runs):
        return None
    aside = replace(intent, runs=(TO_START,) * len(intent.runs), fallback=(), proven=snapshot.is_proven(intent))
    why = f"stopped for {snapshot.sweep or 'a sweep'}"
    return Save(replace(aside, verb="restore", stop_reason=why, stop_now=False, probation=None))


def _release_predecessors(snapshot: Snapshot, intent: Intent) -> Save | None:
    """Let go of what a candidate waits for, or has taken over from.

    Once no intent lists a run, none ever does again.
    """
    done = set()
    for replica, run in enumerate(map(snapshot.run, intent.runs)):
        if run.is_running and run.is_supervised:
            done |= {*run.waits_for, *(snapshot.predecessors(intent, replica) if run.has_served else ())}
    if not (done := done & set(snapshot.kept(intent))):
        return None
    fallback = (
        replace(entry, runs=tuple(TO_START if run_id in done else run_id for run_id in entry.runs))
        for entry in intent.fallback
    )
    return Save(replace(intent, fallback=tuple(fallback)))


def _starts(snapshot: Snapshot, intent: Intent) -> Iterator[Start]:
    """Replicas that take another's place go one at a time. The rest start side by side, once the first has passed."""
    is_undecided = bool(snapshot.kept(intent)) and not any(snapshot.run(run_id).has_served for run_id in intent.runs)
    for replica, run_id in enumerate(intent.runs):
        has_turn = all(snapshot.run(earlier).has_served for earlier in intent.runs[:replica])
        if run_id == TO_START and (has_turn or not (is_undecided or snapshot.predecessors(intent, replica))):
            yield Start(intent.name, intent.id, replica)


def doors_wanted(snapshot: Snapshot) -> dict[int, Intent]:
    """A door stays while its name is wanted, unless the first start has failed."""
    wanted = {}
    for intent in snapshot.in_force:
        has_hope = intent.proven or any(run.has_served or not run.outcome for run in map(snapshot.run, intent.runs))
        if intent.door_port and has_hope:
            wanted[intent.door_port] = intent
    return wanted
