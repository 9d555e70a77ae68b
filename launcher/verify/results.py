"""What the checks found, as it is stored with a run."""

from dataclasses import dataclass, field
from enum import StrEnum, auto

from launcher import storage
from launcher.engines.probes import Answer
from launcher.plan import replicas
from launcher.plan.model import Plan
from launcher.state.runs import Record, Run
from launcher.state.status import Status

Probabilities = tuple[dict[str, float], ...]  # Each place in a greedy answer has its likeliest tokens.


class Verdict(StrEnum):
    PASSED = auto()
    FAILED = auto()
    LOST = auto()  # The predecessor passed, and this engine has failed twice.
    UNJUDGED = "not judged"


@dataclass(frozen=True)
class Result:
    """One check, with the request and the answer that tell most."""

    name: str
    verdict: Verdict
    request: str = ""
    answer: str = ""
    before: str = ""  # This is the predecessor's answer, where the check is lost.
    is_fatal: bool = False  # Such a failure needs no predecessor.

    @property
    def is_loss(self) -> bool:
        return self.is_fatal or self.verdict is Verdict.LOST

    @property
    def good_answer(self) -> str | None:
        """Return the answer that a successor is held to, if there is one."""
        return {Verdict.PASSED: self.answer, Verdict.LOST: self.before}.get(self.verdict)


@dataclass(frozen=True)
class Subject:
    """What was checked. A start with the same subject is no change."""

    plan: str = ""
    weights: str = ""
    installation: str = ""


@dataclass(frozen=True)
class Results:
    """Without `checks`, they only say what ran."""

    subject: Subject = field(default_factory=Subject)
    run_id: str = ""
    restarts: int = 0  # With the run, this names the start.
    model: str = ""
    checks: tuple[Result, ...] = ()
    sample: Answer | None = None
    probabilities: tuple[Probabilities, ...] = ()
    first_token_ms: float | None = None
    seconds: float = 0

    # Beside the predecessor:
    compared_with: str = ""
    distance: float | None = None
    first_token_ms_before: float | None = None

    @property
    def losses(self) -> list[Result]:
        return [result for result in self.checks if result.is_loss]

    @property
    def sets_a_standard(self) -> bool:
        """The first check is the one for garbage, which needs no predecessor."""
        return any(result.good_answer is not None for result in self.checks[1:])

    def check(self, name: str) -> Result | None:
        return next((result for result in self.checks if result.name == name), None)

    def good_answer(self, name: str) -> str | None:
        return result.good_answer if (result := self.check(name)) else None


def stored(status: Status) -> Results | None:
    return storage.decode(Results, status.verification) if status.verification else None


def plan_digest(setup: Plan) -> str:
    """The digest is the same for any number of replicas."""
    return storage.digest(replicas.replica(setup, 0).identity())[:32]


def subject_of(plan: str, status: Status, record: Record) -> Subject:
    """The status names the installation only where it has changed since the record was written."""
    installation = (status.engine or record.engine).get("fingerprint", "")
    return Subject(plan, status.model_revision or "", installation)


def of_run(run: Run, status: Status) -> Results:
    """Return the results of a run that has served. One from an earlier release has none but its subject."""
    if found := stored(status):
        return found
    subject = subject_of(plan_digest(run.setup), status, run.read_record())
    return Results(subject, run.id, status.restarts, run.plan.model)
