"""Seeded tunings of invented engines, steered and judged by the product's own code.

For the figures: .venv/bin/python tests/support/tuning_simulation.py [LANDSCAPES [FIRST_SEED]]
Optuna's samplers take part where it is installed.
"""

import importlib.util
import math
import random
import sys
from functools import partial
from statistics import fmean
from typing import NamedTuple

from landscapes import Blind, Served, Topped

from launcher.sweep.judge.method import Method
from launcher.tune.search import Search
from launcher.tune.space import Trial

STARTS, MARGIN, METRIC = 20, 0.02, "output_throughput"
PEERS_ROUNDS = 4
GIVEN_UP_AT, GIVEN_UP_AS = math.log(1.3), math.log(1.5)


class Result(NamedTuple):
    found: float  # The finalist has this share of the best possible.
    kept: float  # So do the settings that the user ends with.
    is_better: bool
    is_covered: bool | None
    starts: int


def measured(landscape, rng, candidate, leader=None):
    if (truth := landscape.truth(candidate)) is None:
        return Trial(candidate)
    score, signals = truth + rng.gauss(0, landscape.noise), landscape.signals(candidate)
    if leader and score < leader.score - GIVEN_UP_AT:
        return Trial(candidate, leader.score - GIVEN_UP_AS, signals=signals)
    return Trial(candidate, score, math.exp(score), may_win=True, signals=signals)


def ours(landscape, rng):
    """Each strategy returns its finalist, the starts that it has made, and the rounds that it wants."""
    trials = [measured(landscape, rng, landscape.space.present)]
    while candidate := (search := Search(landscape.space, trials, STARTS, MARGIN)).next():
        trials.append(measured(landscape, rng, candidate, search.leader))
    return search.finalist, len(trials), search.rounds


def best_of(trials):
    best = max((trial for trial in trials if trial.may_win), key=lambda trial: trial.score)
    return (None if best is trials[0] else best.candidate), len(trials), PEERS_ROUNDS


def at_random(landscape, rng):
    others = [candidate for candidate in landscape.candidates() if candidate != landscape.space.present]
    chosen = rng.sample(others, min(len(others), STARTS - 2 * PEERS_ROUNDS - 1))
    return best_of([measured(landscape, rng, candidate) for candidate in (landscape.space.present, *chosen)])


def with_optuna(sampler, landscape, rng):
    """It gets the present settings first, and a failure as a poor score, which it learns from."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    made = getattr(optuna.samplers, sampler)(seed=rng.randrange(2**31), n_startup_trials=4)
    study, space, trials = optuna.create_study(direction="maximize", sampler=made), landscape.space, []
    study.enqueue_trial({knob.name: knob.present for knob in space.knobs})
    for _ in range(10 * STARTS):
        asked = study.ask()
        candidate = tuple(
            asked.suggest_int(knob.name, 0, len(knob.choices) - 1)
            if knob.is_ordered
            else asked.suggest_categorical(knob.name, range(len(knob.choices)))
            for knob in space.knobs
        )
        trial = next((trial for trial in trials if trial.candidate == candidate), None)  # A repeat costs no start.
        if not trial:
            trials.append(trial := measured(landscape, rng, candidate))
        study.tell(asked, trial.score if trial.may_win else trials[0].score - GIVEN_UP_AS)
        if len(trials) == STARTS - 2 * PEERS_ROUNDS:
            break
    return best_of(trials)


def confirmed(landscape, rng, finalist, rounds):
    cells = []
    for number in range(1, rounds + 1):
        drift = rng.gauss(0, landscape.drift)
        for arm, candidate in {"present": landscape.space.present, "tuned": finalist}.items():
            value = math.exp(landscape.truth(candidate) + drift + rng.gauss(0, landscape.noise))
            cell = {"arm": arm, "round": number, "concurrency": 1, "input_tokens": 1}
            cells.append(cell | {"ok": True, "metrics": {METRIC: value}})
    return Method(("present", "tuned"), METRIC, MARGIN).compare(cells)[0]


def one_tuning(strategy, kind, seed):
    landscape, rng = kind(random.Random(seed)), random.Random(-seed)
    present, best = landscape.truth(landscape.space.present), landscape.best()
    finalist, starts, rounds = strategy(landscape, rng)
    if not finalist:
        return Result(math.exp(present - best), math.exp(present - best), False, None, starts)
    row, found = confirmed(landscape, rng, finalist, rounds), landscape.truth(finalist)
    is_better, is_covered = row.verdict == "better", row.low <= math.expm1(found - present) <= row.high
    kept = found if is_better else present
    return Result(math.exp(found - best), math.exp(kept - best), is_better, is_covered, starts + 2 * rounds)


def tunings(strategy, kind, seeds):
    return [one_tuning(strategy, kind, seed) for seed in seeds]


def within_five_percent(results):
    return fmean(result.kept >= 0.95 for result in results)


def coverage(results):
    return fmean(result.is_covered for result in results if result.is_covered is not None)


if __name__ == "__main__":
    count, first = int(sys.argv[1]) if sys.argv[1:] else 1000, int(sys.argv[2]) if sys.argv[2:] else 10_000
    seeds, strategies = range(first, first + count), {"launch tune": ours, "random": at_random}
    if importlib.util.find_spec("optuna"):
        strategies |= {name: partial(with_optuna, name) for name in ("TPESampler", "GPSampler")}
    print("search       landscapes  ends within 5%  finds within 5%  mean share  covered  better  starts")
    for name, strategy in strategies.items():
        for kind in (Served, Blind, Topped):
            results = tunings(strategy, kind, seeds)
            found, kept = fmean(r.found >= 0.95 for r in results), fmean(r.kept for r in results)
            better, starts = fmean(r.is_better for r in results), fmean(r.starts for r in results)
            figures = f"{within_five_percent(results):14.1%}  {found:15.1%}  {kept:10.1%}  {coverage(results):7.1%}"
            print(f"{name:11}  {kind.__name__:10}  {figures}  {better:6.1%}  {starts:6.1f}", flush=True)
