"""Which candidate to try next, and which to confirm. It depends on the trials alone, so it can be resumed."""

import itertools
import math
from collections.abc import Sequence

import numpy

from launcher.sweep.judge.statistics import LEAST_ROUNDS
from launcher.tune import steering
from launcher.tune.model import Model
from launcher.tune.risks import Risks
from launcher.tune.space import Candidate, Space, Trial

LEAST_STARTS = 6  # The present settings and one candidate take two, and two rounds of confirmation take four.
_MOST_CHANGES, _MOST_CANDIDATES = 2, 3000  # These bound the look around the leader.
_COST_OF_A_CHANGE = 0.003  # A setting is changed only for a reason.
_WORTH_A_START = 0.00005  # An expected gain below this ends the search.
_TRIALS_FOR_A_START = 3  # Candidates that are discarded cost no start, but must come to an end too.
_LARGE_GAIN = math.log(1.25)
_ROUNDS_FOR_A_LARGE_GAIN, _USUAL_ROUNDS, _MOST_ROUNDS = 3, 4, 6


class Search:
    def __init__(self, space: Space, trials: Sequence[Trial], starts: int, margin: float) -> None:
        """The first trial is of the present settings, and has a score."""
        self._space, self._trials, self._starts, self._margin = space, trials, starts, margin
        self._starts_left = starts - sum(trial.is_started for trial in trials)
        self._model = Model(space, trials)
        scored = [trial for trial in trials if trial.score is not None]
        scores = self._model.scores([trial.candidate for trial in scored])
        costs = [_COST_OF_A_CHANGE * space.changes(trial.candidate) for trial in scored]
        best = max(range(len(scored)), key=lambda at: (scored[at].may_win, scores[at] - costs[at]))
        self.leader = scored[best]
        self._gain = float(scores[best] - scores[0])

    @property
    def finalist(self) -> Candidate | None:
        """Return the leader, if it is worth the starts of a confirmation."""
        return self.leader.candidate if self.leader.may_win and self._gain > math.log1p(self._margin) else None

    @property
    def rounds(self) -> int:
        """The number is fixed before the confirmation begins, so that its interval holds."""
        return min(self._starts_left // 2, self._rounds_needed if self._gain > _LARGE_GAIN else _MOST_ROUNDS)

    @property
    def _rounds_needed(self) -> int:
        """With few starts, the search keeps about a third of them."""
        wanted = _ROUNDS_FOR_A_LARGE_GAIN if self._gain > _LARGE_GAIN else _USUAL_ROUNDS
        return max(LEAST_ROUNDS, min(wanted, (self._starts - 2) // 3))

    def next(self) -> Candidate | None:
        """Return None once the starts are needed for the confirmation, or nothing is worth one."""
        if self._starts_left <= 2 * self._rounds_needed or len(self._trials) >= _TRIALS_FOR_A_START * self._starts:
            return None
        centre, promises = self.leader.candidate, self._promises()
        tried = {trial.candidate for trial in self._trials}
        around = self._space.around(centre, [list(of_knob) for of_knob in promises], _MOST_CHANGES)
        candidates = [candidate for candidate in itertools.islice(around, _MOST_CANDIDATES) if candidate not in tried]
        if not candidates:
            return None
        bonuses = numpy.array([self._bonus(candidate, promises) for candidate in candidates])
        risks = Risks(self._space, self._trials)
        worth = self._model.improvements(candidates, centre, bonuses) * list(map(risks.chance_to_work, candidates))
        return candidates[int(worth.argmax())] if worth.max() > _WORTH_A_START else None

    def _promises(self) -> list[dict[int, float]]:
        """Return each knob's moves that could help."""
        found = []
        for place, (knob, at) in enumerate(zip(self._space.knobs, self.leader.candidate, strict=True)):
            others = (choice for choice in range(len(knob.choices)) if choice != at)
            promised = {choice: steering.promise(self._space, self.leader, place, choice) for choice in others}
            found.append({choice: gain for choice, gain in promised.items() if gain is not None})
        return found

    def _bonus(self, candidate: Candidate, promises: list[dict[int, float]]) -> float:
        more_changes = self._space.changes(candidate) - self._space.changes(self.leader.candidate)
        promised = sum(of_knob.get(at, 0) for of_knob, at in zip(promises, candidate, strict=True))
        return promised - _COST_OF_A_CHANGE * more_changes
