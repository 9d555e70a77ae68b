"""Faster must not mean worse: each arm's perplexity on a fixed text, against the control's."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

from launcher import storage
from launcher.config.secrets import redact
from launcher.engines.client import ProbeFailed, fetch
from launcher.state.runs import Run
from launcher.storage import Json

QUALITY_MARGIN = 0.02
# They are short, since the engine holds a row of logits for each token.
_PASSAGES = Path(__file__).with_name("passages.txt")
_WORST_LOSS = 50.0  # This caps the loss of a token whose probability is zero or not a number.
GREEDY_PROMPTS = (
    "The capital of France is",
    "1, 2, 3, 5, 8, 13,",
    "def is_prime(n):",
    "Water boils when",
    "Translate to German: good morning.",
    "Once upon a time",
)


@dataclass(frozen=True)
class Reading:
    tokens: int = 0
    loss: float = 0  # This is the sum of their negative log-probabilities.
    text: str = ""  # Only the text's digest is kept.
    problem: str = ""  # This is why there are no tokens.

    @property
    def perplexity(self) -> float | None:
        return math.exp(self.loss / self.tokens) if self.tokens else None

    def change_from(self, other: "Reading") -> float | None:
        """Return the change of the perplexity.

        Counted in the other's tokens, so that two tokenizers can be compared.
        """
        if not (self.tokens and other.tokens and self.text == other.text):
            return None
        return math.expm1(min((self.loss - other.loss) / other.tokens, _WORST_LOSS))


@dataclass(frozen=True)
class Quality:
    arm: str
    verdict: str  # It is control, passed, failed or not measured.
    perplexity: float | None = None
    change: float | None = None
    tokens: int = 0
    reason: str = ""


def read(run: Run, secrets: dict[str, str], timeout: float) -> Reading:
    passages, losses = _PASSAGES.read_text(encoding="utf-8").strip().split("\n\n"), list[float]()
    key = run.plan.api_key(secrets)
    url, headers = f"{run.placement.url}/v1/completions", {"Authorization": f"Bearer {key}"} if key else {}
    for passage in passages:
        body = {"model": run.plan.served_name, "prompt": passage, "max_tokens": 1, "prompt_logprobs": 0}
        try:
            status, reply = fetch("POST", url, timeout, json=body, headers=headers)
        except ProbeFailed as error:
            return Reading(problem=f"the request failed: {error}")
        if not (found := _losses(reply)):
            refusal = f"the engine answered {status}: {redact(reply, secrets.values())[:150]}"
            return Reading(problem=refusal if status >= 400 else "the engine gives no log-probabilities")
        losses += found
    return Reading(len(losses), math.fsum(losses), storage.digest(passages)[:12])


def _losses(reply: str) -> list[float]:
    """The first token has no probability. Each of the others has one entry: its own."""
    try:
        places = json.loads(reply)["choices"][0]["prompt_logprobs"][1:]
        logprobs = [entry["logprob"] for place in places for entry in place.values()]
        return [-value if value is not None and value > -_WORST_LOSS else _WORST_LOSS for value in logprobs]
    except (ValueError, LookupError, TypeError, AttributeError):
        return []


def margin_of(facts: Json) -> float:
    """The result is infinite where the check is off."""
    margin = facts.get("quality_margin", QUALITY_MARGIN)
    return math.inf if margin is None else float(margin)


def readings(facts: Json) -> dict[str, Reading]:
    return {arm: storage.decode(Reading, stored) for arm, stored in facts.get("quality", {}).items()}


def judge(arms: list[str], taken: dict[str, Reading], margin: float) -> list[Quality]:
    control, rows = taken.get(arms[0], Reading()), []
    for arm in arms:
        reading = taken.get(arm, Reading(problem="no reading was taken"))
        if (change := reading.change_from(control)) is None:
            reason = reading.problem or "the control has no reading of the same text"
            rows.append(Quality(arm, "not measured", reading.perplexity, None, reading.tokens, reason))
        elif arm == arms[0]:
            rows.append(Quality(arm, "control", reading.perplexity, None, reading.tokens))
        else:
            verdict = "failed" if change > margin else "passed"
            rows.append(Quality(arm, verdict, reading.perplexity, change, reading.tokens))
    return rows
