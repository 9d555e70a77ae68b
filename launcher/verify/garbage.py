"""Telling garbage from a poor model's answers. This check needs no predecessor, and is repeated while a run serves."""

import re

from launcher.engines.client import EngineClient
from launcher.engines.probes import SAMPLE_TOKENS, Answer

NAME = "no garbage"
_REPETITION = re.compile(r"(.{1,20}?)\1{5,}")


def in_answer(answer: Answer, earlier: Answer | None = None) -> str:
    """Return what is wrong with a greedy answer. A poor model may repeat itself, so that alone is no alarm."""
    if answer.has_nan:
        return "the engine's answers hold NaN"
    # The first token comes from the prefill, which may be sound where decoding is not.
    later = answer.ids[1:]
    if answer.tokens < SAMPLE_TOKENS:
        return ""
    if set(later) == {0} or (not later and "".join(answer.text.split()).endswith("!" * (SAMPLE_TOKENS - 1))):
        return f"the engine answers only {answer.text[:80]!r}, as it does when its logits are NaN"
    repeats = len(set(later)) == 1 if later else is_repetitive(answer.text)
    if repeats and earlier and earlier.is_varied:
        return f"the engine answers {answer.text[:80]!r}, where this Plan used to answer {earlier.text[:80]!r}"
    return ""


def is_repetitive(text: str) -> bool:
    return bool(_REPETITION.search(text[:200]))


def look_twice(api: EngineClient, timeout: float, earlier: Answer | None) -> tuple[Answer, str]:
    """Return a sample, and what is wrong with two in a row. Raises ProbeFailed."""
    if in_answer(sample := api.sample(timeout), earlier):
        sample = api.sample(timeout)
    return sample, in_answer(sample, earlier)
