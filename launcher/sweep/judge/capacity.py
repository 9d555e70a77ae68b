"""The search for the highest concurrency that meets the objective."""

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

RESOLUTION = 0.05
MOST_PROBES = 12  # At that resolution, this is enough for any range up to MOST_CLIENTS.
MOST_CLIENTS = 16384
_FIRST_STRIDES = (2.0, 2.0, 2.0)
_LATER_STRIDES = (1.0, 1.2, 2.0)  # The last round's answer is probably near.


@dataclass(frozen=True)
class Ladder:
    """The concurrencies that may be tried. All arms share them, or rounding alone could tell two arms apart."""

    lowest: int
    highest: int
    step: float = RESOLUTION

    @cached_property
    def rungs(self) -> list[int]:
        rungs = [self.lowest]
        while (last := rungs[-1]) < self.highest:
            within_step = math.ceil(round(last * (1 + self.step), 6)) - 1
            rungs.append(min(self.highest, max(last + 1, within_step)))
        return rungs

    def next_probe(self, met: Mapping[int, bool], last_answer: int | None = None) -> int | None:
        """Strides outward until the answer is bracketed, then bisects. None once it is known."""
        passed = answer(met)
        failed = min((clients for clients, is_met in met.items() if not is_met), default=math.inf)
        if not (untried := [rung for rung in self.rungs if passed < rung < failed]):
            return None
        strides = _FIRST_STRIDES if last_answer is None else _LATER_STRIDES
        if not met:
            aim = math.sqrt(self.lowest * self.highest) if last_answer is None else last_answer
        elif len(met) <= len(strides) and len(set(met.values())) == 1:
            aim = passed * strides[len(met) - 1] if passed else failed / strides[len(met) - 1]
        else:
            return untried[len(untried) // 2]
        return untried[min(bisect_left(untried, aim), len(untried) - 1)]


def answer(met: Mapping[int, bool]) -> int:
    """Return 0 where not even the lowest meets the objective."""
    return max((clients for clients, is_met in met.items() if is_met), default=0)
