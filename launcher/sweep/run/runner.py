"""Running a sweep's cells, unattended."""

import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from functools import partial

from launcher import units
from launcher.config import secrets
from launcher.engines.client import EngineClient, ProbeFailed
from launcher.errors import Busy, Interrupted, LaunchError, Say
from launcher.state import runs
from launcher.state.runs import Run
from launcher.storage import Json
from launcher.sweep import store
from launcher.sweep.judge import objective
from launcher.sweep.lineup import Arm
from launcher.sweep.run import measure, schedule
from launcher.sweep.run.arms import Arms, identity, resumed
from launcher.sweep.run.bench import Bench
from launcher.sweep.run.production import ProductionPause
from launcher.sweep.spec import Cell, Spec, describe
from launcher.sweep.store import Sweep
from launcher.verify import examination, probabilities
from launcher.verify.results import Results

_FRUITLESS_STARTS = 2  # After this many in a row an arm is skipped, or the whole sweep if nothing has been valid.
_FRUITLESS_CELLS = 3  # After this many at the head of a start, the rest of the start is skipped.
_BUSY_PATIENCE = 300  # GPU memory can return minutes after the last arm's exit.


def run_sweep(
    spec: Spec, arms: Arms, displace: bool, anywhere: bool, resume: bool, say: Say,
    on_cleanup: Callable[[], None] = lambda: None, deep: bool = True,
) -> Sweep:  # fmt: skip
    """`on_cleanup` is called before production is restored, so that the caller can stop interrupting."""
    with ProductionPause(spec.name, list(arms.requests.values()), displace, anywhere, say, deep) as pause:
        sweep = resumed(spec, arms) if resume else Sweep(runs.new_id())
        runner = Runner(sweep, spec, arms, say)
        runner.begin()
        runner.run(pause, on_cleanup)
    return sweep


class Runner:
    def __init__(self, sweep: Sweep, spec: Spec, arms: Arms, say: Say) -> None:
        self._sweep, self._spec, self._arms, self._say = sweep, spec, arms, say
        self._bench = Bench(sweep, spec, arms.control, arms.composition.installation)
        self._began = time.monotonic()
        self._cells = [cell for cell in sweep.cells() if cell["ran"]]
        self._fruitless: Counter[str] = Counter()
        self._bench_failures = 0  # In this many starts the engine ran, and the benchmark gave nothing.
        self._arm: Run | None = None
        # These count the starts that this process has made, and that the schedule has passed.
        self._made = self._passed = 0

    @property
    def _time_left(self) -> float:
        return (self._spec.deadline or math.inf) - (time.monotonic() - self._began)

    def begin(self) -> None:
        old = self._sweep.read() if self._sweep.dir.exists() else {"started_at": units.timestamp(), "outputs": {}}
        fresh: Json = {"id": self._sweep.id, "problems": [], "ended_at": None}
        self._sweep.update(**old | self._spec.facts() | identity(self._spec, self._arms) | fresh)

    def run(self, production: ProductionPause, on_cleanup: Callable[[], None] = lambda: None) -> None:
        self._pause, problems = production, []
        try:
            self._run_starts()
        except (Interrupted, LaunchError, OSError) as cause:
            problems.append(f"{cause} (--resume goes on from here)")
        except BaseException as cause:
            problems.append(f"ended by {type(cause).__name__} (--resume goes on from here)")
            raise
        finally:
            try:
                on_cleanup()
                self._bench.close()
            except (Interrupted, LaunchError, OSError) as error:
                problems.append(f"the benchmark could not be ended: {error}")
            finally:
                problems += production.restore()
                self._sweep.update(problems=problems, ended_at=units.timestamp())

    def _run_starts(self) -> None:
        for arm, number in schedule.starts(self._spec, self._cells):
            if self._left(arm, number):
                self._check_deadline()
                if self._bench_failures >= _FRUITLESS_STARTS and not any(cell["ok"] for cell in self._cells):
                    raise LaunchError("gave up, since the benchmark keeps failing")
                if not self._made:
                    self._pause.drain()
                self._run_start(arm, number)
                self._made += 1
            self._passed += 1

    def _left(self, arm: Arm, number: int) -> list[Cell]:
        return schedule.cells_left(self._spec, self._cells, arm.label, number)

    def _check_deadline(self, _: object = None) -> None:
        if self._time_left <= 0:
            raise Interrupted("the deadline (SWEEP_DEADLINE) passed")

    def _run_start(self, arm: Arm, number: int) -> None:
        self._arm = None
        try:
            if self._fruitless[arm.label] >= _FRUITLESS_STARTS:
                raise LaunchError("skipped, since its earlier starts failed")
            self._progress(f"round {number}: starting {arm.label}")
            is_fruitful = self._measure_all(arm, number, self._start(arm))
            self._bench_failures += not is_fruitful
            why_not = "the benchmark kept failing"
        except (LaunchError, ProbeFailed) as error:
            self._check_deadline()
            is_fruitful, why_not = False, str(error)
        self._fruitless[arm.label] = 0 if is_fruitful else self._fruitless[arm.label] + 1
        for cell in self._left(arm, number):
            self._record(cell, {}, [f"the arm did not run: {why_not}"], ran=False)
        self._pause.stop_arms()

    def _start(self, arm: Arm) -> Run:
        self._bench.preload()
        give_up = time.monotonic() + _BUSY_PATIENCE
        while not self._arm:
            try:
                self._arm = self._pause.start_arm(self._arms.requests[arm.label])
            except Busy:
                if time.monotonic() > give_up:
                    raise
                self._check_deadline()
                time.sleep(1)
        return self._arm

    def _measure_all(self, arm: Arm, number: int, run: Run) -> bool:
        """Measure what is left of a start. Returns whether the benchmark worked at all."""
        api, warmed_at = run.plan.api(run.placement.port, self._arms.requests[arm.label].secrets), None
        has_worked, failures = False, 0
        while (left := self._left(arm, number)) and (has_worked or failures < _FRUITLESS_CELLS):
            status = self._pause.wait_until_up(run, self._check_deadline)
            if not status.is_serving:
                raise LaunchError(status.reason or status.phase)
            if warmed_at != status.restarts:
                self._examine(arm.label, run, api)
                measure.warm_up(api, self._spec, self._timeout())
                warmed_at = status.restarts
            metrics, faults = measure.measure(run, api, self._bench, self._spec, left[0], self._timeout())
            if faults:
                self._check_deadline()  # A cell that the deadline cut short is not finished.
            has_worked |= not any(isinstance(fault, measure.BenchFault) for fault in faults)
            failures += not self._record(left[0], metrics, faults)["overloaded"]
        return has_worked

    def _examine(self, label: str, run: Run, api: EngineClient) -> None:
        """Examine the engine once for each arm, outside the timed cells."""
        store.keep(self._sweep, label, run)
        facts = self._sweep.read()
        if label not in facts["outputs"]:
            self._sweep.update(outputs=facts["outputs"] | {label: probabilities.greedy_outputs(api, self._timeout())})
        if self._spec.quality_margin is not None and label not in (readings := facts.get("quality", {})):
            self._progress(f"{label}: checking its answers")
            hidden = partial(secrets.redact, values=secrets.parts(self._arms.requests[label].secrets))
            # The control may come later, so every failure is tried twice.
            checked = examination.examine(
                api, run.plan, bool(measure.cards_of(run)), Results(), None, hidden, repeats_all=True
            )
            reading = probabilities.read_passages(api, self._timeout(), hidden)
            self._check_deadline()
            self._sweep.update(quality=readings | {label: reading}, checks=facts.get("checks", {}) | {label: checked})

    def _timeout(self) -> float:
        self._check_deadline()
        return min(self._spec.cell_timeout, self._time_left, 10**6)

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
        self._cells.append(asdict(cell) | result)
        outcome = f"invalid: {result['reason']}" if faults else self._outcome(metrics)
        self._progress(f"{describe(asdict(cell))}: {outcome}")
        return result

    def _outcome(self, metrics: Json) -> str:
        if not self._spec.searches:
            return f"{self._spec.metric} {metrics[self._spec.metric]:.4g}"
        found = ", ".join(f"{bound.metric} {metrics[bound.metric]:.4g}" for bound in self._spec.objective)
        return f"{'meets' if objective.is_met(self._spec.objective, metrics) else 'misses'} the objective ({found})"

    def _progress(self, text: str) -> None:
        most = len(self._spec.arms) * self._spec.rounds
        pace = (time.monotonic() - self._began) / self._made if self._made else 0
        roughly = "at most" if self._spec.least_rounds else "about"
        left = f", {roughly} {units.span(pace * (most - self._passed))} left" if pace else ""
        self._say(f"[start {self._passed + 1}/{most}{left}] {text}")
