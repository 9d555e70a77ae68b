"""Faster must not mean worse: each arm's answers and perplexity, against the control's."""

import math
from dataclasses import dataclass

from launcher import storage
from launcher.storage import Json
from launcher.verify import garbage, wording
from launcher.verify.probabilities import Reading
from launcher.verify.results import Results, Verdict

QUALITY_MARGIN = 0.02
_MORE_DEGENERATE = 3  # Of the six greedy outputs, a near tie may send one or two into a loop.


@dataclass(frozen=True)
class Quality:
    arm: str
    verdict: str  # It is control, passed, failed or not measured.
    perplexity: float | None = None
    change: float | None = None
    tokens: int = 0
    reason: str = ""

    @property
    def fault(self) -> str:
        return self.reason or f"its perplexity is {self.change or 0:+z.1%}"


def margin_of(facts: Json) -> float:
    """The result is infinite where the check is off."""
    margin = facts.get("quality_margin", QUALITY_MARGIN)
    return math.inf if margin is None else float(margin)


def readings(facts: Json) -> dict[str, Reading]:
    return {arm: storage.decode(Reading, stored) for arm, stored in facts.get("quality", {}).items()}


def lost_checks(facts: Json, arm: str, other: str) -> str:
    """Say what the arm fails and the other passes. Garbage and a failed check of the user's always count."""
    own, theirs = (storage.decode(Results, facts.get("checks", {}).get(label, {})) for label in (arm, other))
    failed = (result for result in own.checks if result.verdict is Verdict.FAILED)
    lost = [result for result in failed if result.is_fatal or theirs.good_answer(result.name) is not None]
    if lost:
        return f"it fails {wording.names(lost)}"
    broken, broken_too = _degenerate(facts, arm), _degenerate(facts, other)
    if math.isfinite(margin_of(facts)) and len(broken) - len(broken_too) >= _MORE_DEGENERATE:
        return f"{len(broken)} of its greedy outputs are empty or repeat themselves, such as {broken[0][:40]!r}"
    return ""


def _degenerate(facts: Json, arm: str) -> list[str]:
    """Perplexity sees only the prefill, so broken decoding shows here alone."""
    return [text for text in facts.get("outputs", {}).get(arm, ()) if not text.strip() or garbage.is_repetitive(text)]


def judge(facts: Json) -> list[Quality]:
    arms, taken, rows = facts["arms"], readings(facts), []
    control = taken.get(arms[0], Reading())
    for arm in arms:
        reading = taken.get(arm, Reading(problem="no reading was taken"))
        change = reading.change_from(control)
        if lost := lost_checks(facts, arm, arms[0]):
            rows.append(Quality(arm, "failed", reading.perplexity, change, reading.tokens, lost))
        elif change is None:
            reason = reading.problem or "the control has no reading of the same text"
            rows.append(Quality(arm, "not measured", reading.perplexity, None, reading.tokens, reason))
        elif arm == arms[0]:
            rows.append(Quality(arm, "control", reading.perplexity, None, reading.tokens))
        else:
            verdict = "failed" if change > margin_of(facts) else "passed"
            rows.append(Quality(arm, verdict, reading.perplexity, change, reading.tokens))
    return rows
