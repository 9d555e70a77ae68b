"""What `launch sweep` and `launch report` do, without printing and without signal handlers."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from launcher import units
from launcher.config.names import Source
from launcher.errors import ConfigError, Say, ignore
from launcher.notify.alarms import Kind
from launcher.notify.pages import page
from launcher.operate import sources
from launcher.plan.compose import run_name
from launcher.sweep import store
from launcher.sweep.report import summary
from launcher.sweep.report.document import Document, of_sweep
from launcher.sweep.report.model import Report, previous, since_accepted
from launcher.sweep.run import progress
from launcher.sweep.run.arms import Arms
from launcher.sweep.run.runner import run_sweep
from launcher.sweep.spec import Cell, Spec


def sweep(
    source: Source, *, replace: bool = False, resume: bool = False, against: str | None = None, anywhere: bool = False,
    deep: bool = True, say: Say = ignore,
    on_cleanup: Callable[[], None] = ignore,
) -> Report:  # fmt: skip
    """Run a sweep and judge it. A KeyboardInterrupt restores production before it is raised."""
    spec, arms = _prepared(source, say, resume)
    require_extra()
    if against not in (None, "previous"):
        store.find(against)
    try_benchmark(spec, arms, say, is_drain_at_stake=replace)
    result = report(run_sweep(spec, arms, replace, anywhere, resume, say, on_cleanup, deep).id, against=against)
    if lines := summary.regressions(result):
        command, control = f"launch report {result.sweep['id']} --against {against}", arms.control
        page(
            Kind.REGRESSION,
            control.plan,
            " ".join(lines),
            name=spec.name,
            command=command,
            secret_values=control.secrets,
        )
    return result


@dataclass(frozen=True)
class Preview:
    cells: list[Cell]  # They are listed as if no arm were decided early. A search has a concurrency of 0.
    starts: int
    seconds: float
    basis: str  # This says what the seconds rest on.


def preview(source: Source, *, say: Say = ignore) -> Preview:
    """Check a sweep, and say what it will do."""
    spec, arms = _prepared(source, say)
    try_benchmark(spec, arms, say, is_drain_at_stake=False)
    starts = spec.starts()
    seconds, basis = progress.estimate(spec, arms.control.plan, len(starts))
    return Preview([cell for _, cells in starts for cell in cells], len(starts), seconds, basis)


def report(
    name: str | None = None, *, against: str | None = None, metric: str | None = None, accept: bool = False
) -> Report:
    """Judge a stored sweep: by id, or the newest of a name, or the newest of all."""
    require_extra()
    found = store.find(name)
    if accept:
        _accept(found)
    if against == "previous":
        nights = since_accepted(found)
        return Report.of(found, previous(nights), metric, nights)
    return Report.of(found, store.find(against) if against else None, metric)


def _accept(found: store.Sweep) -> None:
    if not (found.read()["ended_at"] and any(cell["ok"] for cell in found.cells())):
        raise ConfigError(f"Sweep {found.id} has not ended, or measured nothing, so it cannot be the reference.")
    found.update(accepted_at=units.timestamp())


def document(result: Report) -> Document:
    from launcher.tune import outcome, record, report

    # A question about another metric or another night is one about the confirmation, which is a plain sweep.
    is_tuning = record.KEY in result.sweep and not (result.explored or result.against)
    return report.document(outcome.Tuned(result)) if is_tuning else of_sweep(result)


def past(name: str | None = None) -> list[Report]:
    """Return the stored sweeps, newest first: all, or those that share a name with this one."""
    require_extra()
    return [Report.of(found) for found in store.newest_first(name and store.find(name).read()["name"])]


def _prepared(source: Source, say: Say, resume: bool = False) -> tuple[Spec, Arms]:
    spec = Spec.load(source, store.traffic_of(run_name(source.name)) if resume else None)
    arms = Arms.prepare(spec)
    say(f"sweep {Path(source.name).name.removesuffix('.env')}: {sources.where_from(arms.composition)}")
    if spec.traffic:
        say(f"The traffic of {spec.arms[0].label}: {spec.traffic.in_words()}")
    for finding in arms.findings:
        say(str(finding))
    return spec, arms


def try_benchmark(spec: Spec, arms: Arms, say: Say, is_drain_at_stake: bool) -> None:
    if not spec.bench_cmd and (spec.bench_args or spec.dataset or is_drain_at_stake):
        say("Trying the benchmark's arguments and data")
        arms.check_benchmark(spec)


def require_extra() -> None:
    if missing := [name for name in ("scipy", "matplotlib") if not importlib.util.find_spec(name)]:
        raise ConfigError(
            f"Sweeps need {' and '.join(missing)}. Install the extra `bench`: in a checkout, pip install '.[bench]'"
        )
