"""Running a sweep's cells, unattended."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from functools import partial

from launcher import units
from launcher.config import secrets
from launcher.engines.client import EngineClient, ProbeFailed
from launcher.errors import Busy, LaunchError, Say, ignore
from launcher.lifecycle import waiting
from launcher.plan import path
from launcher.state import runs
from launcher.state.runs import Run
from launcher.storage import Json
from launcher.sweep import store
from launcher.sweep.judge import objective
from launcher.sweep.lineup import Arm
from launcher.sweep.run import measure, schedule
from launcher.sweep.run.arms import Arms, identity, resumed
from launcher.sweep.run.production import ProductionPause
from launcher.sweep.run.progress import Progress, earlier_pace
from launcher.sweep.run.rig import Rig
from launcher.sweep.run.warm_up import CompileWatch, WarmUp
from launcher.sweep.spec import Cell, Spec, describe
from launcher.sweep.store import Sweep
from launcher.verify import examination, probabilities
from launcher.verify.results import Results

_FRUITLESS_STARTS = 2  # After this many in a row an arm is skipped, or the whole sweep if nothing has been valid.
_FRUITLESS_CELLS = 3  # After this many at the head of a start, the rest of the start is skipped.
_BUSY_PATIENCE = 300  # GPU memory can return minutes after the last arm's exit.


def run_sweep(
    spec: Spec, arms: Arms, displace: bool, anywhere: bool, resume: bool, say: Say,
    on_cleanup: Callable[[], None], deep: bool,
) -> Sweep:  # fmt: skip
    with ProductionPause(spec.name, list(arms.requests.values()), displace, anywhere, say, deep) as pause:
        sweep = resumed(spec, arms) if resume else Sweep(runs.new_id())
        progress = Progress(say, len(spec.arms) * spec.rounds, bool(spec.least_rounds), earlier_pace(spec))
        sweep.begin(spec.facts() | identity(spec, arms))
        rig = Rig(sweep, spec, arms, pause, progress)
        with rig.in_use(on_cleanup):
            Runner(sweep, spec, arms, rig).run()
    return sweep


class Runner:
    """Starts arms, measures their cells and stores them."""

    def __init__(self, sweep: Sweep, spec: Spec, arms: Arms, rig: Rig) -> None:
        self._sweep, self._spec, self._arms, self._rig = sweep, spec, arms, rig
        self._pause, self._progress = rig.pause, rig.progress
        self.cells = [cell for cell in sweep.cells() if cell["ran"]]
        self._fruitless: Counter[str] = Counter()
        self._bench_failures = 0  # In this many starts the engine ran, and the benchmark gave nothing.
        self._arm: Run | None = None

    def run(self) -> None:
        for arm, number in schedule.starts(self._spec, self.cells):
            if self.cells_left(arm, number):
                if self._bench_failures >= _FRUITLESS_STARTS and not any(cell["ok"] for cell in self.cells):
                    raise LaunchError("gave up, since the benchmark keeps failing")
                self._progress.begin_start()
                self.run_start(arm, number)
            self._progress.passed += 1

    def cells_left(self, arm: Arm, number: int) -> list[Cell]:
        return schedule.cells_left(self._spec, self.cells, arm.label, number)

    def run_start(self, arm: Arm, number: int) -> None:
        self._rig.check_deadline()
        self._pause.drain()
        self._arm = None
        try:
            if self._fruitless[arm.label] >= _FRUITLESS_STARTS:
                raise LaunchError("skipped, since its earlier starts failed")
            self._progress.tell(f"{f'round {number}: ' if number else ''}starting {arm.label}")
            is_fruitful = self._measure_all(arm, number, self._start(arm))
            self._bench_failures += not is_fruitful
            why_not = "the benchmark kept failing"
        except (LaunchError, ProbeFailed) as error:
            self._rig.check_deadline()
            is_fruitful, why_not = False, str(error)
        self._fruitless[arm.label] = 0 if is_fruitful else self._fruitless[arm.label] + 1
        for cell in self.cells_left(arm, number):
            self._record(cell, {}, [f"the arm did not run: {why_not}"], ran=False)
        self._pause.stop_arms()
        if is_fruitful:
            self._progress.end_start()

    def _start(self, arm: Arm) -> Run:
        self._rig.bench.preload()
        give_up = time.monotonic() + _BUSY_PATIENCE
        while not self._arm:
            try:
                self._arm = self._pause.start_arm(self._arms.requests[arm.label])
            except Busy:
                if time.monotonic() > give_up:
                    raise
                self._rig.check_deadline()
                time.sleep(1)
        return self._arm

    def _measure_all(self, arm: Arm, number: int, run: Run) -> bool:
        """Measure what is left of a start. Returns whether the benchmark worked at all."""
        api = path.client(run.plan, run.placement, self._arms.requests[arm.label].secrets)
        warm_ups: dict[int, WarmUp] = {}  # An engine that has restarted is cold again.
        has_worked, failures = False, 0
        while (left := self.cells_left(arm, number)) and (has_worked or failures < _FRUITLESS_CELLS):
            status = waiting.until_up(run, self._rig.check_deadline)
            if not status.is_serving:
                raise LaunchError(status.reason or status.phase)
            if status.restarts not in warm_ups:
                began = time.monotonic()
                self.examine(arm.label, run, api)
                if self._spec.rounds > 1:
                    self._progress.set_aside(began)
                warm_ups[status.restarts] = WarmUp(run, api, self._rig.timeout)
            warm_ups[status.restarts].before(left[0])
            metrics, faults = self._measure_warm(run, api, left[0])
            if faults:
                self._rig.check_deadline()  # A cell that the deadline cut short is not finished.
            has_worked |= not any(isinstance(fault, measure.BenchFault) for fault in faults)
            failures += not self._record(left[0], metrics, faults)["overloaded"]
        return has_worked

    def _measure_warm(self, run: Run, api: EngineClient, cell: Cell) -> tuple[Json, list[str]]:
        """The warm-up cannot foresee every shape, so a cell that paid for compiling is measured once more."""
        watch, began = CompileWatch(run), time.monotonic()
        metrics, faults = self.measure(run, api, cell)
        if not (watch.has_compiled() and all(isinstance(fault, measure.TooSlow) for fault in faults)):
            return metrics, faults
        self._progress.set_aside(began)
        self._progress.tell(f"{describe(asdict(cell))}: the engine compiled kernels, so this is measured again")
        return self.measure(run, api, cell, is_repeat=True)

    def measure(self, run: Run, api: EngineClient, cell: Cell, is_repeat: bool = False) -> tuple[Json, list[str]]:
        return measure.measure(run, api, self._rig.bench, self._spec, cell, self._rig.timeout(), ignore, is_repeat)

    def examine(self, label: str, run: Run, api: EngineClient) -> None:
        """Examine the engine once for each arm, outside the timed cells."""
        store.keep_setup(self._sweep, label, run)
        facts, timeout = self._sweep.read(), self._rig.timeout
        if label not in facts["outputs"]:
            self._sweep.update(outputs=facts["outputs"] | {label: probabilities.greedy_outputs(api, timeout())})
        if self._spec.quality_margin is not None and label not in (readings := facts.get("quality", {})):
            self._progress.tell(f"{label}: checking its answers")
            hidden = partial(secrets.redact, values=secrets.parts(self._arms.requests[label].secrets))
            # The control may come later, so every failure is tried twice.
            checked = examination.examine(
                api, run.plan, bool(measure.cards_of(run)), Results(), None, hidden, repeats_all=True
            )
            reading = probabilities.read_passages(api, timeout(), hidden)
            self._rig.check_deadline()
            self._sweep.update(quality=readings | {label: reading}, checks=facts.get("checks", {}) | {label: checked})

    def _record(self, cell: Cell, metrics: Json, faults: list[str], ran: bool = True) -> Json:
        is_overload = bool(faults) and all(isinstance(fault, measure.Overload) for fault in faults)
        result = {
            "run_id": self._arm and self._arm.id,
            "ok": not faults,
            "reason": "; ".join(faults),
            "metrics": metrics,
            "ran": ran,
            "overloaded": self._spec.searches and is_overload,
            "at": units.timestamp(),
        }
        self._sweep.write_cell(cell, **result)
        self.cells.append(asdict(cell) | result)
        outcome = f"invalid: {result['reason']}" if faults else self._outcome(metrics)
        self._progress.tell(f"{describe(asdict(cell))}: {outcome}")
        return result

    def _outcome(self, metrics: Json) -> str:
        if not self._spec.searches:
            return f"{self._spec.metric} {metrics[self._spec.metric]:.4g}"
        found = ", ".join(f"{bound.metric} {metrics[bound.metric]:.4g}" for bound in self._spec.objective)
        return f"{'meets' if objective.is_met(self._spec.objective, metrics) else 'misses'} the objective ({found})"
