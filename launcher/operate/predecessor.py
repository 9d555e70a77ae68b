"""What clients at an address have had last, and what a change there is therefore held to."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from launcher.errors import Findings, LaunchError, Say
from launcher.lifecycle.request import Request
from launcher.operate import verification
from launcher.operate.snapshot import Snapshot
from launcher.plan import pins, weights
from launcher.plan.model import Plan
from launcher.state.intent import Intent, Probation
from launcher.state.runs import Run
from launcher.state.status import Status, Traffic
from launcher.supervise import control
from launcher.verify import comparison, probation, results, terms
from launcher.verify.results import Results, Subject
from launcher.verify.terms import Mode, Terms

_REPEATS = ("restart", "rollback")  # These are held to the run that they repeat.


class Predecessor(NamedTuple):
    intent: Intent | None = None  # A first start has none. It need not be running.
    baseline: Results | None = None
    serving: tuple[Status, ...] = ()
    is_verified: bool = True

    @classmethod
    def find(cls, snapshot: Snapshot, fallbacks: list[Intent], plan: Plan, is_verified: bool) -> "Predecessor":
        stored = sorted(snapshot.intents.values(), key=lambda other: (other.wanted, other.run_id), reverse=True)
        for other in (*fallbacks, *stored):
            with suppress(LaunchError, OSError):
                if plan.has_clients_of(other.plan):
                    statuses = (_fresh_status(Run(run_id)) for run_id in snapshot.still_running(other.runs) if run_id)
                    serving = tuple(status for status in statuses if status.ready_at)
                    return cls(other, terms.baseline_from(other.run), serving, is_verified)
        return cls(is_verified=is_verified)

    def compare(self, request: Request) -> Findings:
        """An error means that the new Plan would certainly fail clients.

        A predecessor that has stopped has no clients to warn of, so only its errors count.
        """
        if not (self.intent and self.baseline and self.is_verified) or request.facts["verb"] in _REPEATS:
            return Findings()
        findings = comparison.compare(self.intent.plan, request.plan, self._traffic, self.baseline, request.where)
        return findings if self.serving or findings.failed else Findings()

    @property
    def _traffic(self) -> Traffic:
        replicas = [status.traffic for status in self.serving if status.traffic]
        return Traffic(
            requests=sum(one.requests for one in replicas),
            errors=sum(one.errors for one in replicas),
            longest_prompt=max((one.longest_prompt for one in replicas), default=0),
            has_tool_calls=any(one.has_tool_calls for one in replicas),
            adapters=tuple(name for one in replicas for name in one.adapters),
        )

    def terms_for(self, request: Request, say: Say) -> Terms:
        """Return the new start's terms. A predecessor without results is checked now, while it still serves."""
        is_repeat = request.facts["verb"] in _REPEATS
        found: Terms = request.facts.get("terms", Terms()) if is_repeat else Terms(Mode.REFUSE, self.baseline)
        if not self.is_verified:
            return replace(found, mode=Mode.SKIP)
        baseline = found.baseline
        if not (self.serving and baseline) or found.mode is Mode.AFTERWARDS:
            return found
        if baseline.sets_a_standard or baseline.subject == _subject(request):
            return found
        return replace(found, baseline=verification.take_results(self.serving[0], say) or baseline)

    def probation_for(self, wanted: Intent, plan: Plan) -> Probation | None:
        """Only a change that a rollback would undo has one."""
        old = self.intent
        if not (old and old in wanted.fallback) or wanted.verb in _REPEATS:
            return None
        if not (self.is_verified and plan.policy.probation):
            return None
        if any(wanted.runs):  # Only the number of replicas changes. Those that stay would bring their earlier crashes.
            return None
        if results.plan_digest(old.plan) == results.plan_digest(plan) and not pins.changes(old.plan, plan):
            return None
        return Probation(plan.policy.probation, probation.usual_share(self.serving))


def _fresh_status(run: Run) -> Status:
    """Ask the supervisor, since the stored status may lack clients' latest requests."""
    answer = control.ask(run, "check")
    return Status.from_json(answer) if answer else run.read_status()


def _subject(request: Request) -> Subject:
    revision = weights.revision(request.plan, request.environ) or ""
    return Subject(results.plan_digest(request.plan), revision, request.facts["engine"]["fingerprint"])
