"""What clients ask of an engine and how often it fails them, from its metrics. Pure."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from launcher.engines import metrics
from launcher.engines.usage import Usage
from launcher.state import shape
from launcher.state.status import LEAST_ERRORS, Traffic

# "Recent" is the last minute, or as much of the last five as it takes to see this many requests.
_RECENT, _OLDEST, _ENOUGH = 60.0, 300.0, 2 * LEAST_ERRORS


class Meter:
    """Counts over all the starts of a run. The launcher's own requests stay out."""

    def __init__(self, so_far: Traffic | None) -> None:
        self.traffic = so_far
        self._last: Usage | None = None
        self._pauses = 0
        self._counts = (so_far.requests, so_far.errors) if so_far else (0, 0)
        self._history: deque[tuple[float, int, int]] = deque()

    def begin(self, now: float, usage: Usage | None) -> None:
        """Count from this reading of a new engine."""
        self._last = None
        self._history.clear()
        self.see(now, usage)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The checks send long prompts and tools, which must not be taken for clients'."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses, self._last = self._pauses - 1, None

    def see(self, now: float, usage: Usage | None) -> None:
        if usage is None or self._pauses:
            return
        last, self._last, traffic = self._last or usage, usage, self.traffic or Traffic()
        # These may dip for a moment, since we count a request of ours before the engine does.
        self._counts = self._counts[0] + usage.requests - last.requests, self._counts[1] + usage.errors - last.errors
        errors = max(0, self._counts[1])
        totals = _added(traffic.totals, last, usage, now - self._history[-1][0] if self._history else 0)
        self.traffic = Traffic(
            requests=max(errors, self._counts[0]),
            errors=errors,
            longest_prompt=max(traffic.longest_prompt, _longest_prompt(last, usage)),
            has_tool_calls=traffic.has_tool_calls or usage.tool_calls > last.tool_calls,
            adapters=tuple(sorted({*traffic.adapters, *usage.adapters})),
            shape=shape.of_totals(totals),
            totals=totals,
        )
        self._history.append((now, self.traffic.requests, errors))
        while len(self._history) > 1 and self._can_spare_oldest(now):
            self._history.popleft()

    def _can_spare_oldest(self, now: float) -> bool:
        at, requests, _ = self._history[1]
        return now - at >= _OLDEST or (now - at >= _RECENT and self._history[-1][1] - requests >= _ENOUGH)

    @property
    def recent(self) -> Traffic:
        if not self._history:
            return Traffic()
        (_, requests_then, errors_then), (_, requests, errors) = self._history[0], self._history[-1]
        errors = max(0, errors - errors_then)
        return Traffic(max(errors, requests - requests_then), errors)

    @property
    def error_share(self) -> float | None:
        recent = self.recent
        return round(recent.errors / recent.requests, 3) if recent.requests else None

    @property
    def trouble(self) -> str:
        return "most of its clients' recent requests have failed" if self.recent.mostly_fails else ""


def _added(totals: dict[str, float], before: Usage, after: Usage, elapsed: float) -> dict[str, float]:
    """Return the totals with what clients have asked for between two readings."""
    rise = metrics.change(before.totals, after.totals)
    busy_seconds, finished = rise.pop("seconds", 0), rise.get("finished", 0)
    if not (finished or after.in_flight):
        return totals
    # A burst may come and go between two readings of the gauges. Little's law gives its mean.
    in_flight = max(after.in_flight, min(finished, round(busy_seconds / elapsed)) if elapsed else 0)
    rise |= {"in_flight": in_flight, "in_flight_squared": in_flight**2}
    return totals | {name: totals.get(name, 0) + value for name, value in rise.items()}


def _longest_prompt(before: Usage, after: Usage) -> int:
    """Return a length that some prompt has reached for certain. The engine tells only a histogram and the sum."""
    tokens, lower, seen, longest = after.prompt_tokens - before.prompt_tokens, 0.0, 0.0, 0.0
    for bound, count in sorted(after.prompts.items()):
        if (within := count - before.prompts.get(bound, 0) - seen) > 0:
            longest = max(lower + 1, tokens / within)
            tokens, seen = tokens - within * bound, seen + within
        lower = bound
    return math.floor(longest)
