"""Running a sweep's cells, unattended."""

import math
import signal
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict

from launcher import storage, units
from launcher.engines.api import ProbeFailed
from launcher.errors import Busy, ConfigError, LaunchError
from launcher.records import runs
from launcher.records.runs import Run
from launcher.storage import Json
from launcher.sweep import measure, store
from launcher.sweep.arms import Arms
from launcher.sweep.bench import Bench
from launcher.sweep.production import Node
from launcher.sweep.spec import Arm, Cell, Spec
from launcher.sweep.store import Sweep

_FAILED_STARTS_TO_SKIP_AN_ARM = 2
_BUSY_PATIENCE = 300  # GPU memory can return minutes after the last arm's exit
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_NOT_OF_THE_METHOD = ("arms", "rounds", "deadline", "cell_timeout", "path")


class Interrupted(BaseException):
    pass


def run_sweep(
    spec: Spec, arms: Arms, displace: bool, anywhere: bool, resume: bool, say: Callable[[str], None]
) -> Sweep:
    with Node(spec.name, list(arms.requests.values()), displace, anywhere, say) as node:
        sweep = _resumed(spec, arms) if resume else Sweep(runs.new_id())
        runner = Runner(sweep, spec, arms, say)
        runner.begin()
        runner.run(node)
    return sweep


def _method(spec: Spec, arms: Arms) -> Json:
    method = {key: value for key, value in asdict(spec).items() if key not in _NOT_OF_THE_METHOD}
    return {"method": storage.digest(method), "plans": arms.digests()}


def _resumed(spec: Spec, arms: Arms) -> Sweep:
    if not (earlier := store.newest_first(spec.name)):
        return Sweep(runs.new_id())
    if any(earlier[0].read()[key] != value for key, value in _method(spec, arms).items()):
        raise ConfigError(f"The sweep or its arms have changed since {earlier[0].id}. Run it without --resume.")
    return earlier[0]


class Runner:
    def __init__(self, sweep: Sweep, spec: Spec, arms: Arms, say: Callable[[str], None]) -> None:
        self._sweep, self._spec, self._arms, self._say = sweep, spec, arms, say
        self._bench = Bench(sweep, spec, arms.control, arms.composition.installation)
        self._began = time.monotonic()
        self._failed_starts: Counter[str] = Counter()
        self._arm: Run | None = None
        done = {Cell(c["arm"], c["round"], c["concurrency"], c["input_tokens"]) for c in sweep.cells() if c["ran"]}
        pending = ((arm, [cell for cell in cells if cell not in done]) for arm, cells in spec.starts())
        self._starts = [(arm, cells) for arm, cells in pending if cells]
        self._done, self._to_do = 0, sum(len(cells) for _, cells in self._starts)

    @property
    def _time_left(self) -> float:
        return (self._spec.deadline or math.inf) - (time.monotonic() - self._began)

    def begin(self) -> None:
        spec, old = self._spec, self._sweep.read() if self._sweep.dir.exists() else {}
        facts = {key: value for key, value in asdict(spec).items() if key not in ("arms", "cell_timeout")}
        self._sweep.update(
            **{"started_at": units.timestamp(), "outputs": {}} | old | facts | _method(spec, self._arms)
            | {"id": self._sweep.id, "arms": [arm.label for arm in spec.arms], "problems": [], "ended_at": None}
        )  # fmt: skip

    def _interrupt(self, number: int, _: object) -> None:
        self._ignore_signals()
        raise Interrupted(f"interrupted by {signal.Signals(number).name}")

    def _ignore_signals(self) -> None:
        for number in _SIGNALS:
            signal.signal(number, lambda *_: self._say("Cleaning up; this is not interrupted."))

    def run(self, production: Node) -> None:
        self._node, problems = production, []
        try:
            for number in _SIGNALS:
                signal.signal(number, self._interrupt)
            if self._starts:
                production.drain()
            for arm, cells in self._starts:
                self._run_start(arm, cells)
        except (Interrupted, LaunchError, OSError) as cause:
            problems.append(f"{cause}, with {self._to_do - self._done} cells left (--resume goes on from here)")
        finally:
            self._ignore_signals()
            self._bench.close()
            problems += production.restore()
        self._sweep.update(problems=problems, ended_at=units.timestamp())

    def _check_deadline(self, _: object = None) -> None:
        if self._time_left <= 0:
            raise Interrupted("the deadline (SWEEP_DEADLINE) passed")

    def _run_start(self, arm: Arm, cells: list[Cell]) -> None:
        self._check_deadline()
        left, self._arm = list(cells), None
        try:
            if self._failed_starts[arm.label] >= _FAILED_STARTS_TO_SKIP_AN_ARM:
                raise LaunchError("skipped, since its earlier starts failed")
            self._progress(f"round {cells[0].round}: starting {arm.label}")
            run = self._start(arm)
            self._failed_starts[arm.label] = 0
            self._measure_all(arm, run, left)
        except (LaunchError, ProbeFailed) as error:
            self._check_deadline()
            self._failed_starts[arm.label] += 1
            for cell in left:
                self._record(cell, {}, [f"the arm did not run: {error}"], ran=False)
        self._node.stop_arms()

    def _start(self, arm: Arm) -> Run:
        self._bench.preload()
        give_up = time.monotonic() + _BUSY_PATIENCE
        while not self._arm:
            try:
                self._arm = self._node.start_arm(self._arms.requests[arm.label])
            except Busy:
                if time.monotonic() > give_up:
                    raise
                self._check_deadline()
                time.sleep(1)
        return self._arm

    def _measure_all(self, arm: Arm, run: Run, left: list[Cell]) -> None:
        api, warmed_at = run.plan.api(run.placement.port, self._arms.requests[arm.label].secrets), None
        while left:
            status = self._node.wait_until_up(run, self._check_deadline)
            if not status.is_serving:
                raise LaunchError(status.reason or status.phase)
            if warmed_at != status.restarts:
                measure.warm_up(api, self._spec, self._timeout())
                if arm.label not in (outputs := self._sweep.read()["outputs"]):
                    self._sweep.update(outputs=outputs | {arm.label: measure.greedy_outputs(api, self._timeout())})
                warmed_at = status.restarts
            metrics, faults = measure.measure(run, api, self._bench, self._spec, left[0], self._timeout())
            if faults:
                self._check_deadline()  # a cell that the deadline cut short is not finished
            self._record(left.pop(0), metrics, faults)

    def _timeout(self) -> float:
        self._check_deadline()
        return min(self._spec.cell_timeout, self._time_left, 10**6)

    def _record(self, cell: Cell, metrics: Json, faults: list[str], ran: bool = True) -> None:
        result = {
            "run_id": self._arm and self._arm.id,
            "ok": not faults,
            "reason": "; ".join(faults),
            "metrics": metrics,
        }
        self._sweep.write_cell(cell, **result, ran=ran, at=units.timestamp())
        self._done += 1
        outcome = f"invalid: {result['reason']}" if faults else f"{self._spec.metric} {metrics[self._spec.metric]:.4g}"
        self._progress(f"{cell.arm}, concurrency {cell.concurrency}, {cell.input_tokens} tokens: {outcome}")

    def _progress(self, text: str) -> None:
        pace = (time.monotonic() - self._began) / self._done if self._done else 0
        left = f", about {units.span(pace * (self._to_do - self._done))} left" if pace else ""
        self._say(f"[{self._done}/{self._to_do}{left}] {text}")
