"""`--foreground`: one process that stands for a service, through every run that serves in its place."""

import time
from contextlib import suppress

from launcher.errors import LaunchError, NotRunning
from launcher.host import owners
from launcher.operate import changes, completion, intent, stop, up, waiting
from launcher.operate.intent import TO_START, Intent
from launcher.operate.observe import observe
from launcher.operate.reconcile import Reconciler
from launcher.operate.request import Request
from launcher.operate.world import Fate, World
from launcher.records import runs
from launcher.records.runs import Run
from launcher.records.status import State

_LOOK_AROUND_EVERY = 15  # while it follows one run, another replica may fail
_IDLE_PAUSE = 0.5


class Owner:
    def __init__(self, reconciler: Reconciler, name: str, is_unit: bool) -> None:
        """Under systemd it also takes over what runs already, and retries what has failed as `ensure` would."""
        self._reconciler, self._is_unit = reconciler, is_unit
        self._names = [name]  # those that it has followed, and last the present one
        self._is_start_due = False

    def run(self, request: Request, options: up.Options) -> up.Begun:
        """Returns when the service has been stopped. An interruption stops it."""
        name, intent_id = request.plan.name, runs.new_id()
        begun, is_up = None, False
        with owners.owning(name, self._claims):
            try:
                begun = up.begin(self._reconciler, request.with_facts(foreground=True), options, intent_id)
                if not (begun.is_new or self._is_unit):
                    completion.complete(self._reconciler, begun.intent)
                    return begun
                intent_id = begun.intent.id
                self._wait_for_start(begun.intent)
                is_up = True
                self._follow()
            except KeyboardInterrupt:
                if is_up:
                    self._stop()
                else:
                    completion.cancel(self._reconciler, name, intent_id, even_if_up=True)
                if not begun:
                    raise
        return begun

    def _wait_for_start(self, wanted: Intent) -> None:
        """Raises if it fails. A stop, or a change that somebody makes meanwhile, is no failure."""
        first = waiting.wait(wanted.run, lambda status: status.is_serving, self._reconciler.progress)
        try:
            if first.state is not State.STOPPED:
                completion.complete(self._reconciler, wanted)
        except LaunchError:
            current = intent.of(wanted.name)
            is_still_wanted = current and current.wanted and current.id == wanted.id
            is_turned_back = current and current.id == changes.id_of_return(wanted)
            if is_still_wanted or is_turned_back or not (current or first.is_serving):
                raise

    def _claims(self, name: str) -> bool:
        """Called from the thread that starts daemons."""
        heir = observe().heir(self._names[-1])
        return heir is not None and heir.name == name

    def _heir(self, world: World) -> Intent | None:
        """A successor that has an owner of its own is left to that one."""
        if (heir := world.heir(self._names[-1])) and heir.name != self._names[-1]:
            if heir.name != self._names[0] and owners.has_owner(heir.name):
                return None
            self._reconciler.say(f"{heir.name} takes the place of {self._names[-1]}.")
            self._names.append(heir.name)
        return heir

    def _follow(self) -> None:
        while True:
            try:
                if not self._goes_on():
                    return
            except completion.StartFailed:
                raise
            except (LaunchError, OSError) as error:  # to end here would end a service that may be serving
                self._reconciler.say(f"warning: {error}")
                time.sleep(_LOOK_AROUND_EVERY)

    def _goes_on(self) -> bool:
        """Takes the steps that are due, and then shows one live run for a while."""
        # A start is left to the command that wants it, unless nobody has made it since the last look.
        world = self._reconciler.run(self._names[-1:], starts=self._is_start_due)
        heir = self._heir(world)
        self._is_start_due = heir is not None and TO_START in heir.runs
        has_ended = not (heir and any(world.run(run_id).fate is not Fate.STOPPED for run_id in heir.runs))
        if heir and self._is_unit and not has_ended:
            self._retry(heir.name)
        if run := self._live_run(world, heir):
            deadline = time.monotonic() + _LOOK_AROUND_EVERY
            waiting.wait(run, lambda status: time.monotonic() > deadline, self._reconciler.progress)
        elif not heir or has_ended:
            return False
        elif not (self._is_unit or self._is_start_due):
            raise completion.explain_end(heir.run, heir.run.read_status())
        elif problem := self._reconciler.problems.get(heir.name):
            raise problem
        else:
            time.sleep(_IDLE_PAUSE)
        return True

    def _live_run(self, world: World, heir: Intent | None) -> Run | None:
        """Also one that drains, or whose intent is damaged, since the end of a unit would kill it."""
        live = [run for run in world.runs.values() if run.is_live and not run.is_arm]
        ours = [run.id for run in live if run.name == self._names[-1]]
        ours += [run.id for run in live if run.name in self._names and world.is_unwanted(run)]
        wanted = [run_id for run_id in (heir.runs if heir else ()) if run_id in ours]
        return next(map(Run, (*wanted, *ours)), None)

    def _retry(self, name: str) -> None:
        with intent.lock():
            world = self._reconciler.settle([name])
            if not (stored := world.intents.get(name)) or name in world.held or world.is_paused(stored):
                return
            if (revived := changes.revived(world, stored, "ensure", time.time())) != stored:
                revived.write()

    def _stop(self) -> None:
        """A change that is under way ends too, and brings nothing back. A second interruption skips the drain."""
        world = self._reconciler.run(self._names[-1:], starts=False)
        heir = self._heir(world)
        names = [entry.name for entry in world.way_back(heir) if entry.name in self._names] if heir else []
        names = list(dict.fromkeys([*names, self._names[-1]]))
        with suppress(NotRunning):
            try:
                stop.stop(self._reconciler, names, why="interrupted")
            except KeyboardInterrupt:
                stop.stop(self._reconciler, names, now=True, why="interrupted")
