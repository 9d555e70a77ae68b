"""The shape of the traffic that a run, or a name, has served."""

import itertools
from collections import defaultdict
from collections.abc import Mapping

from launcher.state import runs
from launcher.state.status import Shape, Status

_LEAST_REQUESTS, _ENOUGH_REQUESTS = 5, 100
_RUNS_SEARCHED = 500


def of_totals(totals: Mapping[str, float]) -> Shape | None:
    """The figures have two digits, so that steady traffic keeps one shape."""
    total = defaultdict(float, totals)
    if (requests := total["finished"]) < _LEAST_REQUESTS or total["output_tokens"] < requests:
        return None
    prompt_tokens = max(1, total["prompt_tokens"])
    return Shape(
        requests=round(requests),
        input_tokens=_rounded(prompt_tokens / requests),
        output_tokens=_rounded(total["output_tokens"] / requests),
        # Most requests come in the busy moments, so each moment is weighted by its own number of them.
        concurrency=_rounded(total["in_flight_squared"] / max(1, total["in_flight"])),
        cached_share=round(min(1, total["cache_hits"] / prompt_tokens), 2) if total["cache_queries"] else None,
    )


def _rounded(number: float) -> int:
    return max(1, round(float(f"{number:.2g}")))


def of_name(name: str) -> Shape | None:
    """Go by the live runs, and by earlier ones as far as it takes to have seen enough."""
    stored = itertools.islice(runs.newest_first(), _RUNS_SEARCHED)
    statuses = [Status.from_json(status) for _, status in stored if status["name"] == name]
    totals: dict[str, float] = defaultdict(float)
    for status in sorted(statuses, key=lambda status: status.has_ended):
        if status.has_ended and totals["finished"] >= _ENOUGH_REQUESTS:
            break
        for key, value in status.traffic.totals.items() if status.traffic else ():
            totals[key] += value
    return of_totals(totals)
