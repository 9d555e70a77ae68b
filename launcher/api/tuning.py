"""What `launch tune` does, without printing and without signal handlers. Importing it takes the extra `bench`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from launcher.api import sweeps
from launcher.config.names import Source
from launcher.errors import LaunchError, Say, ignore
from launcher.operate import restart, sources
from launcher.plan.compose import run_name
from launcher.state import intent, provenance, shape
from launcher.sweep import store
from launcher.sweep.report import summary
from launcher.sweep.report.model import Report
from launcher.sweep.run import progress
from launcher.sweep.store import Sweep
from launcher.tune import profile, report
from launcher.tune.goal import Goal, sweep_name
from launcher.tune.outcome import Tuned
from launcher.tune.record import Record, finalist_label
from launcher.tune.task import Task
from launcher.tune.tuner import run_tuning


@dataclass(frozen=True)
class Options:
    goal: Goal
    starts: int
    lossy: bool
    save: str
    resume: bool
    deep: bool
    sets: list[str]
    gpus: str | None
    site: str | None
    root: Path | None


@dataclass(frozen=True)
class Values:
    present: str
    choices: list[str]


@dataclass(frozen=True)
class Preview:
    knobs: dict[str, Values]
    starts: int
    seconds: float
    basis: str  # This says what the seconds rest on.


def tune(
    name: str, options: Options, displace: bool, say: Say = ignore, on_cleanup: Callable[[], None] = ignore
) -> Tuned:
    """A KeyboardInterrupt restores production before it is raised. A tuning that is cut short raises too."""
    task, path = _prepared(name, options, say)
    sweeps.try_benchmark(task.spec, task.arms, say, is_drain_at_stake=displace)
    sweep = run_tuning(task, displace, bool(options.root or options.site), options.resume, say, on_cleanup)
    tuned = Tuned(Report.of(sweep))
    if not tuned.record.is_finished:
        raise LaunchError(f"The tuning of {task.name} is not finished: {'; '.join(tuned.report.sweep['problems'])}")
    if tuned.verdict == "better" and not (tuned.profile == str(path) and path.exists()):
        _save(tuned, task, path, sweep)
        return Tuned(Report.of(sweep))
    return tuned


def preview(name: str, options: Options, say: Say = ignore) -> Preview:
    """Check a tuning, and say what it may change."""
    task, _ = _prepared(name, options, say)
    sweeps.try_benchmark(task.spec, task.arms, say, is_drain_at_stake=False)
    knobs = {
        knob.name: Values(knob.choices[knob.present].label, [choice.label for choice in knob.choices])
        for knob in task.space.knobs
    }
    return Preview(knobs, task.starts, *progress.estimate(task.spec, task.arms.control.plan, task.starts))


def _prepared(given: str, options: Options, say: Say) -> tuple[Task, Path]:
    name = run_name(given)
    source, resumed = _source(given, options, say), store.newest_first(sweep_name(name)) if options.resume else []
    path = profile.path_for(source.root, options.save, Record.of(resumed[0].read()).profile if resumed else "")
    # A tuning that is resumed keeps its load, although production has served more since.
    traffic = store.traffic_of(sweep_name(name)) if resumed else shape.of_name(name)
    task = Task.prepare(name, source, options.goal, options.starts, options.lossy, options.deep, traffic, say)
    if task.spec.traffic:
        say(f"The traffic of {name}: {task.spec.traffic.in_words()}")
    say(f"Tuning {', '.join(knob.name for knob in task.space.knobs)} for {report.goal(task.spec.facts())}")
    for finding in task.arms.findings:
        say(str(finding))
    return task, path


def _source(name: str, options: Options, say: Say) -> Source:
    """A name that runs is tuned as it was started: from its own root and site, and with its --set."""
    stored = intent.of(name) if name == run_name(name) else None
    if not (stored and stored.wanted):
        return sources.source(name, options.root, options.site, options.sets, options.gpus)
    for path in provenance.changed_layers(stored.run.record):
        say(f"note: {path} has changed since {name} was started, and is tuned as it is now.")
    source = restart.source_to_reload(stored.run, options.root, options.site)
    return replace(source, sets=(*source.sets, *sources.overrides(options.sets, options.gpus)))


def _save(tuned: Tuned, task: Task, path: Path, sweep: Sweep) -> None:
    facts = summary.conditions(tuned.report)
    evidence = [
        report.sentences(tuned)[0],
        *summary.what_got_worse(tuned.report),
        report.headline(tuned),
        *(f"{name}: {facts[name]}" for name in ("Model", "Engine", "Machine", "Rounds") if name in facts),
    ]
    profile.write(path, tuned.settings, evidence)
    replace(tuned.record, profile=str(path)).write(sweep)
    sweep.update(deploy={finalist_label(task.name): profile.command(task.name, task.source, path.stem, tuned.settings)})
