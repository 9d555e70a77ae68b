"""Learning from the candidates that have failed, or have fallen off a cliff. Pure."""

import itertools
import math
from collections.abc import Iterator, Sequence

from launcher.tune.space import Candidate, Space, Trial

Cause = tuple[tuple[int, range], ...]  # It holds where each of these knobs has one of these choices.
_ODDS_OF_A_PAIR = 0.3  # One setting alone is the likelier cause.
_ODDS_OF_A_REPEAT = 10  # A cause that explains one more failure is so much likelier.
_RISK_OF_A_STEP = 0.12  # Each step to a choice that no trial has had may fail.


class Risks:
    def __init__(self, space: Space, trials: Sequence[Trial]) -> None:
        self._space = space
        self._sound = [trial.candidate for trial in trials if not trial.has_fallen]
        fallen = [trial.candidate for trial in trials if trial.has_fallen]
        self._suspects = [self._weighed(candidate, fallen) for candidate in fallen]

    def _weighed(self, failed: Candidate, fallen: list[Candidate]) -> dict[Cause, float]:
        """Return the causes that no sound trial rules out, with their probabilities."""
        odds = {
            cause: prior * _ODDS_OF_A_REPEAT ** sum(_holds(cause, other) for other in fallen)
            for cause, prior in self._causes(failed)
            if not any(_holds(cause, sound) for sound in self._sound)
        }
        return {cause: weight / sum(odds.values()) for cause, weight in odds.items()}

    def _causes(self, failed: Candidate) -> Iterator[tuple[Cause, float]]:
        """A size fails from some threshold on, between the present one and the one that was tried."""
        alone = []
        for place, (knob, at) in enumerate(zip(self._space.knobs, failed, strict=True)):
            if not knob.is_ordered:
                regions = [range(at, at + 1)] if at != knob.present else []
            else:
                regions = [range(edge, len(knob.choices)) for edge in range(knob.present + 1, at + 1)]
                regions += [range(edge + 1) for edge in range(at, knob.present)]
            alone += [((place, region), 1 / (len(knob.choices) - 1)) for region in regions]
        yield from (((part,), odds) for part, odds in alone)
        for (one, odds), (other, other_odds) in itertools.combinations(alone, 2):
            if one[0] != other[0]:
                yield (one, other), _ODDS_OF_A_PAIR * odds * other_odds

    def chance_to_work(self, candidate: Candidate) -> float:
        blames = (sum(p for cause, p in causes.items() if _holds(cause, candidate)) for causes in self._suspects)
        return math.prod(1 - blame for blame in blames) * (1 - _RISK_OF_A_STEP) ** self._new_steps(candidate)

    def _new_steps(self, candidate: Candidate) -> int:
        steps = 0
        for place, (knob, at) in enumerate(zip(self._space.knobs, candidate, strict=True)):
            had = [sound[place] for sound in self._sound]
            steps += max(0, at - max(had), min(had) - at) if knob.is_ordered else at not in had
        return steps


def _holds(cause: Cause, candidate: Candidate) -> bool:
    return all(candidate[place] in choices for place, choices in cause)
