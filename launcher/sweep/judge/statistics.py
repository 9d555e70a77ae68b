"""Verdicts. The unit of replication is the engine start, so each round gives one number per comparison."""

import functools
import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from launcher.storage import Json

ALPHA = 0.05
LEAST_ROUNDS = 2  # One round has no spread.
# Pocock's level for each of up to this many looks, which together err at most ALPHA of the time.
_POCOCK = {1: ALPHA, 2: 0.0294, 3: 0.0221, 4: 0.0182, 5: 0.0157, 6: 0.0142, 8: 0.012, 10: 0.0106, 20: 0.0075}
MOST_LOOKS = max(_POCOCK)
_MOST_ROUNDS_SUGGESTED = 200
_LATENCIES = [
    f"{kind}_{part}_ms" for part in ("ttft", "tpot", "itl", "e2el") for kind in ("mean", "median", "p90", "p95", "p99")
]
# Whether more is better.
METRICS = {
    **dict.fromkeys(("output_throughput", "request_throughput", "total_token_throughput", "acceptance"), True),
    **dict.fromkeys(("capacity", "goodput"), True),
    **dict.fromkeys((*_LATENCIES, "ms_per_round", "joules_per_token"), False),
}
# A point has the concurrency and input tokens, and then output tokens and request rate if either is an axis.
Point = tuple[Any, ...]
Ratios = dict[Point, dict[int, float]]  # Each round maps to log(arm / control).


@dataclass(frozen=True)
class Comparison:
    arm: str
    concurrency: int | None
    input_tokens: int | None
    metric: str
    change: float | None = None  # This is the metric's change, as a fraction.
    low: float | None = None
    high: float | None = None
    verdict: str = "unclear"
    rounds: int = 0
    rounds_needed: int | None = None
    missing_cells: int = 0  # The control has these cells, and the arm had them in no round.
    output_tokens: int | None = None
    request_rate: float | None = None
    off_scale: bool = False  # A side was beyond what the sweep could measure, so the change may be larger.
    fails_quality: bool = False


def point_of(cell: Json) -> Point:
    further = cell.get("output_tokens"), cell.get("request_rate")
    return (cell["concurrency"], cell["input_tokens"], *(further if any(further) else ()))


def point_fields(point: Point) -> Json:
    return dict(zip(("concurrency", "input_tokens", "output_tokens", "request_rate"), point, strict=False))


@functools.cache
def critical(freedom: float, level: float) -> float:
    """Return Student's t for a two-sided interval."""
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 1 - level / 2))


def variance(samples: Sequence[float]) -> float:
    mean = fmean(samples)
    return math.fsum((sample - mean) ** 2 for sample in samples) / (len(samples) - 1)


def logs(cells: Iterable[Json], arm: str, metric: str) -> dict[tuple[Point, int], float]:
    """Return the logarithms of the arm's valid cells, by point and round."""
    usable = (cell for cell in cells if cell["arm"] == arm and cell["ok"] and (cell["metrics"].get(metric) or 0) > 0)
    return {(point_of(cell), cell["round"]): math.log(cell["metrics"][metric]) for cell in usable}


def log_ratios(cells: Iterable[Json], arm: str, control: str, metric: str) -> Ratios:
    cells = list(cells)
    ours, theirs = logs(cells, arm, metric), logs(cells, control, metric)
    ratios: Ratios = {}
    for point, number in ours.keys() & theirs.keys():
        ratios.setdefault(point, {})[number] = ours[point, number] - theirs[point, number]
    return ratios


def by_round(ratios: Ratios) -> list[float]:
    """Return the mean over cells, for the rounds that have every cell: a mean over fewer would compare other work."""
    whole = set.intersection(*map(set, ratios.values())) if ratios else set()
    return [fmean(cell[number] for cell in ratios.values()) for number in sorted(whole)]


def _interval(mean: float, half: float) -> list[float]:
    return [math.expm1(min(value, 50)) for value in (mean, mean - half, mean + half)]


def _verdict(metric: str, mean: float, half: float, margin: float) -> str:
    change, low, high = _interval(mean, half)
    if abs(change) > margin and not low <= 0 <= high:
        return "better" if (change > 0) == METRICS[metric] else "worse"
    return "same" if -margin <= low and high <= margin else "unclear"


def _judged(blank: Comparison, mean: float, half: float, margin: float, rounds: int) -> Comparison:
    change, low, high = _interval(mean, half)
    verdict = _verdict(blank.metric, mean, half, margin)
    return replace(blank, change=change, low=low, high=high, verdict=verdict, rounds=rounds)


def paired(blank: Comparison, samples: Sequence[float], tests: int, margin: float, looks: int = 1) -> Comparison:
    """The interval holds at every one of the looks, and for all the tests at once (Bonferroni)."""
    count = len(samples)
    if count < LEAST_ROUNDS:
        change = math.expm1(samples[0]) if samples else None
        return replace(blank, change=change, rounds=count, rounds_needed=LEAST_ROUNDS)
    mean, spread = fmean(samples), math.sqrt(variance(samples))
    level = next(level for most, level in _POCOCK.items() if looks <= most) / tests

    def half(rounds: int) -> float:
        return critical(rounds - 1, level) * spread / math.sqrt(rounds)

    def tells(rounds: int) -> bool:
        return _verdict(blank.metric, mean, half(rounds), margin) != "unclear"

    result = _judged(blank, mean, half(count), margin, count)
    if result.verdict != "unclear":
        return replace(result, verdict="unclear") if result.off_scale and result.verdict == "same" else result
    more = range(count + 1, _MOST_ROUNDS_SUGGESTED + 1)
    enough = bisect_left(more, True, key=tells)
    return replace(result, rounds_needed=more[enough] if enough < len(more) else None)


def _off_scale(cells: list[Json], arm: str, control: str) -> set[Point]:
    return {point_of(cell) for cell in cells if cell.get("off_scale") and cell["arm"] in (arm, control)}


def overall(cells: list[Json], arm: str, arms: Sequence[str], metric: str, margin: float, looks: int = 1) -> Comparison:
    ratios = log_ratios(cells, arm, arms[0], metric)
    missing = len({point for point, _ in logs(cells, arms[0], metric)} - ratios.keys())
    blank = Comparison(arm, None, None, metric, missing_cells=missing, off_scale=bool(_off_scale(cells, arm, arms[0])))
    row = paired(blank, by_round(ratios), len(arms) - 1, margin, looks)
    if missing and row.verdict != "worse":  # An arm cannot win by failing the hard cells.
        return replace(row, verdict="unclear", rounds_needed=None)
    return row


def arm_rows(
    cells: list[Json], arm: str, arms: Sequence[str], metric: str, margin: float, looks: int = 1
) -> list[Comparison]:
    """Return the overall row, then the cells' rows, which are corrected for their own larger number."""
    points = sorted(set(map(point_of, cells)))
    ratios, off_scale = log_ratios(cells, arm, arms[0], metric), _off_scale(cells, arm, arms[0])
    rows = [overall(cells, arm, arms, metric, margin, looks)]
    for point in points:
        blank = Comparison(arm, metric=metric, off_scale=point in off_scale, **point_fields(point))
        rows.append(paired(blank, list(ratios.get(point, {}).values()), (len(arms) - 1) * len(points), margin, looks))
    return rows


def compare(cells: list[Json], arms: Sequence[str], metric: str, margin: float) -> list[Comparison]:
    return [row for arm in arms[1:] for row in arm_rows(cells, arm, arms, metric, margin)]


def compare_nights(
    now: list[Json], before: list[Json], arms: Sequence[str], metric: str, margin: float
) -> list[Comparison]:
    """Return how each arm's ratio to the control has moved, by Welch's test. Whole nights drift; ratios do not."""
    control, *others = arms
    rows = []
    for arm in others:
        nights = [log_ratios(cells, arm, control, metric) for cells in (now, before)]
        new, old = (
            by_round({point: night[point] for point in nights[0].keys() & nights[1].keys()}) for night in nights
        )
        row = Comparison(arm, None, None, metric)
        if min(len(new), len(old)) >= LEAST_ROUNDS:
            shares = [(variance(night) / len(night), len(night)) for night in (new, old)]
            total = sum(share for share, _ in shares)
            freedom = total**2 / sum(share**2 / (count - 1) for share, count in shares) if total > 1e-30 else 1
            half = critical(freedom, ALPHA / len(others)) * math.sqrt(total)
            row = _judged(row, fmean(new) - fmean(old), half, margin, len(new))
        rows.append(row)
    return rows
