"""The values of a sweep file, as people write them. Parsers raise ValueError with the form they expect."""

import re
from collections.abc import Callable
from typing import TypeVar

from launcher import units
from launcher.errors import did_you_mean
from launcher.sweep.judge.capacity import MOST_CLIENTS
from launcher.sweep.judge.method import looks_of
from launcher.sweep.judge.statistics import LEAST_ROUNDS, METRICS, MOST_LOOKS

T = TypeVar("T")
RANGE = re.compile(r"\s*(\d+) ?[-\N{EN DASH}] ?(\d+)\s*")


def each(parser: Callable[[str], T]) -> Callable[[str], tuple[T, ...]]:
    def parse(text: str) -> tuple[T, ...]:
        if re.search(r"\d,\d{3}\b", text) and " " in text.replace(", ", ","):
            raise ValueError("commas could be separators or thousands; use spaces alone")
        values = tuple(map(parser, text.replace(",", " ").split()))
        if not values or len(set(values)) < len(values):
            raise ValueError("expected different values, separated by spaces")
        return values

    return parse


def concurrency(text: str) -> tuple[int, ...]:
    """Return a list, or the two ends of a range."""
    if not (match := RANGE.fullmatch(text)):
        return each(units.positive)(text)
    lowest, highest = map(units.positive, match.groups())
    if not lowest < highest <= MOST_CLIENTS:
        raise ValueError(f"expected a rising range up to {MOST_CLIENTS}, such as 1-256")
    return lowest, highest


def rounds(text: str) -> tuple[int, int]:
    """Return the least and the most. The least is 0 where the number is fixed."""
    if not (match := RANGE.fullmatch(text)):
        return 0, units.positive(text)
    least, most = map(units.positive, match.groups())
    if not LEAST_ROUNDS <= least <= most:
        raise ValueError(f"expected a rising range from {LEAST_ROUNDS} or more, such as 4-12")
    if most - least > 2 * MOST_LOOKS or len(looks_of(least, most)) > MOST_LOOKS:
        raise ValueError(f"a range is limited to {MOST_LOOKS} looks, one after each even round")
    return least, most


def tokens(text: str) -> int:
    if text.startswith("0") or units.size(text) < 1:
        raise ValueError("expected a number of tokens from 1, such as 256 or 4K")
    return units.size(text)


def rate(text: str) -> float:
    if not re.fullmatch(r"\d{1,6}(\.\d+)?|\.\d+", text) or not float(text):
        raise ValueError("expected requests a second, above zero, such as 0.5 or 4")
    return float(text)


def metric(text: str) -> str:
    if text not in METRICS:
        raise ValueError(f"not a metric.{did_you_mean(text, METRICS, 3)}".rstrip(".?"))
    return text


def fraction_or_off(text: str) -> float | None:
    return None if text.lower() == "off" else fraction(text)


def fraction(text: str) -> float:
    if not (match := re.fullmatch(r"(\d{1,2}(?:\.\d+)?) ?%|(0(?:\.\d+)?|\.\d+)", text)):
        raise ValueError("expected a percentage such as 2%, or a fraction such as 0.02")
    return float(match[1]) / 100 if match[1] else float(match[2])
