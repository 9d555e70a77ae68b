"""What each knob does, as the search's model estimates it. Only the finalist as a whole is ever proven."""

import math
from typing import NamedTuple

from launcher.sweep.judge.statistics import METRICS
from launcher.tune.model import Model
from launcher.tune.record import Record


class Effect(NamedTuple):
    knob: str
    present: str
    choice: str
    change: float | None  # It is None where no trial with that choice gave a result.
    is_chosen: bool


def effects_of(record: Record, metric: str) -> list[Effect]:
    """Return the effect of each choice that was tried, with the other knobs as the finalist has them."""
    if not record.trials:
        return []
    model = Model(record.space, record.trials, doubt=0)  # Here the poor trials matter as much as the best.
    centre, found = record.finalist or record.space.present, []
    for place, knob in enumerate(record.space.knobs):
        scores = model.scores([(*centre[:place], at, *centre[place + 1 :]) for at in range(len(knob.choices))])
        for at in sorted({trial.candidate[place] for trial in record.trials} - {knob.present}):
            gain = float(scores[at] - scores[knob.present])
            is_known = any(trial.candidate[place] == at and trial.score is not None for trial in record.trials)
            change = math.expm1(gain if METRICS[metric] else -gain) if is_known else None
            labels = knob.choices[knob.present].label, knob.choices[at].label
            found.append(Effect(knob.name, *labels, change, at == centre[place]))
    return found
