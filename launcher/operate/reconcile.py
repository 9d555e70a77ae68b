"""Taking the steps that are due. Commands, `ensure` and sweeps do, and so does a supervisor, through `main`."""

import json
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from launcher.config.settings import COMMAND_LINE
from launcher.errors import Findings, LaunchError
from launcher.notify.alarms import Kind
from launcher.operate import adoption, changes, displacement, doors, intent
from launcher.operate.adoption import Credentials
from launcher.operate.intent import TO_START, Intent
from launcher.operate.next_step import Adopt, Save, Start, Step, Stop, TurnBack, due, next_step
from launcher.operate.observe import observe
from launcher.operate.request import Request
from launcher.operate.start import start_replica
from launcher.operate.waiting import Progress, ignore
from launcher.operate.world import World
from launcher.plan.model import CALLER
from launcher.records import holds
from launcher.records.runs import Run
from launcher.storage import Json


@dataclass
class Reconciler:
    say: Callable[[str], None] = ignore
    progress: Progress = ignore
    is_unattended: bool = False  # then a supervisor that is found dead is worth a page
    credentials: dict[str, Credentials] = field(default_factory=dict)  # by run; secrets are never stored
    problems: dict[str, LaunchError] = field(default_factory=dict)  # by name, from the latest pass
    touched: set[str] = field(default_factory=set)  # the runs that it has started, adopted or stopped

    def settle(self, names: Iterable[str]) -> World:
        """Make the writes that are due, so that an operation starts from whole intents. Call it under the lock."""
        names = list(names)
        while isinstance(step := next_step(world := observe(), names), Save):
            step.intent.write()
            if isinstance(step, TurnBack):
                _page_rollback(world.intents[step.intent.name], step.intent, self.credentials)
        return world

    def run(self, names: Iterable[str], starts: bool = True) -> World:
        """Until no step is due. One that fails goes into `problems`, and holds up no other name."""
        scope, tried = set(names), set[Step]()
        self.problems = {}
        while True:
            with intent.lock():
                world = self.settle(scope)
                scope = world.related(scope)
                steps = (step for step in due(world, scope) if starts or not isinstance(step, Start))
                step = next((step for step in steps if step not in tried), None)
                if not isinstance(step, (Adopt, Stop, Start)):
                    _tidy(world)
                    break
            tried.add(step)
            try:
                self._take(step, world)
            except (LaunchError, OSError) as error:
                self.problems[step.name] = error if isinstance(error, LaunchError) else LaunchError(str(error))
        self.problems = doors.reconcile(world, scope, self.credentials_of) | self.problems
        return world

    def _take(self, step: Adopt | Stop | Start, world: World) -> None:
        if isinstance(step, Start):
            return self._start(step, world.intents[step.name])
        run = Run(step.run_id)
        if isinstance(step, Adopt):
            return self.adopt(run, is_wanted=run.id in world.owners)
        self.touched.add(run.id)
        if not adoption.tell(run, "stop", step.now, step.reason) and adoption.adopt(run, needs_secrets=False):
            adoption.tell(run, "stop", step.now, step.reason)
        return None

    def adopt(self, run: Run, is_wanted: bool, upgrade: bool = False) -> None:
        before = None
        with suppress(LaunchError):
            before = run.read_status()
        was_there = before and before.supervisor and before.supervisor.alive and not before.supervisor.frozen
        is_live = adoption.adopt(run, upgrade, needs_secrets=upgrade)
        if before and (before.has_ended or (is_live and run.read_status().supervisor == before.supervisor)):
            return
        self.touched.add(run.id)
        if self.is_unattended and is_wanted and before and before.supervisor and not was_there:
            from launcher.notify.pages import page

            found = "its engine was adopted" if is_live else "its processes are gone too"
            page(Kind.SUPERVISOR_DEAD, run.plan, found, run_id=run.id)

    def credentials_of(self, wanted: Intent) -> Credentials:
        """As they were handed on, else from a run of its Plan that lives, else from the files."""
        if known := self.credentials.get(wanted.run_id):
            return known
        live = (run for run in map(Run, filter(None, wanted.runs)) if not run.read_status().has_ended)
        return adoption.still_in_use(next(live, wanted.run), needs_secrets=False)

    def keep_credentials(self, wanted: Intent) -> None:
        """Of it and its way back, while their runs live. A secret from a shell may by now be in the newcomer alone."""
        with suppress(LaunchError):
            newcomers, _ = self.credentials[wanted.run_id] = self.credentials_of(wanted)
            for entry in (entry for entry in wanted.fallback if entry.wanted):
                secrets, environ = self.credentials_of(entry)
                lost = [
                    s.key for s in entry.plan.secrets if s.origin in (CALLER, COMMAND_LINE) and not secrets.get(s.key)
                ]
                self.credentials[entry.run_id] = secrets | {key: newcomers.get(key, "") for key in lost}, environ

    def _start(self, step: Start, wanted: Intent) -> None:
        def is_due(world: World) -> bool:
            return world.intents.get(step.name) == wanted and step in due(world, [step.name])

        from launcher.operate.preparation import with_models

        try:
            request = Request.again(wanted.run, wanted.verb, *self.credentials_of(wanted), plan=wanted.plan)
            if wanted.verb == "ensure":  # a cache on a scratch disk does not outlast a reboot
                request = with_models(request, self.say)
            run = start_replica(request, wanted, step.replica, self.credentials, is_due, Findings())
        except (LaunchError, OSError) as error:
            if not self.turn_back(wanted.name, wanted.id, str(error), pages=True):
                raise
            return
        if run:
            self.credentials[run.id] = request.secrets, request.environ
            self.touched.add(run.id)

    def turn_back(self, name: str, intent_id: str, why: str, pages: bool = False) -> bool:
        """Returns whether that operation was still under way, and had a way back."""
        with intent.lock():
            world = self.settle([name])
            if not (current := world.intents.get(name)) or current.id != intent_id or not world.way_back(current):
                return False
            self.keep_credentials(current)
            (back := changes.turned_back(world, current, why)).write()
        if pages:
            _page_rollback(current, back, self.credentials)
        return True


def _tidy(world: World) -> None:
    """Drop the reservations, and a dead sweep's hold, that have done their work."""
    returning = {entry.run_id for wanted in world.in_force for entry in world.way_back(wanted)}
    returning |= {wanted.run_id for wanted in world.in_force if TO_START in wanted.runs}
    displacement.keep_places_only_for(returning)
    for hold in holds.stored():
        if hold.sweep and not hold.stands:
            hold.release()


def _page_rollback(failed: Intent, back: Intent, credentials: dict[str, Credentials]) -> None:
    from launcher.notify.pages import page

    returning = back if back.wanted else back.restores[0]
    secrets = credentials[returning.run_id][0] if returning.run_id in credentials else None
    with suppress(LaunchError, OSError):
        cause = f"{failed.name} did not come up: {back.failure}"
        page(Kind.ROLLED_BACK, returning.run.setup, cause, run_id=back.failed_run, secret_values=secrets)


def main() -> None:
    """`python -m launcher.operate.reconcile NAME`, with the supervisor's credentials on stdin."""
    handed_on: Json = {}
    with suppress(ValueError):  # the supervisor was killed before it wrote them
        handed_on = json.load(sys.stdin).get("fallback") or {}
    reconciler = Reconciler(credentials={run_id: (pair[0], pair[1]) for run_id, pair in handed_on.items()})
    with suppress(LaunchError, OSError):  # the next `ensure` meets the same, and has somebody to tell
        reconciler.run(sys.argv[1:])
    os._exit(0)


if __name__ == "__main__":
    main()
