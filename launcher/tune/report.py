"""A tuning in words and tables: its verdict and its search, and then the sweep that confirmed it."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.storage import Json
from launcher.sweep.judge.method import Method
from launcher.sweep.report import summary
from launcher.sweep.report.document import Document, of_sweep
from launcher.sweep.report.tables import Table
from launcher.sweep.spec import describe
from launcher.tune.effects import Effect, effects_of
from launcher.tune.outcome import Tuned
from launcher.tune.record import Record
from launcher.tune.space import Trial

if TYPE_CHECKING:
    from launcher.sweep.report.plots import Plot


def document(tuned: Tuned) -> Document:
    report, record = tuned.report, tuned.record
    confirmation, effects = of_sweep(report), effects_of(record, report.metric)

    def drawn() -> Iterator["Plot"]:
        from launcher.tune.plots import plots

        yield from plots(record, report.metric, effects)
        yield from (plot for plot in confirmation.plots() if plot.title != "Trend")

    failures = [Table("Failures", [], [[line] for line in tuned.failures])] if tuned.failures else []
    own = [table for table in (_path(record, report.metric), _effects(effects)) if table.rows]
    return replace(
        confirmation,
        title=f"Tuning of {record.name}",
        sentences=sentences(tuned),
        headline=headline(tuned),
        findings=[*failures, *own],
        details=[table for table in confirmation.tables if report.cells and table.title != "Failures"],
        alarms=failures,
        plots=drawn,
    )


def headline(tuned: Tuned) -> str:
    sweep, record = tuned.report.sweep, tuned.record
    searched = f"{tuned.starts} of {record.starts} starts"
    return f"Tuning {sweep['id']} of {record.name} ({sweep['started_at'][:10]}, {searched}): {goal(sweep)}."


def goal(facts: Json) -> str:
    """Say what is tuned for, from a sweep's facts."""
    is_range = facts["metric"] == "capacity"
    load = {
        "concurrency": ("-" if is_range else "/").join(map(str, facts["concurrency"])),
        "input_tokens": "/".join(str(tokens) for tokens in facts["input_tokens"] if tokens),
        "output_tokens": "/".join(map(str, facts["output_lengths"] or [facts["output_tokens"]])),
    }
    bounds = " ".join(map(str, Method.of(facts).bounds))
    return f"{summary.title_of(facts['metric'])}{f' under {bounds}' if bounds else ''}, with {describe(load)}"


def sentences(tuned: Tuned) -> list[str]:
    record, row = tuned.record, tuned.comparison
    if not record.is_finished:
        return [f"The tuning of {record.name} is not finished. Add --resume to go on."]
    if tuned.verdict == "keep" or not (row and record.finalist):
        return [f"Keep the present settings of {record.name}.", _why_keep(tuned), *_at_the_limit(tuned)]
    saved = f" They are saved in profiles/{Path(record.profile).name}." if record.profile else ""
    return [
        f"Better settings for {record.name}: {summary.measured_change(row)}.",
        f"They are {record.space.describe(record.finalist)}, confirmed in {row.rounds} rounds of fresh starts.{saved}",
        *(summary.what_got_worse(tuned.report) or ["Nothing else that was measured got clearly worse."]),
        *_at_the_limit(tuned),
    ]


def _why_keep(tuned: Tuned) -> str:
    record, row = tuned.record, tuned.comparison
    if record.finalist:
        best = f"The best find was {record.space.describe(record.finalist)}, but"
        if tuned.objection or not row:
            return f"{best} {tuned.objection or 'no round gave a comparison'}."
        meets = "" if record.trials[0].may_win else " In the search it met the objective, which the present ones miss."
        return f"{best} its gain was not confirmed: {summary.measured_change(row)}.{meets}"
    if any(trial.may_win for trial in record.trials):
        margin = tuned.report.sweep["margin"]
        failed = sum(trial.score is None for trial in record.trials)
        none = f"None of {len(record.trials) - 1} candidates promised a gain beyond the margin of {margin * 100:g}%."
        return f"{none} Of those, {failed} failed or could not start." if failed else none
    nearest = max(record.trials, key=lambda trial: -math.inf if trial.has_fallen else trial.score or 0)
    return f"Nothing meets the objective. The nearest is {_settings(record, nearest)}, which {nearest.note}."


def _at_the_limit(tuned: Tuned) -> list[str]:
    highest = tuned.report.sweep["concurrency"][-1]
    if tuned.report.method.ladder and any(round(trial.value or 0) >= highest for trial in tuned.record.trials):
        return [f"The search ended at {highest} clients, so a gain may be hidden: raise --concurrency 1-{highest}."]
    return []


def _settings(record: Record, trial: Trial) -> str:
    return record.space.describe(trial.candidate) or "the present settings"


def _path(record: Record, metric: str) -> Table:
    rows, starts = [], 0
    for trial in record.trials:
        starts += trial.is_started
        value, present = trial.value, record.trials[0].value
        change = f"{value / present - 1:+z.1%}" if value and present and trial is not record.trials[0] else ""
        note = "the finalist" if trial.candidate == record.finalist else trial.note or _gauges(trial)
        shown = "" if value is None else f"{value:.4g}"
        rows.append([str(starts) if trial.is_started else "", _settings(record, trial), shown, change, note])
    return Table("The search", ["start", "settings", summary.title_of(metric), "change", ""], rows)


def _gauges(trial: Trial) -> str:
    if not (seen := trial.signals):
        return ""
    preempted = f", {seen.preemptions:g} preempted" if seen.preemptions else ""
    return f"{seen.running:g} running, {seen.waiting:g} waiting, KV {seen.kv_usage:.0%}{preempted}"


def _effects(effects: list[Effect]) -> Table:
    rows = [
        [knob, present, choice, "failed" if change is None else f"{change:+z.0%}", "chosen" if is_chosen else ""]
        for knob, present, choice, change, is_chosen in effects
    ]
    return Table("Each knob's effect, as the search estimates it", ["knob", "from", "to", "change", ""], rows)
