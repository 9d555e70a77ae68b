"""A report's plots. Each draws on the axes that it is given, and draws nothing where it has nothing to show."""

import io
import math
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, PercentFormatter, StrMethodFormatter

from launcher.storage import Json
from launcher.sweep.judge.objective import Bound
from launcher.sweep.judge.statistics import Comparison, point_fields
from launcher.sweep.report import summary
from launcher.sweep.report.model import Report
from launcher.sweep.spec import describe

VERDICT_COLOURS = {"better": "#1a7f37", "worse": "#cf222e", "same": "#0969da", "unclear": "#6e7781"}
_GREY, _MARKERS = "#57606a", "osD^vP"
_MOST_ROWS, _MOST_IN_A_LEGEND, _MOST_NUMBERED = 40, 16, 4
_LEGEND_WIDTH = 86  # The width is in characters.


class Plot(NamedTuple):
    title: str
    draw: Callable[[Axes], None]
    rows: int = 0  # A plot with many labelled rows is made taller.


def _rows_to_plot(report: Report) -> list[Comparison]:
    """Plot cells only where there are several for an arm, and few enough to read."""
    has_cells = 2 * len(report.overall) < len(report.comparisons) <= _MOST_ROWS
    return [row for row in (report.comparisons if has_cells else report.overall[:_MOST_ROWS]) if row.change is not None]


def _changes(axes: Axes, report: Report) -> None:
    rows, labels = _rows_to_plot(report)[::-1], []
    for place, row in enumerate(rows):
        colour, width = VERDICT_COLOURS[row.verdict], 3 if row.concurrency is None else 1.2
        axes.plot([row.change or 0], [place], "o", color=colour, markersize=4 + 1.5 * width)
        if not summary.is_vague(row.low, row.high):
            axes.plot([row.low or 0, row.high or 0], [place, place], color=colour, linewidth=width)
        labels.append(row.arm if row.concurrency is None else _label(report, asdict(row) | {"arm": ""}))
    if rows:
        axes.set_yticks(range(len(rows)), labels)
        axes.set_ylim(-0.7, len(rows) - 0.3)
        axes.axvspan(-report.sweep["margin"], report.sweep["margin"], color="#eaeef2")
        axes.axvline(0, color=_GREY, linewidth=0.8)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.locator_params(axis="x", nbins=6)
        axes.set_xlabel(f"change in {summary.title_of(report.metric)}\n(the band is the margin)")


def _label(report: Report, row: Json) -> str:
    return describe(report.labelled(row))


def _load_axis(report: Report) -> tuple[str, str]:
    has_rates = len(report.sweep.get("request_rates", ())) > 1
    return ("request_rate", "requests a second") if has_rates else ("concurrency", "concurrent clients")


def _curves(report: Report, *needed: str) -> Iterator[tuple[dict[float, Json], dict[str, Any]]]:
    """The means along rising load, with the curve's style."""
    along, _ = _load_axis(report)
    curves: dict[tuple[str, tuple[Any, ...]], dict[float, Json]] = {}
    for (arm, *point), means in report.means().items():
        if all(name in means for name in needed):
            fields = point_fields(tuple(point))
            curves.setdefault((arm, tuple((fields | {along: 0}).values())), {})[fields[along]] = means
    others = list(dict.fromkeys(rest for _, rest in curves))
    for (arm, rest), curve in curves.items():
        label = _label(report, {"arm": arm, **point_fields(rest)}) if len(others) > 1 else arm
        colour, marker = f"C{report.sweep['arms'].index(arm) % 10}", _MARKERS[others.index(rest) % len(_MARKERS)]
        yield dict(sorted(curve.items())), {"label": label, "color": colour, "marker": marker, "markersize": 4}


def _latency(metric: str, axes: Axes, report: Report) -> None:
    for curve, style in _curves(report, metric, "output_throughput"):
        points = {load: (means["output_throughput"], means[metric]) for load, means in curve.items()}
        axes.plot(*zip(*points.values(), strict=True), **style)
        numbered = list(points) if len(points) <= _MOST_NUMBERED else [min(points), max(points)]
        for load in numbered:
            axes.annotate(f"{load:g}", points[load], xytext=(5, -9), textcoords="offset points", fontsize=8)
    axes.margins(0.1)
    axes.set(xlabel=f"output tokens a second (the numbers are {_load_axis(report)[1]})", ylabel="ms")


def _against_objective(bound: Bound, axes: Axes, report: Report) -> None:
    for curve, style in _curves(report, bound.metric):
        axes.plot(list(curve), [means[bound.metric] for means in curve.values()], **style)
    if axes.lines:
        axes.axhline(bound.value, color=VERDICT_COLOURS["worse"], linestyle="--", linewidth=1, label="objective")
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set(xlabel=_load_axis(report)[1], ylabel=bound.metric, ylim=(0, None))


def _trend(axes: Axes, report: Report) -> None:
    if report.explored or len(nights := report.trend()) < 2:
        return
    for number, arm in enumerate(report.sweep["arms"][1:], 1):
        found = [(at, row) for at, night in enumerate(nights) for row in night.overall if row.arm == arm]
        changes, colour = {at: row.change for at, row in found if row.change is not None}, f"C{number % 10}"
        axes.plot(list(changes), list(changes.values()), "o-", color=colour, label=arm)
        for at, row in found:
            if not summary.is_vague(row.low, row.high):
                axes.plot([at, at], [row.low or 0, row.high or 0], color=colour, alpha=0.5)
    if axes.lines:
        shown = range(0, len(nights), len(nights) // 6 + 1)
        axes.set_xticks(shown, [nights[at].sweep["started_at"][5:16].replace("T", "\n") for at in shown])
        axes.set_xlim(-0.5, len(nights) - 0.5)
        axes.axhline(0, color=_GREY, linewidth=0.8)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.set_ylabel("change against the control")


def plots(report: Report) -> Iterator[Plot]:
    for part in ("ttft", "tpot"):
        has_median = any(f"median_{part}_ms" in cell["metrics"] for cell in report.cells)
        metric = f"{'median' if has_median else 'mean'}_{part}_ms"
        yield Plot(summary.title_of(metric).capitalize(), partial(_latency, metric, report=report))
    for bound in report.method.bounds:
        yield Plot(f"Load against the objective {bound}", partial(_against_objective, bound, report=report))
    yield Plot("Changes, with 95% intervals", partial(_changes, report=report), len(_rows_to_plot(report)))
    yield Plot("Trend", partial(_trend, report=report))


def as_svg(plot: Plot) -> bytes | None:
    """Return None where the plot has nothing to show."""
    height = max(3, 0.28 * plot.rows)
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):
        figure, image = Figure((5.4, height), layout="constrained"), io.BytesIO()
        plot.draw(axes := figure.subplots())
        if not axes.lines:
            return None
        axes.spines[["top", "right"]].set_visible(False)
        if 0 < len(labels := axes.get_legend_handles_labels()[1]) <= _MOST_IN_A_LEGEND:
            columns = max(1, _LEGEND_WIDTH // (max(map(len, labels)) + 7))
            figure.legend(loc="outside lower center", ncols=columns, frameon=False, fontsize=8)
            figure.set_figheight(height + 0.17 * math.ceil(len(labels) / columns))
        figure.savefig(image, format="svg")
    return image.getvalue()
