"""A report as titled tables of text, for the terminal, Markdown and HTML alike."""

import math
from collections.abc import Iterable
from dataclasses import asdict
from statistics import median_low
from typing import NamedTuple

from launcher.state import diff
from launcher.state.diff import Difference
from launcher.storage import Json
from launcher.sweep.judge.quality import margin_of
from launcher.sweep.judge.statistics import LEAST_ROUNDS, METRICS, Comparison, point_fields
from launcher.sweep.report import summary
from launcher.sweep.report.model import Report, measured_input

_AXES = {"concurrency": "concurrency", "input_tokens": "input", "output_tokens": "output", "request_rate": "rate"}
_COLUMNS = {
    "output_throughput": ("tokens/s", ".1f"),
    "goodput": ("goodput/s", ".2f"),
    "median_ttft_ms": ("TTFT ms", ".0f"),
    "median_tpot_ms": ("TPOT ms", ".1f"),
    "p99_itl_ms": ("p99 ITL ms", ".1f"),
    "ms_per_round": ("ms/round", ".1f"),
    "acceptance": ("accepted", ".0%"),
    "prefix_cache_hit_rate": ("cache hits", ".0%"),
    "sm_clock_mhz": ("MHz", ".0f"),
    "joules_per_token": ("J/token", ".2f"),
}
_JUDGED = ["change", "95% interval", "rounds", "verdict", ""]
_MOST_DIFFERENCES = 12  # The limit is for each kind, such as packages.


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def headline(report: Report) -> str:
    sweep = report.sweep
    direction = "higher" if METRICS[report.metric] else "lower"
    return (
        f"Sweep {sweep['name']} ({sweep['id']}, {sweep['started_at'][:10]}): {report.metric}, {direction} is "
        f"better, against {report.control}, with a margin of {sweep['margin'] * 100:g}%."
    )


def _percent(change: float | None) -> str:
    return "" if change is None else f"{change:+z.1%}"


def _judgement(row: Comparison) -> list[str]:
    return [_percent(row.change), summary.interval(row.low, row.high), str(row.rounds), row.verdict, _note(row)]


def _note(row: Comparison) -> str:
    if row.fails_quality:
        return "cannot be better: it fails the quality check"
    if row.missing_cells:
        return f"without {row.missing_cells} of the control's cells, which were never valid"
    if row.off_scale:
        cause = "a search hit an end of SWEEP_CONCURRENCY" if row.metric == "capacity" else "some cells had no goodput"
        return f"may be larger: {cause}"
    if row.verdict != "unclear":
        return ""
    if row.rounds < LEAST_ROUNDS:
        return f"too few valid rounds; it takes at least {LEAST_ROUNDS}"
    return f"about {row.rounds_needed} rounds would tell" if row.rounds_needed else "too close to the margin to tell"


def _profiles(report: Report) -> Table:
    """A share is of the sum of the clear gains, which need not add up to the whole: profiles interact."""
    lacking = report.sweep.get("without", {})
    judged = [row for row in report.overall if row.arm in lacking and row.change is not None]
    gains = {row.arm: abs(math.log1p(row.change or 0)) for row in judged if row.verdict == "worse"}
    rows = []
    for row in judged:
        change, high, low = (value and summary.inverse(value) for value in (row.change, row.low, row.high))
        interval = summary.interval(low, high)
        share = f"{gains[row.arm] / sum(gains.values()):.0%}" if row.arm in gains else ""
        verdict = summary.profile_verdict(report, row)
        rows.append(
            [lacking[row.arm], _percent(change), interval, share, verdict, summary.profile_harm(report, row.arm)]
        )
    return Table("What each profile gives", ["profile", "change with it", "95% interval", "share", "verdict", ""], rows)


def _capacity(report: Report) -> Table:
    rows = [
        [
            arm,
            str(tokens),
            str(output or report.sweep["output_tokens"]),
            summary.clients(report, median_low(found)),
            " ".join(map(str, found)),
        ]
        for (arm, tokens, output), found in summary.capacities(report).items()
    ]
    return Table("Capacity", ["arm", "input", "output", "concurrent clients (median)", "by round"], rows)


def _quality(report: Report) -> Table:
    rows = [
        [row.arm, f"{row.perplexity:.5g}" if row.perplexity else "", _percent(row.change), row.verdict, row.reason]
        for row in report.quality
    ]
    margin = margin_of(report.sweep)
    title = f"Quality, with a margin of {margin * 100:g}%" if math.isfinite(margin) else "Quality"
    return Table(title, ["arm", "perplexity", "change", "check", ""], rows)


def _differing(differences: Iterable[Difference]) -> list[list[str]]:
    sections: dict[str, list[list[str]]] = {}
    for found in differences:
        values = ("not set" if value is None else str(value) or "empty" for value in (found.a, found.b))
        sections.setdefault(found.section, []).append([found.section, found.name, *values])
    for section, rows in sections.items():
        if (more := len(rows) - _MOST_DIFFERENCES) > 1:
            rows[_MOST_DIFFERENCES:] = [[section, f"and {more} more", "", ""]]
    return [row for rows in sections.values() for row in rows]


def _arm_differences(report: Report) -> Table:
    control = report.setups.get(report.control, {})
    rows = [[arm, *row] for arm, setup in report.setups.items() for row in _differing(diff.compare(control, setup))]
    return Table("How the arms differ", ["arm", "in", "name", "control's", "arm's"], rows)


def _since_last_good(report: Report) -> Table:
    fallen = (drift for drift in report.drifts.values() if drift.has_fallen)
    if not (drift := next(fallen, report.drift)):
        return Table("", [], [])
    rows = _differing(drift.differences) or [["nothing that is recorded", "", "", ""]]
    return Table(f"What differs from sweep {drift.last_good}", ["in", "name", "then", "now"], rows)


def _control_by_night(report: Report) -> Table:
    title, header = "The control against its own history", ["change", "limit", "good nights", "last good", ""]
    if drift := report.drift:
        verdict = "worse" if drift.has_fallen else "within the limit"
        row = [_percent(drift.change), f"{drift.limit:.1%}", str(drift.nights), drift.last_good, verdict]
        return Table(title, header, [row])
    return Table(title, [], [["not compared: no earlier sweep put the same load on it"]] if report.against else [])


def _troubles(report: Report) -> list[Table]:
    lines = {"Failures": report.failures, "Regressions": summary.regressions(report)}
    return [Table(title, [], [[line] for line in found]) for title, found in lines.items()]


def alarms(report: Report) -> list[Table]:
    """Return what cron should mail."""
    found = [*_troubles(report), *([_since_last_good(report)] if report.regressions else [])]
    return [table for table in found if table.rows]


def findings(report: Report) -> list[Table]:
    """Return what a reader needs first."""
    movements = [[row.arm, *_judgement(row)[:4]] for row in report.movements]
    everything = (
        Table("Measured on", [], [[name, text] for name, text in summary.conditions(report).items()]),
        _arm_differences(report),
        Table("Verdicts", ["arm", *_JUDGED], [[row.arm, *_judgement(row)] for row in report.overall]),
        _profiles(report),
        _capacity(report),
        _quality(report),
        *_troubles(report),
        _control_by_night(report),
        _since_last_good(report),
        Table(f"Ratio to the control, against sweep {report.against}", ["arm", *_JUDGED[:4]], movements),
    )
    return [table for table in everything if table.rows]


def details(report: Report) -> list[Table]:
    means, axes = report.means(), [axis for axis in _AXES if any(cell.get(axis) is not None for cell in report.cells)]

    def place(row: Json) -> list[str]:
        return [row["arm"], *(f"{row[axis]:.10g}" if row[axis] else "" for axis in axes)]

    wanted = _COLUMNS | {
        n: (n, ".4g") for n in (report.metric, *(b.metric for b in report.method.bounds)) if n not in _COLUMNS
    }
    columns = {name: style for name, style in wanted.items() if any(name in metrics for metrics in means.values())}
    measured = []
    for (arm, *point), metrics in means.items():
        row = {"arm": arm, **point_fields(tuple(point))}
        if row["input_tokens"] in report.input_lengths:
            row["input_tokens"] = round(measured_input(metrics))
        values = (format(metrics[name], style) if name in metrics else "" for name, (_, style) in columns.items())
        measured.append([*place(row), *values])
    cells = [row for row in report.comparisons if row.concurrency is not None]
    judged = [[*place(report.labelled(asdict(row))), *_judgement(row)] for row in cells]
    outputs = [
        [d["arm"], *(repr(d[key]) for key in ("prompt", "control", "output"))] for d in report.output_differences
    ]
    header = ["arm", *(_AXES[axis] for axis in axes)]
    everything = (
        Table("Greedy outputs that differ from the control's", ["arm", "prompt", "control", "arm's"], outputs),
        Table("By cell", [*header, *_JUDGED], judged if len(cells) > len(report.overall) else []),
        Table("Means over valid rounds", [*header, *(title for title, _ in columns.values())], measured),
    )
    return [table for table in everything if table.rows]
