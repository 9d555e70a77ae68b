"""A report as titled tables of text, for the terminal, Markdown and HTML alike, and as CSV."""

import csv
import io
import re
from collections.abc import Iterable
from typing import NamedTuple

from launcher.sweep.report import Report
from launcher.sweep.statistics import METRICS, Comparison

_COLUMNS = {
    "output_throughput": ("tokens/s", ".1f"),
    "median_ttft_ms": ("TTFT ms", ".0f"),
    "median_tpot_ms": ("TPOT ms", ".1f"),
    "p99_itl_ms": ("p99 ITL ms", ".1f"),
    "ms_per_round": ("ms/round", ".1f"),
    "acceptance": ("accepted", ".0%"),
    "prefix_cache_hit_rate": ("cache hits", ".0%"),
    "sm_clock_mhz": ("MHz", ".0f"),
    "joules_per_token": ("J/token", ".2f"),
}


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def headline(report: Report) -> str:
    sweep = report.sweep
    direction = "higher" if METRICS[sweep["metric"]] else "lower"
    return (
        f"Sweep {sweep['name']} ({sweep['id']}, {sweep['started_at'][:10]}): {sweep['metric']}, {direction} is "
        f"better, against {sweep['arms'][0]}, with a margin of {sweep['margin'] * 100:g}%."
    )


def _judgement(row: Comparison) -> list[str]:
    change = "" if row.change is None else f"{row.change:+.1%}"
    interval = "" if row.low is None else f"{row.low:+.1%} to {row.high:+.1%}"
    return [change, interval, str(row.rounds), row.verdict, _note(row)]


def _note(row: Comparison) -> str:
    if row.missing_cells:
        return f"without {row.missing_cells} of the control's cells, which were never valid"
    if row.verdict != "unclear":
        return ""
    if row.rounds < 2:
        return "too few valid rounds; it takes at least 3"
    return f"about {row.rounds_needed} rounds would tell" if row.rounds_needed else "too close to the margin to tell"


def _movements(report: Report, rows: Iterable[Comparison]) -> Table:
    header = ["arm", "change", "95% interval", "rounds", "verdict"]
    return Table(
        f"Ratio to the control, against sweep {report.against}", header, [[r.arm, *_judgement(r)[:4]] for r in rows]
    )


def alarms(report: Report) -> list[Table]:
    """What cron should mail."""
    failures = Table("Failures", [], [[line] for line in report.failures])
    return [table for table in (failures, _movements(report, report.regressions)) if table.rows]


def tables(report: Report) -> list[Table]:
    judged, point = ["change", "95% interval", "rounds", "verdict", ""], ["arm", "concurrency", "input"]
    means = report.means()
    columns = {name: style for name, style in _COLUMNS.items() if any(name in metrics for metrics in means.values())}
    measured = [
        [
            *map(str, key),
            *(format(metrics[name], style) if name in metrics else "" for name, (_, style) in columns.items()),
        ]
        for key, metrics in means.items()
    ]
    details = [
        [r.arm, str(r.concurrency), str(r.input_tokens), *_judgement(r)] for r in report.comparisons if r.concurrency
    ]
    outputs = [
        [d["arm"], *(repr(d[key]) for key in ("prompt", "control", "output"))] for d in report.output_differences
    ]
    everything = (
        Table("Verdicts", ["arm", *judged], [[row.arm, *_judgement(row)] for row in report.overall]),
        Table("Failures", [], [[line] for line in report.failures]),
        _movements(report, report.movements),
        Table("Greedy outputs that differ from the control's", ["arm", "prompt", "control", "arm's"], outputs),
        Table("By cell", [*point, *judged], details),
        Table("Means over valid rounds", [*point, *(title for title, _ in columns.values())], measured),
    )
    return [table for table in everything if table.rows]


def markdown(report: Report) -> str:
    def plain(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(text.splitlines()))

    blocks = [plain(headline(report))]
    for title, header, rows in tables(report):
        lines = [f"| {' | '.join(map(plain, row))} |" for row in (header or [""], *rows)]
        lines.insert(1, "|---" * len(rows[0]) + "|")
        blocks.append("\n".join([f"## {plain(title)}", "", *lines]))
    return "\n\n".join(blocks)


def as_csv(report: Report) -> str:
    """One row for each cell. Text that a spreadsheet would take for a formula gets a leading apostrophe."""

    def inert(value: object) -> object:
        return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value

    fixed = ["arm", "round", "concurrency", "input_tokens", "run_id", "ok", "reason"]
    metrics = sorted({name for cell in report.cells for name in cell["metrics"]})
    rows = [[*map(cell.get, fixed), *map(cell["metrics"].get, metrics)] for cell in report.cells]
    text = io.StringIO()
    csv.writer(text).writerows(map(inert, row) for row in ([*fixed, *metrics], *rows))
    return text.getvalue()
