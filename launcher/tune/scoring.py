"""From the cells of one start to one number that the search can climb. Pure."""

import math
from statistics import fmean

from launcher.storage import Json
from launcher.sweep.judge import objective
from launcher.sweep.judge.method import Method, is_void
from launcher.sweep.judge.objective import Bound
from launcher.sweep.judge.statistics import METRICS, Point, point_of
from launcher.tune.space import Candidate, Signals, Trial

GIVEN_UP = "given up as clearly slower"  # A stored cell has no other mark than these words in its reason.
_GIVEN_UP_AS = math.log(1.5)
_NO_ANSWER = 0.2  # A load under which requests have failed counts as missing the objective by this factor.
_LONGEST_NOTE = 200


def trial_of(candidate: Candidate, method: Method, cells: list[Json], leader: Trial | None) -> Trial:
    if invalid := next(filter(is_void, cells), None):
        if GIVEN_UP in invalid["reason"] and leader and leader.score is not None:
            return Trial(candidate, leader.score - _GIVEN_UP_AS, signals=_signals(cells), note=GIVEN_UP)
        return Trial(candidate, note=reason_of(invalid))
    return _of_searches(candidate, method, cells) if method.ladder else _of_fixed_load(candidate, method, cells)


def reason_of(cell: Json) -> str:
    return str(cell["reason"]).removeprefix("the arm did not run: ")[:_LONGEST_NOTE]


def _of_fixed_load(candidate: Candidate, method: Method, cells: list[Json]) -> Trial:
    level = fmean(math.log(cell["metrics"][method.metric]) for cell in method.observations(cells))
    score, signals = level if METRICS[method.metric] else -level, _signals(cells)
    if meets_objective(method, cells):
        return Trial(candidate, score, math.exp(level), True, signals)
    nearness, worst = min(((_nearness(method.bounds, cell), cell) for cell in cells), key=lambda pair: pair[0])
    return Trial(candidate, score + 2 * nearness, math.exp(level), False, signals, _missed(method.bounds, worst))


def meets_objective(method: Method, cells: list[Json]) -> bool:
    """Capacity and goodput have the objective in them."""
    is_included = method.metric in ("capacity", "goodput")
    return is_included or all(objective.is_met(method.bounds, cell["metrics"]) for cell in cells)


def _of_searches(candidate: Candidate, method: Method, cells: list[Json]) -> Trial:
    searches = _by_load(cells)
    score = fmean(math.log(_capacity(method.bounds, probes)) for probes in searches.values())
    found = list(method.capacities(cells).values())
    # What limits the capacity shows at the first load that misses the objective.
    signals = _signals([_around_the_limit(method.bounds, probes)[-1] for probes in searches.values()])
    if len(found) < len(searches):
        return Trial(candidate, score, math.exp(score), False, signals, GIVEN_UP)
    if all(found):
        return Trial(candidate, score, math.exp(fmean(map(math.log, found))), True, signals)
    lightest = min((probes[0] for probes in searches.values()), key=lambda cell: _nearness(method.bounds, cell))
    return Trial(candidate, score, 0, False, signals, _missed(method.bounds, lightest))


def _by_load(cells: list[Json]) -> dict[Point, list[Json]]:
    """Return the probes of each search for capacity, by rising concurrency."""
    found: dict[Point, list[Json]] = {}
    for cell in sorted(cells, key=lambda cell: cell["concurrency"]):
        found.setdefault(point_of(cell | {"concurrency": 0}), []).append(cell)
    return found


def _around_the_limit(bounds: tuple[Bound, ...], probes: list[Json]) -> list[Json]:
    """Return the last probe that meets the objective and the first that misses it, as far as there are such."""
    first_miss = next((at for at, cell in enumerate(probes) if _nearness(bounds, cell) < 0), len(probes))
    return probes[max(0, first_miss - 1) : first_miss + 1]


def _capacity(bounds: tuple[Bound, ...], probes: list[Json]) -> float:
    """Interpolate, since whole numbers of clients would hide a small gain, and none would hide the way to one."""
    *before, last = _around_the_limit(bounds, probes)
    if not before:
        return float(last["concurrency"] * math.exp(min(0, _nearness(bounds, last))))
    slack, lack = _nearness(bounds, before[0]), -_nearness(bounds, last)
    return float(before[0]["concurrency"] + (last["concurrency"] - before[0]["concurrency"]) * slack / (slack + lack))


def _nearness(bounds: tuple[Bound, ...], cell: Json) -> float:
    """Return the logarithm of the factor by which the tightest bound is kept. It is negative for a miss."""
    if not (cell["ok"] and all(cell["metrics"].get(bound.metric) for bound in bounds)):
        return 0 if cell["ok"] and objective.is_met(bounds, cell["metrics"]) else math.log(_NO_ANSWER)
    ratios = ((bound, math.log(cell["metrics"][bound.metric] / max(bound.value, 1e-9))) for bound in bounds)
    return min(ratio if METRICS[bound.metric] else -ratio for bound, ratio in ratios)


def _missed(bounds: tuple[Bound, ...], cell: Json) -> str:
    had = (f"{name} is {cell['metrics'][name]:.4g}" for name, *_ in bounds if name in cell["metrics"])
    return f"misses the objective: {', '.join(had) or 'requests fail'} at a concurrency of {cell['concurrency']}"


def _signals(cells: list[Json]) -> Signals | None:
    seen = [cell["metrics"] for cell in cells if cell["metrics"].get("most_running")]
    names = ("most_running", "most_waiting", "most_kv_usage", "preemptions")
    return Signals(*(max(metrics.get(name, 0) for metrics in seen) for name in names)) if seen else None
