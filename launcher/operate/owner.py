"""`--foreground`: one process that stands for a service, through every run that serves in its place."""

import time
from contextlib import suppress

from launcher.errors import LaunchError, NotRunning
from launcher.host import owners
from launcher.lifecycle import waiting
from launcher.lifecycle.request import Request
from launcher.operate import changes, completion, displacement, stop, up, verification
from launcher.operate.observe import observe
from launcher.operate.reconcile import Reconciler
from launcher.operate.snapshot import Outcome, Snapshot
from launcher.state import intent, runs
from launcher.state.intent import TO_START, Intent
from launcher.state.runs import Run
from launcher.state.status import State

_LOOK_AROUND_EVERY = 15  # While the owner follows one run, another replica may fail.
_IDLE_PAUSE = 0.5


class Owner:
    def __init__(self, reconciler: Reconciler, name: str, is_unit: bool) -> None:
        """Under systemd it also takes over what runs already, and retries what has failed as `ensure` would."""
        self._reconciler, self._is_unit = reconciler, is_unit
        self._names = [name]  # The owner has followed these names, and follows the last.
        self._is_start_due = False

    def run(self, request: Request, options: displacement.Options) -> up.Operation:
        """Returns when the service has been stopped. An interruption stops it."""
        name, intent_id = request.plan.name, runs.new_id()
        operation, is_up = None, False
        with owners.owning(name, self._claims):
            try:
                operation = up.begin(self._reconciler, request.with_facts(foreground=True), options, intent_id)
                if not (operation.is_new or self._is_unit):
                    completion.complete(self._reconciler, operation.intent)
                    return operation
                intent_id = operation.intent.id
                self._wait_for_start(*operation)
                is_up = True
                self._follow()
            except KeyboardInterrupt:
                if is_up:
                    self._stop()
                else:
                    completion.cancel(self._reconciler, name, intent_id, even_if_up=True)
                if not operation:
                    raise
        return operation

    def _wait_for_start(self, wanted: Intent, is_new: bool) -> None:
        """Raises if it fails. A stop, or a change that somebody makes meanwhile, is no failure."""
        first = waiting.wait(wanted.run, lambda status: status.is_serving, self._reconciler.progress)
        try:
            if first.state is not State.STOPPED:
                completion.complete(self._reconciler, wanted)
                if is_new:
                    verification.tell(wanted.run, self._reconciler.say)
        except LaunchError:
            current = intent.of(wanted.name)
            is_still_wanted = current and current.wanted and current.id == wanted.id
            is_rolled_back = current and current.id == changes.rollback_id(wanted)
            if is_still_wanted or is_rolled_back or not (current or first.is_serving):
                raise

    def _claims(self, name: str) -> bool:
        """This is called from the thread that starts daemons."""
        successor = observe().successor_intent(self._names[-1])
        return successor is not None and successor.name == name

    def _successor(self, snapshot: Snapshot) -> Intent | None:
        """A successor that has an owner of its own is left to that one."""
        if (successor := snapshot.successor_intent(self._names[-1])) and successor.name != self._names[-1]:
            if successor.name != self._names[0] and owners.has_owner(successor.name):
                return None
            self._reconciler.say(f"{successor.name} takes the place of {self._names[-1]}.")
            self._names.append(successor.name)
        return successor

    def _follow(self) -> None:
        while True:
            try:
                if not self._goes_on():
                    return
            except completion.StartFailed:
                raise
            except (LaunchError, OSError) as error:  # To end here would end a service that may be serving.
                self._reconciler.say(f"warning: {error}")
                time.sleep(_LOOK_AROUND_EVERY)

    def _goes_on(self) -> bool:
        """Takes the steps that are due, and then shows one live run for a while."""
        # A start is left to the command that wants it, unless nobody has made it since the last look.
        snapshot = self._reconciler.run(self._names[-1:], starts=self._is_start_due)
        successor = self._successor(snapshot)
        self._is_start_due = successor is not None and TO_START in successor.runs
        has_ended = not (
            successor and any(snapshot.run(run_id).outcome is not Outcome.STOPPED for run_id in successor.runs)
        )
        if successor and self._is_unit and not has_ended:
            self._retry(successor.name)
        if run := self._live_run(snapshot, successor):
            deadline = time.monotonic() + _LOOK_AROUND_EVERY
            waiting.wait(run, lambda status: time.monotonic() > deadline, self._reconciler.progress)
        elif not successor or has_ended:
            return False
        elif not (self._is_unit or self._is_start_due):
            raise completion.explain_end(successor.run, successor.run.read_status())
        elif problem := self._reconciler.problems.get(successor.name):
            raise problem
        else:
            time.sleep(_IDLE_PAUSE)
        return True

    def _live_run(self, snapshot: Snapshot, successor: Intent | None) -> Run | None:
        """Choose a run to follow.

        It may be one that drains, or whose intent is damaged, since the end of a unit would kill it.
        """
        live = [run for run in snapshot.runs.values() if run.is_live and not run.is_arm]
        ours = [run.id for run in live if run.name == self._names[-1]]
        ours += [run.id for run in live if run.name in self._names and snapshot.is_unwanted(run)]
        wanted = [run_id for run_id in (successor.runs if successor else ()) if run_id in ours]
        return next(map(Run, (*wanted, *ours)), None)

    def _retry(self, name: str) -> None:
        with intent.lock():
            snapshot = self._reconciler.settle([name])
            if not (stored := snapshot.intents.get(name)) or name in snapshot.held or snapshot.is_paused(stored):
                return
            if (revived := changes.revived(snapshot, stored, "ensure", time.time())) != stored:
                revived.write()

    def _stop(self) -> None:
        """A change that is under way ends too, and brings nothing back. A second interruption skips the drain."""
        snapshot = self._reconciler.run(self._names[-1:], starts=False)
        successor = self._successor(snapshot)
        fallbacks = snapshot.fallbacks(successor) if successor else []
        followed = (entry.name for entry in fallbacks if entry.name in self._names)
        names = list(dict.fromkeys([*followed, self._names[-1]]))
        with suppress(NotRunning):
            try:
                stop.stop(self._reconciler, names, why="interrupted")
            except KeyboardInterrupt:
                stop.stop(self._reconciler, names, now=True, why="interrupted")
