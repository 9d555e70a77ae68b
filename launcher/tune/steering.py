"""What the engine's own gauges say of a move, before it is tried. Pure."""

import math

from launcher.engines.knobs import Knob, Limit
from launcher.tune.space import Signals, Space, Trial

_FULL = 0.9
# The metric gains about this much for each factor of e by which a limit that is in the way is raised.
_RELIEF, _RELIEF_OF_TOKENS = 0.3, 0.01


def promise(space: Space, leader: Trial, place: int, choice: int) -> float | None:
    """Return the gain that the leader's gauges promise from another choice, or None where it cannot help."""
    knob = space.knobs[place]
    if not (knob.limit and (seen := leader.signals)):
        return 0
    old, new = knob.choices[leader.candidate[place]].size, knob.choices[choice].size
    is_full = seen.kv_usage >= _FULL or seen.preemptions > 0
    is_capped = seen.waiting > 0 and seen.running >= (space.size_of(Limit.REQUESTS, leader.candidate) or math.inf)
    match knob.limit:
        case Limit.REQUESTS:
            return _of_requests(knob, seen, is_capped, space.minds_latency, old, new)
        case Limit.CACHE if new < old:  # Memory is given back where it is plainly not needed.
            return 0 if not is_capped and seen.kv_usage * (old / new) ** 2 < _FULL else None
        case Limit.CACHE if is_full:
            return _RELIEF * math.log(new / old)
        case Limit.CACHE:  # More requests at once will need more room too.
            return 0 if is_capped else None
    return _RELIEF_OF_TOKENS * math.log(new / old) if seen.waiting and not (is_full or is_capped) else 0


def _of_requests(
    knob: Knob, seen: Signals, is_capped: bool, minds_latency: bool, old: float, new: float
) -> float | None:
    if new > old:
        return _RELIEF * math.log(min(new, seen.running + seen.waiting) / old) if is_capped else None
    if new >= seen.running:
        is_tightest = not any(seen.running <= choice.size < new for choice in knob.choices)
        return 0 if seen.preemptions and is_tightest else None
    # A smaller batch can end preemptions, and shortens each step.
    may_help = (seen.preemptions or minds_latency) and new >= seen.running / 2
    return _RELIEF * math.log(new / seen.running) if may_help else None
