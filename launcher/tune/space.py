"""The settings that may be tried, and what a try has shown. Pure."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from launcher.engines.knobs import Knob, Limit

Candidate = tuple[int, ...]  # It has the position of one choice for each knob.


@dataclass(frozen=True)
class Signals:
    """The highest that the engine's own gauges went under the load."""

    running: float
    waiting: float
    kv_usage: float
    preemptions: float


@dataclass(frozen=True)
class Trial:
    candidate: Candidate
    score: float | None = None  # This is a logarithm, and higher is better. A candidate that failed has none.
    value: float | None = None  # This is the metric, unless the candidate was given up early.
    may_win: bool = False  # It was measured to the end, and has met the objective.
    signals: Signals | None = None
    note: str = ""
    is_started: bool = True

    @property
    def has_fallen(self) -> bool:
        """Return whether it has failed, or was so slow that it was given up."""
        return self.value is None


@dataclass(frozen=True)
class Space:
    knobs: tuple[Knob, ...]
    minds_latency: bool = False  # The goal is not throughput alone, so a smaller batch may be a better one.

    @property
    def present(self) -> Candidate:
        return tuple(knob.present for knob in self.knobs)

    def settings(self, candidate: Candidate) -> dict[str, str]:
        chosen = (knob.choices[at] for knob, at in zip(self.knobs, candidate, strict=True))
        return {key: value for choice in chosen for key, value in choice.settings.items()}

    def describe(self, candidate: Candidate) -> str:
        return " ".join(f"{key}={value}" for key, value in self.settings(candidate).items())

    def changes(self, candidate: Candidate) -> int:
        return sum(at != knob.present for knob, at in zip(self.knobs, candidate, strict=True))

    def size_of(self, limit: Limit, candidate: Candidate) -> float | None:
        chosen = zip(self.knobs, candidate, strict=True)
        return next((knob.choices[at].size for knob, at in chosen if knob.limit is limit), None)

    def around(self, centre: Candidate, options: list[list[int]], most_changes: int) -> Iterator[Candidate]:
        """Yield the nearest first. `options` has the other choices of each knob."""
        for count in range(1, most_changes + 1):
            for places in itertools.combinations(range(len(centre)), count):
                for choices in itertools.product(*(options[place] for place in places)):
                    changed = dict(zip(places, choices, strict=True))
                    yield tuple(changed.get(place, at) for place, at in enumerate(centre))
