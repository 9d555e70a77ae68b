"""Putting the last good Plan back in a run's place."""

from contextlib import suppress
from dataclasses import replace

from launcher.errors import LaunchError, combined
from launcher.operate import completion, intent, up
from launcher.operate.intent import TO_START, Intent
from launcher.operate.reconcile import Reconciler
from launcher.operate.request import Request
from launcher.plan import pins
from launcher.records import runs
from launcher.records.runs import Run


def rollback(reconciler: Reconciler, run: Run, wait: bool = True, deep: bool = True) -> list[str]:
    """Returns the names that come back."""
    name = run.plan.name
    world = reconciler.run([name], starts=False)
    current = world.intents.get(name)
    way_back = world.way_back(current) if current else []
    if current and way_back and reconciler.turn_back(name, current.id, "rolled back"):
        reconciler.say(f"This gives up the start of {name}.")
        reconciler.run([name])
        problems = completion.bring_back(reconciler, current)[1] if wait else []
        if problems:
            raise LaunchError("\n".join(problems))
        return [entry.name for entry in way_back]
    if not (found := targets(run)):
        raise LaunchError(f"No earlier Plan came up under the name or port of {name}. See `launch runs`.")
    first, *others = sorted(found, key=lambda old: old.plan.name != name)
    for old in found:
        reconciler.say(f"Bringing back {old.plan.name} (the Plan of run {old.id}).")
    if run.read_record().verb == "rollback" and {old.id for old in found} & set(run.read_record().previous):
        reconciler.say("note: that is what the last rollback gave up. For an older Plan: launch replay RUN --replace")
    request, *_ = (Request.again(old, "rollback") for old in (first, *others))
    restores = tuple(_returning(old, world.intents.get(old.plan.name)) for old in others)
    options = up.Options(displace=True, anywhere=True, deep=deep, instead_of=name, restores=restores)
    up.begin(reconciler, request, options)
    errors = []
    for old in found:
        try:
            if wait and (wanted := intent.of(old.plan.name)):
                completion.complete(reconciler, wanted)
        except LaunchError as error:
            errors.append(error)
    if errors:
        raise combined(errors)
    return [old.plan.name for old in found]


def _returning(old: Run, stored: Intent | None) -> Intent:
    if stored and stored.wanted:
        return stored
    setup, door_port = old.setup, old.read_record().door_port
    fresh = Intent(setup.name, old.id, root=setup.source.root, id=stored.id if stored else old.id, verb="rollback")
    return replace(fresh, runs=(TO_START,) * setup.replicas, door_port=door_port, proven=True)


def targets(run: Run) -> list[Run]:
    """The good runs that this one displaced, else the last good one with another Plan under its name or port."""
    record, setup, has_served = run.read_record(), run.setup, bool(run.read_status().ready_at)

    def is_other(old: Run) -> bool:
        is_same_plan = old.setup.name == setup.name and old.setup.essence() == setup.essence()
        return not is_same_plan or bool(pins.changes(old.setup, setup))

    def is_good(old: Run, or_same: bool = False) -> bool:
        with suppress(LaunchError, OSError):
            has_been_up = old.id in record.previous or old.read_status().ready_at
            return bool(has_been_up and not old.read_record().owner and (or_same or is_other(old)))
        return False

    displaced = [old for old in map(Run, record.previous or record.replaces) if is_good(old, or_same=not has_served)]
    if displaced:
        return list({old.plan.name: old for old in displaced}.values())
    for old, _ in runs.newest_first():
        if old.id < run.id and is_good(old) and (old.setup.name == setup.name or old.setup.port == setup.port != 0):
            return [old]
    return []
