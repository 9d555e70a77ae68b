"""Putting the last good Plan back in a run's place."""

from dataclasses import replace

from launcher.errors import LaunchError, combined
from launcher.lifecycle.request import Request
from launcher.operate import completion, displacement, up
from launcher.operate.reconcile import Reconciler
from launcher.state import intent
from launcher.state.history import mark_rolled_back, rollback_targets
from launcher.state.intent import TO_START, Intent
from launcher.state.runs import Run


def rollback(reconciler: Reconciler, run: Run, wait: bool = True, deep: bool = True) -> list[str]:
    """Returns the names that come back."""
    name = run.plan.name
    snapshot = reconciler.run([name], starts=False)
    current = snapshot.intents.get(name)
    fallbacks = snapshot.fallbacks(current) if current else []
    if current and fallbacks and reconciler.roll_back(name, current.id, "rolled back"):
        reconciler.say(f"This gives up the start of {name}.")
        reconciler.run([name])
        problems = completion.bring_back(reconciler, current)[1] if wait else []
        if problems:
            raise LaunchError("\n".join(problems))
        return [entry.name for entry in fallbacks]
    if not (found := rollback_targets(run, reconciler.say)):
        raise LaunchError(
            f"No earlier good Plan has run under the name or port of {name}. See `launch runs`, and `launch replay`."
        )
    first, *others = sorted(found, key=lambda old: old.plan.name != name)
    for old in found:
        reconciler.say(f"Bringing back {old.plan.name} (the Plan of run {old.id}).")
    request, *_ = (Request.again(old, "rollback") for old in (first, *others))
    restores = tuple(_returning(old, snapshot.intents.get(old.plan.name)) for old in others)
    options = displacement.Options(displace=True, anywhere=True, deep=deep, instead_of=name, restores=restores)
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
    if run.read_status().ready_at:
        mark_rolled_back(map(Run, filter(None, current.runs if current and run.id in current.runs else [run.id])), "")
    return [old.plan.name for old in found]


def _returning(old: Run, stored: Intent | None) -> Intent:
    if stored and stored.wanted:
        return stored
    setup, door_port = old.setup, old.read_record().door_port
    fresh = Intent(setup.name, old.id, root=setup.source.root, id=stored.id if stored else old.id, verb="rollback")
    return replace(fresh, runs=(TO_START,) * setup.replicas, door_port=door_port, proven=True)
