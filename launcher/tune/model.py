"""What a few trials say of the candidates that were not tried.

It is a Gaussian process in which the knobs mostly add up. A dozen trials cannot fit its scales, so many sets of them
are drawn, and each counts by how well it explains the trials. That finds the one or two knobs that matter.
"""

from collections.abc import Sequence

import numpy
from numpy.typing import NDArray
from scipy.special import ndtr

from launcher.engines.knobs import Knob, Limit
from launcher.tune.space import Candidate, Space, Trial

Array = NDArray[numpy.float64]
_DRAWS = 128
_USUAL_EFFECT, _USUAL_NOISE, _USUAL_INTERPLAY = 0.08, 0.015, 0.05  # These are shares of the metric.
_REACH = 5.0  # Choices that are so many steps apart say little of each other.
_DOUBT = 0.2  # The further a trial is below the best, the less it tells of the best's neighbours.
_DOUBT_OF_A_FALL = 0.8  # A cliff is no sum of effects, and is left to the risks.
_BEND = 0.004  # Most sizes have a best value, and lose more with each step from it.


def _likeness(knob: Knob) -> Array:
    steps = numpy.arange(len(knob.choices), dtype=float)
    if not knob.is_ordered:
        return numpy.eye(len(steps))
    distance = numpy.sqrt(3) * abs(steps[:, None] - steps) / min(_REACH, len(steps) - 1)
    return numpy.asarray((1 + distance) * numpy.exp(-distance))


def _hopes(knob: Knob) -> Array:
    steps = numpy.arange(len(knob.choices)) - knob.present
    bend = _BEND * steps**2 if knob.is_ordered and knob.limit not in (Limit.REQUESTS, Limit.CACHE) else 0
    return numpy.subtract([choice.hope for choice in knob.choices], bend, dtype=float)


class Model:
    def __init__(self, space: Space, trials: Sequence[Trial], doubt: float = _DOUBT) -> None:
        """At least one of the trials has a score."""
        scores = numpy.array([trial.score for trial in trials if trial.score is not None])
        self._tried = numpy.array([trial.candidate for trial in trials if trial.score is not None])
        self._likeness = [_likeness(knob) for knob in space.knobs]
        self._hopes = [_hopes(knob) for knob in space.knobs]
        random = numpy.random.default_rng(0)  # A tuning that is resumed has to go on as it would have.
        self._effects = (_USUAL_EFFECT * random.lognormal(0, 1.0, (_DRAWS, len(space.knobs)))) ** 2
        self._interplay = (_USUAL_INTERPLAY * random.lognormal(0, 0.8, _DRAWS)) ** 2
        noise = (_USUAL_NOISE * random.lognormal(0, 0.5, _DRAWS)) ** 2

        self._level = scores.max()
        surprises = scores - self._level - self._hoped(self._tried)
        fallen = numpy.array([trial.has_fallen for trial in trials if trial.score is not None])
        doubts = numpy.diag((numpy.where(fallen, _DOUBT_OF_A_FALL, doubt) * (scores - self._level)) ** 2)
        covariance = self._covariance(self._tried) + noise[:, None, None] * numpy.eye(len(scores)) + doubts
        self._inverse = numpy.linalg.inv(covariance)
        self._solved = self._inverse @ surprises
        fit = -0.5 * (self._solved @ surprises + numpy.linalg.slogdet(covariance)[1])
        self._weights = numpy.exp(fit - fit.max())
        self._weights /= self._weights.sum()

    def _hoped(self, candidates: NDArray[numpy.int_]) -> Array:
        return numpy.asarray(sum(hopes[candidates[:, place]] for place, hopes in enumerate(self._hopes)))

    def _covariance(self, candidates: NDArray[numpy.int_]) -> Array:
        """Return it by draw, candidate and trial. The 1 stands for the level, which is not known."""
        alike = numpy.array(
            [table[candidates[:, [place]], self._tried[:, place]] for place, table in enumerate(self._likeness)]
        )
        together = self._interplay[:, None, None] * ((1 + alike) / 2).prod(axis=0)
        return numpy.asarray(1 + numpy.tensordot(self._effects, alike, 1) + together)

    def _predictions(self, candidates: Sequence[Candidate]) -> tuple[Array, Array]:
        """Return the means and the spreads, by draw and candidate."""
        covariance = self._covariance(array := numpy.array(candidates))
        means = self._level + self._hoped(array) + (covariance @ self._solved[:, :, None])[:, :, 0]
        before = 1 + self._effects.sum(axis=1) + self._interplay
        variances = before[:, None] - ((covariance @ self._inverse) * covariance).sum(axis=2)
        return means, numpy.sqrt(numpy.maximum(variances, 1e-12))

    def scores(self, candidates: Sequence[Candidate]) -> Array:
        return numpy.asarray(self._weights @ self._predictions(candidates)[0])

    def improvements(self, candidates: Sequence[Candidate], leader: Candidate, bonuses: Array) -> Array:
        """Return how much each can be expected to gain over the leader, where a loss counts as nothing."""
        means, spreads = self._predictions([leader, *candidates])
        gains, spreads = means[:, 1:] + bonuses - means[:, :1], spreads[:, 1:]
        density = numpy.exp(-0.5 * (gains / spreads) ** 2) / numpy.sqrt(2 * numpy.pi)
        return numpy.asarray(self._weights @ (gains * ndtr(gains / spreads) + spreads * density))
