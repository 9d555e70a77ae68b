"""Taking the steps that are due. Commands, `ensure` and sweeps do, and so does a supervisor, through `main`."""

import json
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from launcher.config.settings import COMMAND_LINE
from launcher.errors import Findings, LaunchError, Say, ignore
from launcher.lifecycle import adoption, reservations
from launcher.lifecycle.adoption import Credentials
from launcher.lifecycle.request import Request
from launcher.lifecycle.waiting import Progress
from launcher.notify.alarms import Kind
from launcher.notify.pages import page
from launcher.operate import changes, fallback
from launcher.operate.doors import reconcile
from launcher.operate.next_step import Adopt, RollBack, Save, Start, Step, Stop, TakeBack, due, next_step
from launcher.operate.observe import observe
from launcher.operate.snapshot import Snapshot
from launcher.operate.start import start_replica, with_models
from launcher.plan.model import CALLER
from launcher.state import holds, intent
from launcher.state.intent import TO_START, Intent
from launcher.state.runs import Run
from launcher.storage import Json


@dataclass
class Reconciler:
    say: Say = ignore
    progress: Progress = ignore
    is_unattended: bool = False  # With nobody watching, a supervisor that is found dead is worth a page.
    # Secrets are never stored, so each run's are kept here.
    credentials: dict[str, Credentials] = field(default_factory=dict)
    problems: dict[str, LaunchError] = field(default_factory=dict)  # The latest pass met these, by name.
    touched: set[str] = field(default_factory=set)  # The runs that it has started, adopted or stopped.

    def settle(self, names: Iterable[str]) -> Snapshot:
        """Make the writes that are due, so that an operation starts from whole intents. Call it under the lock."""
        names = list(names)
        while isinstance(step := next_step(snapshot := observe(), names), Save):
            if isinstance(step, RollBack):
                fallback.store_rollback(
                    snapshot, snapshot.intents[step.intent.name], step.intent, self.credentials, pages=True
                )
            else:
                step.intent.write()
        return snapshot

    def run(self, names: Iterable[str], starts: bool = True) -> Snapshot:
        """Take steps until no step is due. One that fails goes into `problems`, and holds up no other name."""
        scope, tried = set(names), set[Step]()
        self.problems = {}
        while True:
            with intent.lock():
                snapshot = self.settle(scope)
                scope = snapshot.related(scope)
                step = next_step(snapshot, scope, tried, starts)
                if step is None or isinstance(step, Save):
                    _tidy(snapshot)
                    break
            tried.add(step)
            try:
                self._take(step, snapshot)
            except (LaunchError, OSError) as error:
                self.problems[step.name] = error if isinstance(error, LaunchError) else LaunchError(str(error))
        self.problems = reconcile(snapshot, scope, self.credentials_of) | self.problems
        return snapshot

    def _take(self, step: Adopt | Stop | Start | TakeBack, snapshot: Snapshot) -> None:
        if isinstance(step, TakeBack):
            return self._take_back(step, snapshot)
        if isinstance(step, Start):
            return self._start(step, snapshot.intents[step.name])
        run = Run(step.run_id)
        if isinstance(step, Adopt):
            return self.adopt(run, is_wanted=run.id in snapshot.owners)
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
            found = "its engine was adopted" if is_live else "its processes are gone too"
            page(Kind.SUPERVISOR_DEAD, run.plan, found, run_id=run.id)

    def credentials_of(self, wanted: Intent) -> Credentials:
        """Return the credentials that were handed on, else those of a live run of the Plan, else the files'."""
        if known := self.credentials.get(wanted.run_id):
            return known
        live = (run for run in map(Run, filter(None, wanted.runs)) if not run.read_status().has_ended)
        return adoption.still_in_use(next(live, wanted.run), needs_secrets=False)

    def keep_credentials(self, wanted: Intent) -> None:
        """Remember the credentials of an intent and its fallback, while their runs live.

        A secret from a shell may by now be in the candidate alone.
        """
        with suppress(LaunchError):
            candidates, _ = self.credentials[wanted.run_id] = self.credentials_of(wanted)
            for entry in (entry for entry in wanted.fallback if entry.wanted):
                secrets, environ = self.credentials_of(entry)
                lost = [
                    s.key for s in entry.plan.secrets if s.origin in (CALLER, COMMAND_LINE) and not secrets.get(s.key)
                ]
                self.credentials[entry.run_id] = secrets | {key: candidates.get(key, "") for key in lost}, environ

    def _start(self, step: Start, wanted: Intent) -> None:
        def is_due(snapshot: Snapshot) -> bool:
            return snapshot.intents.get(step.name) == wanted and step in due(snapshot, [step.name])

        try:
            request = Request.again(wanted.run, wanted.verb, *self.credentials_of(wanted), plan=wanted.plan)
            if wanted.verb == "ensure":  # A cache on a scratch disk does not outlast a reboot.
                request = with_models(request, self.say)
            run = start_replica(request, wanted, step.replica, self.credentials, is_due, Findings())
        except (LaunchError, OSError) as error:
            if not self.roll_back(wanted.name, wanted.id, str(error), pages=True):
                raise
            return
        if run:
            self.credentials[run.id] = request.secrets, request.environ
            self.touched.add(run.id)

    def roll_back(self, name: str, intent_id: str, why: str, pages: bool = False) -> bool:
        """Returns whether that operation was still under way, and had a fallback."""
        with intent.lock():
            snapshot = self.settle([name])
            current = snapshot.intents.get(name)
            if not (current and current.id == intent_id and snapshot.fallbacks(current)):
                return False
            self.keep_credentials(current)
            fallback.store_rollback(
                snapshot, current, changes.rolled_back(snapshot, current, why), self.credentials, pages
            )
        return True

    def _take_back(self, step: TakeBack, snapshot: Snapshot) -> None:
        """A change that fails some clients is better than no engine, so it stays if its predecessor cannot start."""
        failed, obstacle = changes.reopened(snapshot.intents[step.name]), ""
        self.keep_credentials(failed)
        for entry in snapshot.fallbacks(failed):
            try:
                found = fallback.with_rotated_keys(
                    entry, self.credentials_of(entry), failed, self.credentials_of(failed)
                )
                fallback.require_startable(entry, found, failed)
                self.credentials[entry.run_id] = found
            except (LaunchError, OSError) as error:
                obstacle = f"{entry.name} cannot come back: {error}"
        with intent.lock():
            snapshot = self.settle([step.name])
            current = snapshot.intents.get(step.name)
            if not (current and current.id == step.intent_id and current.probation):
                return
            if obstacle:
                intent.end_probation(step.name)
                cause = f"It has failed its probation: {step.why}. It stays, since {obstacle}"
                page(Kind.NOT_ROLLED_BACK, failed.plan, cause, run_id=step.run_id)
            else:
                back = changes.rolled_back(snapshot, changes.reopened(current), step.why, step.run_id)
                fallback.store_rollback(snapshot, current, back, self.credentials, pages=True)


def _tidy(snapshot: Snapshot) -> None:
    """Drop the reservations, and a dead sweep's hold, that have done their work."""
    returning = {entry.run_id for wanted in snapshot.in_force for entry in snapshot.fallbacks(wanted)}
    returning |= {wanted.run_id for wanted in snapshot.in_force if TO_START in wanted.runs}
    reservations.keep_places_only_for(returning)
    for hold in holds.stored():
        if hold.sweep and not hold.stands:
            hold.release()


def main() -> None:
    """Run as `python -m launcher.operate.reconcile NAME`, with the supervisor's credentials on stdin."""
    handed_on: Json = {}
    with suppress(ValueError):  # The supervisor was killed before it wrote them.
        handed_on = json.load(sys.stdin).get("fallback") or {}
    reconciler = Reconciler(credentials={run_id: (pair[0], pair[1]) for run_id, pair in handed_on.items()})
    with suppress(LaunchError, OSError):  # The next `ensure` meets the same error, and has somebody to tell.
        reconciler.run(sys.argv[1:])
    os._exit(0)


if __name__ == "__main__":
    main()
