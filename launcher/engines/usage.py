"""What an engine's /metrics say of the requests that it has answered. Pure."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from launcher.engines import metrics
from launcher.engines.interface import Engine

_UNCOUNTED = ("401", "429")  # A revoked key and a rate limit are meant to refuse.


class Usage(NamedTuple):
    """The counts are since the engine's start."""

    requests: int
    errors: int
    prompts: Mapping[float, int]  # A length maps to the number of prompts that were no longer.
    prompt_tokens: float
    tool_calls: float
    adapters: set[str]


def parse(engine: Engine, text: str) -> Usage | None:
    """Return None where the engine has not counted a single request, since our probes should be there."""
    names = engine.usage
    buckets, total = f"{names.prompts}_bucket", f"{names.prompts}_sum"
    wanted = filter(None, (names.responses, buckets, total, names.shed, names.tool_calls.name, names.adapters.name))
    counts, prompts, adapters = Counter[str](), Counter[float](), set[str]()
    for sample in metrics.samples(text, list(wanted)):
        labels, count = sample.labels, int(sample.value)
        if sample.name == names.responses:
            if labels.get("method") == "POST" and (status := labels.get(names.status_label, "")) not in _UNCOUNTED:
                counts.update(requests=count, errors=count * status.startswith(("4", "5")))
        elif sample.name == buckets:
            prompts[float(labels["le"])] += count
        elif sample.name == names.adapters.name:
            adapters.update(filter(None, labels.get(names.adapters.label, "").split(",")))
        elif sample.name != names.tool_calls.name or labels.get(names.tool_calls.label) == names.tool_calls.value:
            counts[sample.name] += count
    if "requests" not in counts:
        return None
    requests, errors = (counts[name] - counts[names.shed] for name in ("requests", "errors"))
    return Usage(requests, errors, prompts, counts[total], counts[names.tool_calls.name], adapters)
