"""SWEEP_OBJECTIVE: the bounds that a cell's metrics have to keep."""

import operator
import re
from collections.abc import Iterable
from typing import NamedTuple

from launcher.errors import did_you_mean
from launcher.storage import Json
from launcher.sweep.judge.statistics import METRICS

_RELATIONS = {"<=": operator.le, "<": operator.lt, ">=": operator.ge, ">": operator.gt}
_BOUNDED = [name for name in METRICS if name not in ("capacity", "goodput")]
_OF_A_REQUEST = re.compile(r"\w+_(ttft|tpot|e2el)_ms")


class Bound(NamedTuple):
    metric: str
    relation: str
    value: float

    def __str__(self) -> str:
        return f"{self.metric}{self.relation}{self.value:.10g}"


def parse(text: str) -> tuple[Bound, ...]:
    words = re.split(r"[\s,]+", re.sub(r"\s*([<>]=?)\s*", r"\1", text).strip(" ,\n\t"))
    return tuple(map(_bound, words))


def _bound(word: str) -> Bound:
    if not (match := re.fullmatch(r"(\w+)([<>]=?)(\d{1,12}(?:\.\d+)?)", word)):
        raise ValueError("expected bounds such as 'p99_ttft_ms<=2000 median_tpot_ms<=50', with plain numbers")
    metric, relation, value = match.groups()
    if metric not in _BOUNDED:
        raise ValueError(f"{metric} cannot be bounded.{did_you_mean(metric, _BOUNDED, 3)}".rstrip(".?"))
    if relation.startswith(">") != METRICS[metric]:
        better, wanted = ("more", ">=") if METRICS[metric] else ("less", "<=")
        raise ValueError(f"{better} {metric} is better, so bound it with {wanted}")
    return Bound(metric, relation, float(value))


def is_met(bounds: Iterable[Bound], metrics: Json) -> bool:
    return all(name in metrics and _RELATIONS[relation](metrics[name], value) for name, relation, value in bounds)


def request_limits(bounds: Iterable[Bound]) -> dict[str, float]:
    """Return what one request must keep to count as goodput. Of two bounds on one latency, the looser is the tail's."""
    by_value = sorted(bounds, key=lambda bound: bound.value)
    return {match[1]: bound.value for bound in by_value if (match := _OF_A_REQUEST.fullmatch(bound.metric))}
