"""One start of the search. It is a sweep's start that reads the engine's gauges, and gives up on a clear loser."""

import math
import time

from launcher.engines.client import EngineClient
from launcher.errors import LaunchError
from launcher.state.runs import Run
from launcher.storage import Json
from launcher.sweep.judge import objective, quality
from launcher.sweep.judge.method import Method, is_void
from launcher.sweep.judge.statistics import point_of
from launcher.sweep.lineup import Arm
from launcher.sweep.run import measure, schedule
from launcher.sweep.run.arms import Arms
from launcher.sweep.run.bench import TimedOut
from launcher.sweep.run.rig import Rig
from launcher.sweep.run.runner import Runner
from launcher.sweep.spec import Cell, Spec
from launcher.sweep.store import Sweep
from launcher.tune.scoring import GIVEN_UP

ROUND = 0  # The confirmation's rounds count from 1, so its prompts are others than the search's.
_LOOK_EVERY, _GRACE = 0.5, 1.0
# A cell may take this many times as long as the leader's. Only for a throughput is its length the metric itself.
_SLOWEST_THROUGHPUT, _SLOWEST_OTHERWISE = 1.3, 3.0
_LEAST_CAPACITY = 0.85  # A candidate that misses the objective at this share of the leader's capacity has lost.


class Gauges:
    """Keeps the highest values of an engine's gauges during a cell, and ends a cell that takes too long."""

    def __init__(self, api: EngineClient, patience: float) -> None:
        self._api, self._patience = api, patience
        self._first, self._looked_at = api.metrics(), time.monotonic()
        self._busy_since: float | None = None  # The benchmark prepares its prompts before it sends any.
        self.highest: Json = {}

    def look(self) -> None:
        if time.monotonic() - self._looked_at < _LOOK_EVERY:
            return
        now, self._looked_at = self._api.metrics(2 * _LOOK_EVERY), time.monotonic()
        for name in now.keys() & {"running", "waiting", "kv_usage"}:
            self.highest[f"most_{name}"] = max(now[name], self.highest.get(f"most_{name}", 0))
        if "preemptions" in now:
            self.highest["preemptions"] = now["preemptions"] - self._first.get("preemptions", 0)
        if now.get("running") or now.get("waiting"):
            self._busy_since = self._busy_since or self._looked_at
            if self._looked_at - self._busy_since > self._patience:
                raise TimedOut(GIVEN_UP)


class TrialRunner(Runner):
    def __init__(self, search: Sweep, spec: Spec, arms: Arms, rig: Rig, leader: str) -> None:
        """The last of the spec's arms is tried, and `leader` is the label of the best so far."""
        super().__init__(search, spec, arms, rig)
        self._leaders = [cell for cell in self.cells if cell["arm"] == leader]
        found = Method.of(spec.facts()).capacities(self._leaders)
        self._capacities = {point: clients for (_, point, _), clients in found.items()}

    def cells_left(self, arm: Arm, number: int) -> list[Cell]:
        own = [cell for cell in self.cells if cell["arm"] == arm.label]
        if any(map(self._has_lost, own)):
            return []
        return schedule.cells_left(self._spec, own, arm.label, number, self._capacities)

    def _has_lost(self, cell: Json) -> bool:
        if is_void(cell):
            return True
        is_light = cell["concurrency"] <= _LEAST_CAPACITY * self._capacities.get(point_of(cell | {"concurrency": 0}), 0)
        return is_light and not (cell["ok"] and objective.is_met(self._spec.objective, cell["metrics"]))

    def measure(self, run: Run, api: EngineClient, cell: Cell, is_repeat: bool = False) -> tuple[Json, list[str]]:
        gauges = Gauges(api, self._patience(cell))
        metrics, faults = measure.measure(
            run, api, self._rig.bench, self._spec, cell, self._rig.timeout(), gauges.look, is_repeat
        )
        return metrics | gauges.highest, [measure.TooSlow(GIVEN_UP) if GIVEN_UP in why else why for why in faults]

    def _patience(self, cell: Cell) -> float:
        same = (other["metrics"].get("duration") for other in self._leaders if point_of(other) == point_of(vars(cell)))
        if self._spec.searches or not (seconds := next(same, None)):
            return math.inf
        return float(seconds * (_SLOWEST_OTHERWISE if self._spec.minds_latency else _SLOWEST_THROUGHPUT) + _GRACE)

    def examine(self, label: str, run: Run, api: EngineClient) -> None:
        """A candidate that is fast because it is broken would lead the search astray."""
        super().examine(label, run, api)
        facts, control = self._sweep.read(), self._spec.arms[0].label
        contexts = facts.get("contexts", {}) | {label: api.context_length(self._rig.timeout()) or 0}
        self._sweep.update(contexts=contexts)
        if contexts[label] < contexts[control]:
            raise LaunchError(f"it shortens the context from {contexts[control]} to {contexts[label]} tokens")
        if (row := quality.judge(facts | {"arms": [control, label]})[1]).verdict == "failed":
            raise LaunchError(f"it fails the quality check: {row.fault}")
