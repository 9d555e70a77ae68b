"""What an arm pays for its gain: the other metrics that it makes worse."""

import math
from statistics import fmean

from launcher.storage import Json
from launcher.sweep.judge import statistics
from launcher.sweep.judge.statistics import METRICS, Comparison

_WATCHED = (
    ("output_throughput",),
    *(tuple(f"{kind}_{part}_ms" for kind in ("median", "p99", "mean")) for part in ("ttft", "tpot", "itl", "e2el")),
    ("joules_per_token",),
)
_PLAINLY_WORSE = math.log(1.1)  # A loss of this size in every round is told, even if few rounds cannot prove it.


def of(cells: list[Json], arm: str, control: str, judged_by: str, margin: float) -> list[Comparison]:
    """Return the largest loss of each kind, at the loads that both were measured at."""
    found = []
    for family in _WATCHED:
        rows = (_loss(cells, arm, control, metric, margin) for metric in family if metric != judged_by)
        if losses := [row for row in rows if row]:
            found.append(max(losses, key=lambda row: abs(row.change or 0)))
    return found


def _loss(cells: list[Json], arm: str, control: str, metric: str, margin: float) -> Comparison | None:
    ratios = statistics.log_ratios(cells, arm, control, metric).values()
    numbers = sorted({number for by_round in ratios for number in by_round})
    rounds = [fmean(by_round[number] for by_round in ratios if number in by_round) for number in numbers]
    row = statistics.paired(Comparison(arm, None, None, metric), rounds, 1, margin)
    is_plain = rounds and all((-ratio if METRICS[metric] else ratio) > _PLAINLY_WORSE for ratio in rounds)
    return row if row.verdict == "worse" or is_plain else None
