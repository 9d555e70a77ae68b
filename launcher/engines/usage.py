"""What an engine's /metrics say of the requests that it has answered. Pure."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from launcher.engines import metrics
from launcher.engines.interface import Engine
from launcher.engines.metrics import Metrics

_UNCOUNTED = ("401", "429")  # A revoked key and a rate limit are meant to refuse.
_TOKENS_USED = re.compile(r'"(prompt|completion)_tokens": ?(\d{1,9})')


class Usage(NamedTuple):
    """The counts are since the engine's start."""

    requests: int
    errors: int
    prompts: Mapping[float, int]  # A length maps to the number of prompts that were no longer.
    prompt_tokens: float
    tool_calls: float
    adapters: set[str]
    # These give the shape of the traffic: finished, prompt_tokens, output_tokens, seconds, cache_hits, cache_queries.
    totals: Mapping[str, float] = {}
    in_flight: float = 0


def parse(engine: Engine, text: str, now: Metrics) -> Usage | None:
    """Return None where the engine has not counted a single request, since our probes should be there."""
    names = engine.usage
    buckets, total = f"{names.prompts}_bucket", f"{names.prompts}_sum"
    sums = {f"{names.outputs}_sum": "output_tokens", f"{names.durations}_sum": "seconds"}
    wanted = filter(None, (names.responses, buckets, total, names.shed, names.tool_calls.name, names.adapters.name))
    counts, prompts, adapters = Counter[str](), Counter[float](), set[str]()
    totals = {name: now.get(name, 0) for name in ("cache_hits", "cache_queries")}
    for sample in metrics.samples(text, [*wanted, *sums]):
        labels, count = sample.labels, int(sample.value)
        if sample.name == names.responses:
            if labels.get("method") == "POST" and (status := labels.get(names.status_label, "")) not in _UNCOUNTED:
                counts.update(requests=count, errors=count * status.startswith(("4", "5")))
        elif ours := sums.get(sample.name):
            totals[ours] = totals.get(ours, 0) + sample.value
        elif sample.name == buckets:
            prompts[float(labels["le"])] += count
        elif sample.name == names.adapters.name:
            adapters.update(filter(None, labels.get(names.adapters.label, "").split(",")))
        elif sample.name != names.tool_calls.name or labels.get(names.tool_calls.label) == names.tool_calls.value:
            counts[sample.name] += count
    if "requests" not in counts:
        return None
    requests, errors = (counts[name] - counts[names.shed] for name in ("requests", "errors"))
    totals |= {"finished": prompts[math.inf], "prompt_tokens": counts[total]}
    in_flight = now.get("running", 0) + now.get("waiting", 0)
    return Usage(requests, errors, prompts, counts[total], counts[names.tool_calls.name], adapters, totals, in_flight)


def added(a: Usage, b: Usage) -> Usage:
    prompts, totals = Counter(a.prompts), Counter(a.totals)
    prompts.update(b.prompts)
    totals.update(b.totals)
    counts = a.requests + b.requests, a.errors + b.errors, prompts, a.prompt_tokens + b.prompt_tokens
    return Usage(*counts, a.tool_calls + b.tool_calls, a.adapters | b.adapters, totals)


def without(used: Usage | None, own: Counter[str]) -> Usage | None:
    """Take the launcher's own requests out."""
    return used and used._replace(
        requests=used.requests - own["sent"],
        errors=used.errors - own["failed"],
        totals={name: value - own[name] for name, value in used.totals.items()},
    )


def of_reply(text: str) -> dict[str, int]:
    """Return what one answered request adds to the totals."""
    tokens = {name: int(count) for name, count in _TOKENS_USED.findall(text)}
    return {"finished": 1, "prompt_tokens": tokens.get("prompt", 0), "output_tokens": tokens.get("completion", 0)}
