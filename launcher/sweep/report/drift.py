"""An arm against its own earlier nights. The reference moves down only when a person accepts a sweep."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from launcher.state import diff
from launcher.state.diff import Difference
from launcher.storage import Json
from launcher.sweep import store
from launcher.sweep.judge import statistics
from launcher.sweep.judge.method import Method
from launcher.sweep.judge.statistics import METRICS, Point
from launcher.sweep.spec import DRIFT
from launcher.sweep.store import Sweep

ENOUGH_NIGHTS = 5  # This many nights show the spread.
_REMEMBERED_NIGHTS = 10
_FALSE_ALARM_LEVEL = 0.002  # The level is two-sided, so one night in a thousand falls this far by chance.
_CLOCK_TOLERANCE = 0.02
_WORKLOAD = ("output_tokens", "prompts", "bench_cmd", "bench_args", "objective", "cached_share")


@dataclass(frozen=True)
class Drift:
    last_good: str  # This is a sweep's id.
    change: float  # The metric has changed by this much.
    limit: float
    nights: int  # It was held against the mean of this many nights.
    has_fallen: bool
    differences: tuple[Difference, ...] = ()


def judge(levels: dict[str, float], metric: str, drift: float, margin: float) -> Drift | None:
    """Judge the level of the last night. `levels` are logarithms, by sweep, oldest first."""
    good: dict[str, float] = {}
    verdict = None
    for night, level in levels.items():
        verdict = _against(level, good, metric, drift, margin) if good else None
        if not (verdict and verdict.has_fallen):
            good[night] = level
    return verdict


def _against(level: float, good: dict[str, float], metric: str, drift: float, margin: float) -> Drift:
    def held_against(nights: Sequence[str], limit: float) -> Drift:
        change = math.expm1(level - fmean(map(good.__getitem__, nights)))
        return Drift(nights[-1], change, limit, len(nights), (-change if METRICS[metric] else change) > limit)

    recent = list(good)[-_REMEMBERED_NIGHTS:]
    plain, count = held_against(recent[-1:], drift), len(recent)
    if plain.has_fallen:
        return plain
    if (slow := held_against(_best_stretch(good, metric), drift)).has_fallen:
        return slow
    if count < ENOUGH_NIGHTS:
        return plain
    spread = math.sqrt(statistics.variance([good[night] for night in recent]) * (1 + 1 / count))
    reach = statistics.critical(count - 1, _FALSE_ALARM_LEVEL) * spread
    limit = max(margin, abs(math.expm1(-reach if METRICS[metric] else reach)))
    return held_against(recent, limit) if limit < drift else plain


def _best_stretch(good: dict[str, float], metric: str) -> list[str]:
    """Small losses add up, so the best level is remembered. A stretch of nights keeps a lucky one from setting it."""
    nights = list(good)
    stretches = (nights[max(0, end - ENOUGH_NIGHTS) : end] for end in range(1, len(nights) + 1))
    best = max if METRICS[metric] else min
    return best(stretches, key=lambda stretch: fmean(map(good.__getitem__, stretch)))


def drifts(sweep: Sweep, earlier: Sequence[Sweep], metric: str) -> dict[str, Drift]:
    """Judge the control by its level, and each other arm by its ratio to the control.

    `earlier` is newest first. An arm is left out where no earlier night put the same load on it.
    """
    facts = sweep.read()
    alike = [other for other in reversed(earlier) if _workload(other.read()) == _workload(facts)]
    cells = {night.id: observations(night, metric) for night in (*alike, sweep)}
    found = {}
    for arm in facts["arms"]:
        nights = {night: _levels(seen, arm, facts["arms"][0], metric) for night, seen in cells.items()}
        points = max((nights[other.id].keys() & nights[sweep.id].keys() for other in alike), key=len, default=set())
        whole = {night: by_point for night, by_point in nights.items() if points and points <= by_point.keys()}
        levels = {night: fmean(map(by_point.__getitem__, points)) for night, by_point in whole.items()}
        if verdict := judge(levels, metric, facts.get("drift", DRIFT), facts["margin"]):
            found[arm] = replace(verdict, differences=tuple(_differences(Sweep(verdict.last_good), sweep, arm)))
    return found


def _workload(facts: Json) -> list[object]:
    data = facts.get("dataset") or {}
    ends = facts["concurrency"] if facts["metric"] == "capacity" else None
    return [facts["arms"][0], ends, data.get("digest") or data.get("name"), *(facts.get(k) or None for k in _WORKLOAD)]


def observations(sweep: Sweep, metric: str) -> list[Json]:
    return replace(Method.of(sweep.read()), metric=metric).observations(sweep.cells())


def _levels(cells: list[Json], arm: str, control: str, metric: str) -> dict[Point, float]:
    if arm != control:
        ratios = statistics.log_ratios(cells, arm, control, metric)
        return {point: fmean(by_round.values()) for point, by_round in ratios.items()}
    by_point: dict[Point, list[float]] = {}
    for (point, _), value in statistics.logs(cells, control, metric).items():
        by_point.setdefault(point, []).append(value)
    return {point: fmean(values) for point, values in by_point.items()}


def _differences(then: Sweep, now: Sweep, arm: str) -> list[Difference]:
    found = diff.compare(*(store.setups(night).get(arm, {}) for night in (then, now)))
    before, after = _clock(then, arm), _clock(now, arm)
    if before and after and abs(after / before - 1) > _CLOCK_TOLERANCE:
        found.append(Difference("clocks", "SM clock, MHz", before, after))
    return found


def _clock(sweep: Sweep, arm: str) -> int | None:
    clocks = statistics.logs(sweep.cells(), arm, "sm_clock_mhz").values()
    return round(math.exp(fmean(clocks))) if clocks else None
