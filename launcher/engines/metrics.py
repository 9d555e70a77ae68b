"""An engine's /metrics, by our names. What is missing, or no finite number, is absent, never zero. Pure."""

import math
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from launcher.engines.interface import Engine

if TYPE_CHECKING:
    from prometheus_client.samples import Sample

Metrics = dict[str, float]
Ranks = dict[str, Metrics]  # The keys are the data-parallel ranks, in order.
RECENT = 60.0
TOKENS = ("generated", "prompt_tokens", "steps")
PROGRESS = (*TOKENS, "kv_usage")  # KV usage is the one sign of life during a long prefill.
_LEAST_QUERIES = 64  # A hit rate over fewer prompt tokens says nothing.
_NOT_SUMMED = {"kv_usage": max, "awake": min}
_LONGEST_LINE = 4096


def parse(engine: Engine, text: str) -> Ranks:
    parts = {
        f"{theirs}_{part}": f"{ours}_{part}" for theirs, ours in engine.histograms.items() for part in ("sum", "count")
    }
    names = [*((theirs, ours) for ours, theirs in engine.metrics.items()), *parts.items()]
    values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for sample in samples(text, [theirs for theirs, _ in names]):
        if sample.labels.get("sleep_state", "awake") == "awake":
            values[sample.labels.get(engine.rank_label, "")][sample.name].append(sample.value)
    ranks = {
        rank: {ours: _combine(ours, found[theirs]) for theirs, ours in names if theirs in found}
        for rank, found in sorted(values.items(), key=lambda item: (len(item[0]), item[0]))
    }
    if len(ranks) > 1 and "" in ranks:  # Metrics without a rank are the server's own.
        shared = ranks.pop("")
        next(iter(ranks.values())).update(shared)
    if (series := engine.open_requests).name and (counted := list(samples(text, [series.name]))):
        only = ranks.setdefault("", {})
        requests = sum(sample.value for sample in counted if sample.labels.get(series.label) == series.value)
        only["waiting"] = min(only.get("waiting", 0), requests)
        only["running"] = requests - only["waiting"]
    return ranks


def samples(text: str, names: list[str]) -> "Iterator[Sample]":
    """Parse line by line, so that a bad line loses only itself, and the hundreds that we do not need cost nothing."""
    from prometheus_client.parser import text_string_to_metric_families

    wanted = rf"\n((?:{'|'.join(map(re.escape, names))})[{{ ].{{0,{_LONGEST_LINE}}})$"
    for line in re.findall(wanted, "\n" + text, re.MULTILINE):
        with suppress(ValueError, LookupError, OverflowError):
            for family in text_string_to_metric_families(line):
                yield from (sample for sample in family.samples if math.isfinite(sample.value))


def _combine(name: str, values: list[float]) -> float:
    return float(_NOT_SUMMED[name](values) if name in _NOT_SUMMED else sum(values))


def total(ranks: Ranks) -> Metrics:
    """Counters and queues add up; the KV cache's usage is that of the fullest rank."""
    names = dict.fromkeys(name for metrics in ranks.values() for name in metrics)
    sums = {name: _combine(name, [metrics[name] for metrics in ranks.values() if name in metrics]) for name in names}
    return {name: value for name, value in sums.items() if math.isfinite(value)}


def change(before: Mapping[str, float], after: Mapping[str, float]) -> Metrics:
    return {name: value - before[name] for name, value in after.items() if name in before}


class Recent:
    """Means over the last minute."""

    def __init__(self) -> None:
        self._changes: deque[tuple[float, Metrics]] = deque()

    def add(self, now: float, rise: Metrics) -> None:
        self._changes.append((now, rise))
        while self._changes[0][0] < now - RECENT:
            self._changes.popleft()

    def summary(self) -> dict[str, float | None]:
        queries = self._sum("cache_queries")
        # One gap between outputs covers a token and the drafts that were accepted with it.
        return {
            "ttft_ms": self._mean("ttft_sum", "ttft_count"),
            "tpot_ms": self._mean("gap_sum", "gap_count", "accepted"),
            "cache_hit_rate": round(self._sum("cache_hits") / queries, 3) if queries >= _LEAST_QUERIES else None,
        }

    def _sum(self, *names: str) -> float:
        return sum(rise.get(name, 0) for _, rise in self._changes for name in names)

    def _mean(self, seconds: str, *counts: str) -> float | None:
        spent, count = self._sum(seconds), self._sum(*counts)
        return round(1000 * spent / count, 1) if spent > 0 and count > 0 else None
