"""The control against its own earlier nights, which shows a regression that hits every arm alike."""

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

ENOUGH_NIGHTS = 5  # This many nights show the spread, and a level that holds for as many is the new normal.
_REMEMBERED_NIGHTS = 10
_FALSE_ALARM_LEVEL = 0.002  # The level is two-sided, so one night in a thousand falls this far by chance.
_CLOCK_TOLERANCE = 0.02
_WORKLOAD = ("output_tokens", "prompts", "bench_cmd", "bench_args", "objective")


@dataclass(frozen=True)
class Drift:
    last_good: str  # This is a sweep's id.
    change: float  # The control's metric has changed by this much.
    limit: float
    nights: int  # It was held against the mean of this many nights.
    has_fallen: bool
    differences: tuple[Difference, ...] = ()


def judge(levels: dict[str, float], metric: str, drift: float, margin: float) -> Drift | None:
    """Judge the level of the last night. `levels` are logarithms, by sweep, oldest first."""
    good: dict[str, float] = {}
    bad: dict[str, float] = {}
    verdict = None
    for night, level in levels.items():
        verdict = _against(level, good, metric, drift, margin) if good else None
        if verdict and verdict.has_fallen:
            bad[night] = level
        else:
            good, bad = good | {night: level}, {}
        if len(bad) == ENOUGH_NIGHTS:
            good, bad = bad, {}
    return verdict


def _against(level: float, good: dict[str, float], metric: str, drift: float, margin: float) -> Drift:
    def held_against(levels: Sequence[float], limit: float) -> Drift:
        change = math.expm1(level - fmean(levels))
        return Drift(list(good)[-1], change, limit, len(levels), (-change if METRICS[metric] else change) > limit)

    recent = list(good.values())[-_REMEMBERED_NIGHTS:]
    plain, count = held_against(recent[-1:], drift), len(recent)
    if plain.has_fallen or count < ENOUGH_NIGHTS:
        return plain
    reach = statistics.critical(count - 1, _FALSE_ALARM_LEVEL) * math.sqrt(
        statistics.variance(recent) * (1 + 1 / count)
    )
    limit = max(margin, abs(math.expm1(-reach if METRICS[metric] else reach)))
    return held_against(recent, limit) if limit < drift else plain


def drift_of(sweep: Sweep, earlier: Sequence[Sweep], metric: str) -> Drift | None:
    """`earlier` is newest first. None where no earlier night put the same load on the same control."""
    facts = sweep.read()
    alike = [other for other in reversed(earlier) if _workload(other.read()) == _workload(facts)]
    nights = {night.id: _levels(night, metric) for night in (*alike, sweep)}
    points = max((nights[other.id].keys() & nights[sweep.id].keys() for other in alike), key=len, default=set())
    if not points:
        return None
    levels = {night: fmean(map(found.__getitem__, points)) for night, found in nights.items() if points <= set(found)}
    verdict = judge(levels, metric, facts.get("drift", DRIFT), facts["margin"])
    return verdict and replace(verdict, differences=tuple(_differences(Sweep(verdict.last_good), sweep)))


def _workload(facts: Json) -> list[object]:
    data = facts.get("dataset") or {}
    ends = facts["concurrency"] if facts["metric"] == "capacity" else None
    return [facts["arms"][0], ends, data.get("digest") or data.get("name"), *(facts.get(k) or None for k in _WORKLOAD)]


def _levels(sweep: Sweep, metric: str) -> dict[Point, float]:
    method = replace(Method.of(sweep.read()), metric=metric)
    by_point: dict[Point, list[float]] = {}
    for (point, _), value in statistics.logs(method.observations(sweep.cells()), method.arms[0], metric).items():
        by_point.setdefault(point, []).append(value)
    return {point: fmean(values) for point, values in by_point.items()}


def _differences(then: Sweep, now: Sweep) -> list[Difference]:
    control = now.read()["arms"][0]
    found = diff.compare(*(store.read(night).get(control, {}) for night in (then, now)))
    before, after = _clock(then, control), _clock(now, control)
    if before and after and abs(after / before - 1) > _CLOCK_TOLERANCE:
        found.append(Difference("clocks", "SM clock, MHz", before, after))
    return found


def _clock(sweep: Sweep, arm: str) -> int | None:
    clocks = statistics.logs(sweep.cells(), arm, "sm_clock_mhz").values()
    return round(math.exp(fmean(clocks))) if clocks else None
