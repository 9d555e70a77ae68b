"""How far a model's predictions have moved. A figure from here refuses no change, since an honest quantisation and a
wrong RoPE base move them alike.
"""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from launcher import storage
from launcher.engines import probes
from launcher.engines.client import EngineClient, ProbeFailed
from launcher.verify.results import Probabilities

# Stored sweeps list their outputs in this order.
PROMPTS = (
    "The capital of France is",
    "1, 2, 3, 5, 8, 13,",
    "def is_prime(n):",
    "Water boils when",
    "Translate to German: good morning.",
    "Once upon a time",
)
_PLACES, _LIKELIEST, _GREEDY_TOKENS = 2, 5, 16
# They are short, since the engine holds a row of logits for each token.
_PASSAGES = Path(__file__).with_name("passages.txt")
_WORST_LOSS = 50.0  # This caps the loss of a token whose probability is zero or not a number.


def next_tokens(api: EngineClient, prompt: str, timeout: float) -> Probabilities:
    """The result is empty where the engine does not tell."""
    body = {"prompt": prompt, "max_tokens": _PLACES, "temperature": 0, "logprobs": _LIKELIEST}
    with suppress(ProbeFailed, ValueError, LookupError, TypeError, AttributeError, OverflowError):
        places = json.loads(api.send(probes.TEXT.path, body, timeout)[1])["choices"][0]["logprobs"]["top_logprobs"]
        return tuple({token: round(math.exp(value), 4) for token, value in place.items()} for place in places if place)
    return ()


def distance(old: tuple[Probabilities, ...], new: tuple[Probabilities, ...]) -> float | None:
    """Return the mean total variation, from 0 to 1. After the first token that differs, the contexts differ too."""
    variations = []
    for before, after in zip(old, new, strict=False):
        for a, b in zip(before, after, strict=False):
            unlisted = abs(sum(a.values()) - sum(b.values()))
            variations.append((unlisted + sum(abs(a.get(token, 0) - b.get(token, 0)) for token in a | b)) / 2)
            if max(a, key=a.__getitem__) != max(b, key=b.__getitem__):
                break
    return round(fmean(variations), 3) if variations else None


def greedy_outputs(api: EngineClient, timeout: float) -> list[str]:
    return [api.complete(prompt, _GREEDY_TOKENS, timeout).text for prompt in PROMPTS]


@dataclass(frozen=True)
class Reading:
    """How well the model predicts a fixed text."""

    tokens: int = 0
    loss: float = 0  # This is the sum of their negative log-probabilities.
    text: str = ""  # Only the text's digest is kept.
    problem: str = ""  # This is why there are no tokens.

    @property
    def perplexity(self) -> float | None:
        return math.exp(self.loss / self.tokens) if self.tokens else None

    def change_from(self, other: "Reading") -> float | None:
        """Return the change of the perplexity, counted in the other's tokens so that two tokenizers can be compared."""
        if not (self.tokens and other.tokens and self.text == other.text):
            return None
        return math.expm1(min((self.loss - other.loss) / other.tokens, _WORST_LOSS))


def read_passages(api: EngineClient, timeout: float, redact: Callable[[str], str]) -> Reading:
    """Only sweeps ask for this: the logits of a whole prompt take memory that a serving engine may not have."""
    passages, losses = _PASSAGES.read_text(encoding="utf-8").strip().split("\n\n"), list[float]()
    for passage in passages:
        try:
            status, reply = api.send(
                probes.TEXT.path, {"prompt": passage, "max_tokens": 1} | api.prompt_scoring, timeout
            )
        except ProbeFailed as error:
            return Reading(problem=f"the request failed: {error}")
        if not (found := _losses(reply)):
            refusal = f"the engine answered {status}: {redact(reply)[:150]}"
            return Reading(problem=refusal if status >= 400 else "the engine gives no log-probabilities")
        losses += found
    return Reading(len(losses), math.fsum(losses), storage.digest(passages)[:12])


def _losses(reply: str) -> list[float]:
    """The first token has no probability. An echo ends with the token that was generated."""
    try:
        choice = json.loads(reply)["choices"][0]
        if places := choice.get("prompt_logprobs"):
            logprobs = [entry["logprob"] for place in places[1:] for entry in place.values()]
        else:
            logprobs = choice["logprobs"]["token_logprobs"][1:-1]
        return [-value if value is not None and value > -_WORST_LOSS else _WORST_LOSS for value in logprobs]
    except (ValueError, LookupError, TypeError, AttributeError):
        return []
