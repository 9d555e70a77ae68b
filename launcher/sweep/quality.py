"""Faster must not mean worse: each arm's perplexity on a fixed text, against the control's."""

import math
from dataclasses import dataclass
from pathlib import Path

import httpx

from launcher import storage
from launcher.config.secrets import redact
from launcher.engines.api import client
from launcher.records.runs import Run
from launcher.storage import Json
from launcher.sweep.spec import QUALITY_MARGIN

_PASSAGES = Path(__file__).with_name("passages.txt")  # short ones: the engine holds a row of logits for each token
_WORST_LOSS = 50.0  # of one token, and so of one whose probability is zero or not a number


@dataclass(frozen=True)
class Reading:
    tokens: int = 0
    loss: float = 0  # the sum of their negative log-probabilities
    text: str = ""  # its digest
    problem: str = ""  # why there are no tokens

    @property
    def perplexity(self) -> float | None:
        return math.exp(self.loss / self.tokens) if self.tokens else None

    def change_from(self, other: "Reading") -> float | None:
        """Of the perplexity. Counted in the other's tokens, so that two tokenizers can be compared."""
        if not (self.tokens and other.tokens and self.text == other.text):
            return None
        return math.expm1(min((self.loss - other.loss) / other.tokens, _WORST_LOSS))


@dataclass(frozen=True)
class Quality:
    arm: str
    verdict: str  # control, passed, failed or not measured
    perplexity: float | None = None
    change: float | None = None
    tokens: int = 0
    reason: str = ""


def read(run: Run, secrets: dict[str, str], timeout: float) -> Reading:
    passages, losses = _PASSAGES.read_text(encoding="utf-8").strip().split("\n\n"), list[float]()
    key = run.plan.api_key(secrets)
    with client() as http:
        for passage in passages:
            body = {"model": run.plan.served_name, "prompt": passage, "max_tokens": 1, "prompt_logprobs": 0}
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            try:
                reply = http.post(f"{run.placement.url}/v1/completions", json=body, headers=headers, timeout=timeout)
            except httpx.HTTPError as error:
                return Reading(problem=f"the request failed: {error}")
            if not (found := _losses(reply)):
                refusal = f"the engine answered {reply.status_code}: {redact(reply.text, secrets.values())[:150]}"
                return Reading(problem=refusal if reply.is_error else "the engine gives no log-probabilities")
            losses += found
    return Reading(len(losses), math.fsum(losses), storage.digest(passages)[:12])


def _losses(reply: httpx.Response) -> list[float]:
    """The first token has no probability. Each of the others has one entry: its own."""
    try:
        places = reply.json()["choices"][0]["prompt_logprobs"][1:]
        logprobs = [entry["logprob"] for place in places for entry in place.values()]
        return [-value if value is not None and value > -_WORST_LOSS else _WORST_LOSS for value in logprobs]
    except (ValueError, LookupError, TypeError, AttributeError):
        return []


def margin_of(facts: Json) -> float:
    """Infinite where the check is off."""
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
