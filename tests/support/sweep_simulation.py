"""Seeded sweeps of invented measurements, scheduled and judged by the product's own code.

For the figures: .venv/bin/python tests/support/sweep_simulation.py [SWEEPS]
"""

import math
import random
import sys
from statistics import fmean

from launcher.sweep.judge.method import Method, looks_of

METRIC = "output_throughput"


def one_round(rng, number, gains, night=1.0):
    """5% drift between rounds, 2% noise for each start, and 1% for each of its cells."""
    drift, cells = rng.gauss(0, 0.05), []
    for arm, gain in gains.items():
        start = rng.gauss(0, 0.02)
        for concurrency in (1, 4):
            value = night * concurrency * gain * math.exp(drift + start + rng.gauss(0, 0.01))
            point = {"arm": arm, "round": number, "concurrency": concurrency, "input_tokens": 1}
            cells.append(point | {"ok": True, "metrics": {METRIC: value}})
    return cells


def one_sweep(rng, gains, least_rounds, rounds):
    """Each arm's overall row."""
    gains = {str(arm): gain for arm, gain in enumerate(gains)}
    method, cells = Method(tuple(gains), METRIC, 0.02, looks_of(least_rounds, rounds)), []
    control, *undecided = gains
    for number in range(1, rounds + 1):
        cells += one_round(rng, number, {arm: gains[arm] for arm in (control, *undecided)})
        if number in method.looks and not (undecided := method.undecided(undecided, cells, number)):
            break
    return [row for row in method.compare(cells) if row.concurrency is None]


def figures(arms, sweeps, least_rounds=4, rounds=12):
    """The shares of false verdicts and of 5% and 10% gains found, and the mean rounds for the 10%."""
    rng = random.Random(arms)
    none, five, ten = (
        [one_sweep(rng, [1] * (arms - 1) + [gain], least_rounds, rounds) for _ in range(sweeps)]
        for gain in (1, 1.05, 1.1)
    )
    false = fmean(any(row.verdict in ("better", "worse") for row in rows) for rows in none)
    found = [fmean(rows[-1].verdict == "better" for rows in results) for results in (five, ten)]
    return false, *found, fmean(rows[-1].rounds for rows in ten)


if __name__ == "__main__":
    print("rounds  arms  false  5% found  10% found  rounds for 10%")
    for name, rounds in {"4-12": (4, 12), "6": (0, 6)}.items():
        for arms in (2, 3, 4):
            false, five, ten, taken = figures(arms, int(sys.argv[1]) if sys.argv[1:] else 4000, *rounds)
            print(f"{name:6}  {arms:4}  {false:5.1%}  {five:8.1%}  {ten:9.1%}  {taken:14.2f}", flush=True)
