"""How far a sweep has come, and how long the rest will take."""

import itertools
import time
from contextlib import suppress
from statistics import median_low

from launcher import units
from launcher.errors import LaunchError, Say
from launcher.plan.model import Plan
from launcher.state import runs
from launcher.sweep import store
from launcher.sweep.spec import Spec

_USUAL_START, _USUAL_TOKEN, _USUAL_PROBES = 120.0, 0.03, 6  # The first two are seconds.
_RUNS_SEARCHED = 200


class Progress:
    """The pace is that of a typical start, so one that compiles or fails does not move the estimate."""

    def __init__(self, say: Say, starts: int, may_end_early: bool, earlier_pace: float | None = None) -> None:
        self._say, self.starts, self.may_end_early = say, starts, may_end_early
        self.passed = 0  # This counts the starts of a run that is resumed too.
        self._seconds = [earlier_pace] if earlier_pace else []
        self._least_known = 1 if earlier_pace else 2  # The first start alone is often twice as long as the others.
        self._began = time.monotonic()

    @property
    def pace(self) -> float | None:
        return median_low(self._seconds) if len(self._seconds) >= self._least_known else None

    def begin_start(self) -> None:
        self._began = time.monotonic()

    def end_start(self) -> None:
        """Count a start that went through all its cells."""
        self._seconds.append(time.monotonic() - self._began)

    def set_aside(self, since: float) -> None:
        """Leave out the time since then, which went into work that later starts will not repeat."""
        self._began += time.monotonic() - since

    def tell(self, text: str) -> None:
        left, pace = "", self.pace or 0
        if (seconds := pace * (self.starts - self.passed) - min(pace, time.monotonic() - self._began)) >= 1:
            left = f", {'at most' if self.may_end_early else 'about'} {units.span(seconds)} left"
        self._say(f"[start {self.passed + 1}/{self.starts}{left}] {text}")


def earlier_pace(spec: Spec) -> float | None:
    """Return the seconds that a start with its cells took when this load was last measured under this name."""
    now = spec.facts()
    load = ("concurrency", "input_tokens", "output_tokens", "prompts", "output_lengths", "request_rates", "bench_cmd")
    for facts in (sweep.read() for sweep in store.newest_first(spec.name)):
        if facts.get("pace") and all(_listed(facts.get(key)) == _listed(now[key]) for key in load):
            return float(facts["pace"])
    return None


def _listed(value: object) -> object:
    return list(value) if isinstance(value, tuple) else value


def estimate(spec: Spec, control: Plan, starts: int) -> tuple[float, str]:
    """Return the seconds that so many starts will take, and what that rests on."""
    if pace := earlier_pace(spec):
        return pace * starts, "going by the last time"
    cells = next(cells for _, cells in spec.starts())
    tokens = spec.prompts * sum(cell.output_tokens or spec.output_tokens for cell in cells)
    measuring = tokens * _USUAL_TOKEN * (_USUAL_PROBES if spec.searches else 1)
    return starts * (_start_seconds(control) + measuring), "a rough guess until it has run once"


def _start_seconds(plan: Plan) -> float:
    for run, status in itertools.islice(runs.newest_first(), _RUNS_SEARCHED):
        with suppress(LaunchError, OSError):
            if status.get("start_seconds") and run.plan.model == plan.model:
                return float(status["start_seconds"])
    return _USUAL_START
