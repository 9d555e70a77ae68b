"""From the stored intents and what is live to the next step. Pure, so that anybody can finish what another began.

No step depends on who takes it, and the state after each is one that this function can go on from.
"""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace

from launcher.operate import changes
from launcher.operate.intent import TO_START, Intent
from launcher.operate.world import Fate, World

_LOSSES_TO_TURN_BACK = 2  # a newcomer may be what takes the machine down


@dataclass(frozen=True)
class Save:
    intent: Intent


@dataclass(frozen=True)
class TurnBack(Save):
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


Step = Save | Adopt | Stop | Start


def next_step(world: World, names: Iterable[str], tried: Container[Step] = ()) -> Step | None:
    """For these names and those in one operation with them. What has been `tried` does not hold up the rest."""
    return next((step for step in due(world, names) if isinstance(step, Save) or step not in tried), None)


def due(world: World, names: Iterable[str]) -> Iterator[Step]:
    """Writes come first: whatever follows one is due only once it has been made."""
    names = world.related(names)
    for intent in world.intents.values():
        if intent.name in names and intent.restores:
            yield _restore(world, intent)
    intents = [intent for intent in world.in_force if intent.name in names]
    for rule in (_withdraw_displaced, _conclude, _set_aside, _let_go):
        for intent in intents:
            if step := rule(world, intent):
                yield step
    live = [run for run in world.runs.values() if run.is_live and run.name in names]
    yield from (Adopt(run.name, run.id) for run in live if not run.is_supervised)
    for run in live:
        if run.goes_on and world.is_unwanted(run):
            told = world.intents.get(run.name)
            reason = told.stop_reason if told else "its sweep has gone"
            yield Stop(run.name, run.id, reason or "no longer wanted", told.stop_now if told else True)
    for intent in intents:
        if not world.is_paused(intent) and all(world.run(id_).is_supervised for id_ in intent.runs):
            yield from _starts(world, intent)


def _restore(world: World, intent: Intent) -> Save:
    for entry in filter(world.counts, intent.restores):
        return Save(replace(entry, id=f"{intent.id} restored"))
    return Save(replace(intent, restores=()))


def _withdraw_displaced(world: World, intent: Intent) -> Save | None:
    for entry in world.fallback(intent):
        own = world.intents.get(entry.name)
        if entry.name != intent.name and (not own or own.wanted or own.replaced_by != intent.name):
            gone = replace(own or entry, wanted=False, runs=(), fallback=(), replaced_by=intent.name)
            return Save(replace(gone, stop_reason=intent.stop_reason, stop_now=intent.stop_now))
    return None


def _conclude(world: World, intent: Intent) -> Save | None:
    if not intent.fallback:
        return None
    runs = [world.run(run_id) for run_id in intent.runs]
    if all(run.has_served for run in runs):
        return Save(replace(intent, fallback=(), proven=True, losses=0))
    if not world.way_back(intent):
        return None if world.kept(intent) else Save(replace(intent, fallback=()))
    ended = [run for run in runs if run.fate]
    failed = [run for run in ended if run.fate is not Fate.LOST]
    if failed or (ended and intent.losses + 1 >= _LOSSES_TO_TURN_BACK):
        culprit = (failed or ended)[0]
        return TurnBack(changes.turned_back(world, intent, culprit.reason, culprit.id))
    if ended and all(run.is_supervised for run in runs):
        return Save(replace(intent, runs=world.going_on(intent.runs), losses=intent.losses + 1))
    return None


def _set_aside(world: World, intent: Intent) -> Save | None:
    if intent.run_id not in world.set_aside or not (world.sweep or not any(world.going_on(intent.runs))):
        return None
    if intent.verb == "restore" and not any(intent.runs):
        return None
    aside = replace(intent, runs=(TO_START,) * len(intent.runs), fallback=(), proven=world.is_proven(intent))
    return Save(replace(aside, verb="restore", stop_reason=f"stopped for {world.sweep or 'a sweep'}", stop_now=False))


def _let_go(world: World, intent: Intent) -> Save | None:
    """Of what a newcomer waits for, or has taken over from. Once no intent lists a run, none ever does again."""
    done = set()
    for replica, run in enumerate(map(world.run, intent.runs)):
        if run.goes_on and run.is_supervised:
            done |= {*run.waits_for, *(world.predecessors(intent, replica) if run.has_served else ())}
    if not (done := done & set(world.kept(intent))):
        return None
    fallback = (
        replace(entry, runs=tuple(TO_START if run_id in done else run_id for run_id in entry.runs))
        for entry in intent.fallback
    )
    return Save(replace(intent, fallback=tuple(fallback)))


def _starts(world: World, intent: Intent) -> Iterator[Start]:
    """Replicas that take another's place go one at a time; the rest start side by side."""
    for replica, run_id in enumerate(intent.runs):
        has_turn = all(world.run(earlier).has_served for earlier in intent.runs[:replica])
        if run_id == TO_START and (has_turn or not world.predecessors(intent, replica)):
            yield Start(intent.name, intent.id, replica)


def doors_wanted(world: World) -> dict[int, Intent]:
    """A door stays while its name is wanted, unless the first start has failed."""
    wanted = {}
    for intent in world.in_force:
        has_hope = intent.proven or any(run.has_served or not run.fate for run in map(world.run, intent.runs))
        if intent.door_port and has_hope:
            wanted[intent.door_port] = intent
    return wanted
