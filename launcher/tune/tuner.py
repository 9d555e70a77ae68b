"""A whole tuning: the search and its confirmation, in one pause of production."""

import shutil
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from launcher.errors import ConfigError, LaunchError, Say
from launcher.state import runs
from launcher.sweep import store
from launcher.sweep.judge.method import Method
from launcher.sweep.judge.statistics import LEAST_ROUNDS
from launcher.sweep.run.arms import Arms
from launcher.sweep.run.production import ProductionPause
from launcher.sweep.run.progress import Progress, earlier_pace
from launcher.sweep.run.rig import Rig
from launcher.sweep.run.runner import Runner
from launcher.sweep.spec import Spec
from launcher.sweep.store import Sweep
from launcher.tune import scoring
from launcher.tune.record import KEY, Record, finalist_label, search_of
from launcher.tune.search import Search
from launcher.tune.space import Candidate, Trial
from launcher.tune.task import Task
from launcher.tune.trials import ROUND, TrialRunner


def run_tuning(
    task: Task, displace: bool, anywhere: bool, resume: bool, say: Say, on_cleanup: Callable[[], None]
) -> Sweep:
    with ProductionPause(task.spec.name, [task.arms.control], displace, anywhere, say, task.is_deep) as pause:
        sweep, record = _opened(task, resume)
        progress = Progress(say, record.starts, True, earlier_pace(task.spec))
        rig = Rig(sweep, task.spec, task.arms, pause, progress)
        with rig.in_use(on_cleanup):
            Tuner(sweep, record, replace(task, space=record.space), rig).run()
    return sweep


def _opened(task: Task, resume: bool) -> tuple[Sweep, Record]:
    if resume and (earlier := store.newest_first(task.spec.name)):
        sweep, record = earlier[0], Record.of(earlier[0].read())
        if record.identity != task.identity:
            raise ConfigError(f"{task.name} or the load has changed since tuning {sweep.id}. Run it without --resume.")
        if not record.is_searched:
            record = replace(record, starts=max(task.starts, record.search_starts + 2 * LEAST_ROUNDS))
        sweep.begin({KEY: asdict(record)})
        return sweep, record
    sweep, record = Sweep(runs.new_id()), Record(task.name, task.space, task.starts, task.identity)
    sweep.begin(task.spec.facts() | {KEY: asdict(record)})
    return sweep, record


class Tuner:
    def __init__(self, sweep: Sweep, record: Record, task: Task, rig: Rig) -> None:
        self._sweep, self._record, self._task, self._rig = sweep, record, task, rig
        self._search, self._progress = search_of(sweep), rig.progress
        self._method = Method.of(task.spec.facts())

    def run(self) -> None:
        self._progress.passed = self._record.search_starts
        if not self._record.trials:
            self._measure_present()
        while not self._record.is_searched:
            self._step()
        if self._record.finalist and not self._record.is_finished:
            self._confirm(self._record.finalist, self._record.rounds)
        self._keep(is_finished=True)

    def _measure_present(self) -> None:
        self._search.begin({})
        trial = self._measured(self._task.space.present, self._task.spec, self._task.arms, None)
        if trial.score is None:
            shutil.rmtree(self._search.dir)  # It is measured anew once the cause is mended.
            raise LaunchError(f"the present settings could not be measured: {trial.note}")
        self._add(trial)

    def _step(self) -> None:
        self._progress.begin_start()
        record = self._record
        search = Search(record.space, record.trials, record.starts, self._task.spec.margin)
        if not (candidate := search.next()):
            self._keep(is_searched=True, finalist=search.finalist, rounds=search.rounds)
            return
        try:
            spec, arms = self._task.with_arm(self._label(candidate), candidate)
        except ConfigError as error:
            self._progress.tell(f"{self._label(candidate)} is discarded without a start: {error}")
            self._add(Trial(candidate, note=f"discarded: {str(error).splitlines()[0]}", is_started=False))
        else:
            self._add(self._measured(candidate, spec, arms, search.leader))

    def _label(self, candidate: Candidate) -> str:
        return self._record.space.describe(candidate) or self._task.name

    def _measured(self, candidate: Candidate, spec: Spec, arms: Arms, leader: Trial | None) -> Trial:
        arm = spec.arms[-1]
        runner = TrialRunner(self._search, spec, arms, self._rig, self._label(leader.candidate) if leader else "")
        has_failed = any(cell["arm"] == arm.label and not cell["ran"] for cell in self._search.cells())
        if runner.cells_left(arm, ROUND) and not has_failed:  # A kill may have come just after its last cell.
            runner.run_start(arm, ROUND)
        cells = [cell for cell in self._search.cells() if cell["arm"] == arm.label]
        return scoring.trial_of(candidate, self._method, cells, leader)

    def _add(self, trial: Trial) -> None:
        self._keep(trials=(*self._record.trials, trial))
        self._progress.passed = self._record.search_starts

    def _keep(self, **changes: Any) -> None:
        self._record = replace(self._record, **changes)
        self._record.write(self._sweep)

    def _confirm(self, finalist: Candidate, rounds: int) -> None:
        spec, arms = self._task.with_arm(finalist_label(self._task.name), finalist)
        spec = replace(spec, rounds=rounds)
        self._sweep.update(**spec.facts())
        self._progress.starts, self._progress.may_end_early = self._progress.passed + 2 * rounds, False
        self._progress.tell(f"confirming {self._label(finalist)} in {rounds} rounds")
        Runner(self._sweep, spec, arms, self._rig).run()
        # If the present settings do not start either, the machine is at fault, and nothing has been decided.
        if lost := next((c for c in self._sweep.cells() if c["arm"] == self._task.name and not c["ran"]), None):
            raise LaunchError(f"the present settings could not be measured: {scoring.reason_of(lost)}")
