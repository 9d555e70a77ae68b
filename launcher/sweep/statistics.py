"""Verdicts. The unit of replication is the engine start, so each round gives one number per comparison."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, variance

from launcher.storage import Json

ALPHA = 0.05
_MOST_ROUNDS_SUGGESTED = 200
_LATENCIES = [
    f"{kind}_{part}_ms" for part in ("ttft", "tpot", "itl", "e2el") for kind in ("mean", "median", "p90", "p99")
]
# Whether more is better.
METRICS = {
    **dict.fromkeys(("output_throughput", "request_throughput", "total_token_throughput", "acceptance"), True),
    **dict.fromkeys((*_LATENCIES, "ms_per_round", "joules_per_token"), False),
}
Point = tuple[int, int]  # concurrency, input tokens
Ratios = dict[Point, dict[int, float]]  # log(arm / control), by round


@dataclass(frozen=True)
class Comparison:
    arm: str
    concurrency: int | None
    input_tokens: int | None
    metric: str
    change: float | None = None  # of the metric, as a fraction
    low: float | None = None
    high: float | None = None
    verdict: str = "unclear"
    rounds: int = 0
    rounds_needed: int | None = None
    missing_cells: int = 0  # that the control has, and the arm had in no round


def _critical(freedom: float, tests: int) -> float:
    """Student's t for a two-sided interval, with Bonferroni's correction."""
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 1 - ALPHA / tests / 2))


def log_ratios(cells: Iterable[Json], arm: str, control: str, metric: str) -> Ratios:
    usable = (cell for cell in cells if cell["ok"] and (cell["metrics"].get(metric) or 0) > 0)
    values = {(c["arm"], (c["concurrency"], c["input_tokens"]), c["round"]): c["metrics"][metric] for c in usable}
    ratios: Ratios = {}
    for (label, point, number), value in sorted(values.items()):
        if label == arm and (reference := values.get((control, point, number))):
            ratios.setdefault(point, {})[number] = math.log(value / reference)
    return ratios


def by_round(ratios: Ratios) -> list[float]:
    """The mean over cells, for the rounds that have every cell: a mean over fewer would compare other work."""
    whole = set.intersection(*map(set, ratios.values())) if ratios else set()
    return [fmean(cell[number] for cell in ratios.values()) for number in sorted(whole)]


def _judged(blank: Comparison, mean: float, half: float, margin: float, rounds: int) -> Comparison:
    change, low, high = (math.expm1(min(value, 50)) for value in (mean, mean - half, mean + half))
    verdict = "same" if -margin <= low and high <= margin else "unclear"
    if abs(change) > margin and not low <= 0 <= high:
        verdict = "better" if (change > 0) == METRICS[blank.metric] else "worse"
    return replace(blank, change=change, low=low, high=high, verdict=verdict, rounds=rounds)


def paired(blank: Comparison, samples: Sequence[float], tests: int, margin: float) -> Comparison:
    count = len(samples)
    if count < 2:
        return replace(blank, change=math.expm1(samples[0]) if samples else None, rounds=count, rounds_needed=3)
    mean, spread = fmean(samples), math.sqrt(variance(samples))

    def after(rounds: int) -> Comparison:
        return _judged(blank, mean, _critical(rounds - 1, tests) * spread / math.sqrt(rounds), margin, rounds)

    if (result := after(count)).verdict != "unclear":
        return result
    more = range(count + 1, _MOST_ROUNDS_SUGGESTED + 1)
    return replace(result, rounds_needed=next((rounds for rounds in more if after(rounds).verdict != "unclear"), None))


def compare(cells: list[Json], arms: Sequence[str], metric: str, margin: float) -> list[Comparison]:
    """Each arm's overall row, then its cells' rows, which are corrected for their own larger number."""
    control, *others = arms
    points = sorted({(cell["concurrency"], cell["input_tokens"]) for cell in cells})
    rows, expected = [], log_ratios(cells, control, control, metric)
    for arm in others:
        ratios = log_ratios(cells, arm, control, metric)
        blank = Comparison(arm, None, None, metric, missing_cells=len(expected.keys() - ratios.keys()))
        overall = paired(blank, by_round(ratios), len(others), margin)
        if overall.missing_cells and overall.verdict != "worse":  # an arm cannot win by failing the hard cells
            overall = replace(overall, verdict="unclear", rounds_needed=None)
        rows.append(overall)
        for point in points:
            samples = list(ratios.get(point, {}).values())
            rows.append(paired(Comparison(arm, *point, metric), samples, len(others) * len(points), margin))
    return rows


def compare_nights(
    now: list[Json], before: list[Json], arms: Sequence[str], metric: str, margin: float
) -> list[Comparison]:
    """How each arm's ratio to the control has moved, by Welch's test. Whole nights drift; ratios do not."""
    control, *others = arms
    rows = []
    for arm in others:
        nights = [log_ratios(cells, arm, control, metric) for cells in (now, before)]
        new, old = (
            by_round({point: night[point] for point in nights[0].keys() & nights[1].keys()}) for night in nights
        )
        row = Comparison(arm, None, None, metric)
        if min(len(new), len(old)) > 1:
            shares = [(variance(night) / len(night), len(night)) for night in (new, old)]
            total = sum(share for share, _ in shares)
            freedom = total**2 / sum(share**2 / (count - 1) for share, count in shares) if total > 1e-30 else 1
            row = _judged(
                row, fmean(new) - fmean(old), _critical(freedom, len(others)) * math.sqrt(total), margin, len(new)
            )
        rows.append(row)
    return rows
