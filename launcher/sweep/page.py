"""A report as one HTML page that needs nothing else."""

import base64
import io
from html import escape

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from launcher.sweep.report import Report
from launcher.sweep.tables import Table, headline, tables

_VERDICT_COLOURS = {"better": "#1a7f37", "worse": "#cf222e", "same": "#0969da", "unclear": "#6e7781"}
_MARKERS = "osD^vP"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2328; max-width: 68rem; margin: 2rem auto; padding: 0 1rem }
h1 { margin-bottom: 0 } h2 { font-size: 1.1rem; margin: 1.8rem 0 .4rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; display: block; overflow-x: auto }
th, td { text-align: left; padding: .25rem 1.2rem .25rem 0; border-bottom: 1px solid #d8dee4 }
.plots { display: flex; flex-wrap: wrap; gap: 0 2rem } .plots section { flex: 0 1 32rem } img { width: 100% }
""" + "".join(f".{verdict} {{ color: {colour}; font-weight: 600 }}\n" for verdict, colour in _VERDICT_COLOURS.items())


def _changes(axes: Axes, report: Report) -> None:
    rows = [row for row in reversed(report.comparisons) if row.change is not None]
    for place, row in enumerate(rows):
        colour, width = _VERDICT_COLOURS[row.verdict], 1.2 if row.concurrency else 3
        axes.plot([row.change or 0], [place], "o", color=colour, markersize=4 + 1.5 * width)
        if row.low is not None and row.high is not None:
            axes.plot([row.low, row.high], [place, place], color=colour, linewidth=width)
    labels = [
        f"{row.concurrency} at once, {row.input_tokens} in" if row.concurrency else f"{row.arm}, overall"
        for row in rows
    ]
    axes.set_yticks(range(len(rows)), labels)
    axes.margins(y=0.2 if len(rows) < 8 else 0.03)
    axes.axvspan(-report.sweep["margin"], report.sweep["margin"], color="#eaeef2")
    axes.axvline(0, color="#57606a", linewidth=0.8)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlabel(f"change in {report.sweep['metric']} (the band is the margin)")


def _throughput(axes: Axes, report: Report) -> None:
    means, sweep = report.means(), report.sweep
    for number, arm in enumerate(sweep["arms"]):
        for marker, length in enumerate(sweep["input_tokens"]):
            line = {key[1]: m for key, m in means.items() if (key[0], key[2]) == (arm, length)}
            points = {
                c: (m["mean_tpot_ms"], m["output_throughput"])
                for c, m in line.items()
                if {"mean_tpot_ms", "output_throughput"} <= set(m)
            }
            if points:
                shape = _MARKERS[marker % len(_MARKERS)]
                axes.plot(
                    *zip(*points.values(), strict=True),
                    marker=shape,
                    color=f"C{number % 10}",
                    label=f"{arm}, {length} in",
                )
            for concurrency, point in points.items():
                axes.annotate(str(concurrency), point, xytext=(6, -9), textcoords="offset points", fontsize=8)
    axes.margins(0.1)
    axes.set(xlabel="ms per output token (the numbers are concurrency)", ylabel="output tokens/s")


def _trend(axes: Axes, report: Report) -> None:
    nights = report.trend()
    for number, arm in enumerate(report.sweep["arms"][1:], 1):
        found = [
            (at, row)
            for at, night in enumerate(nights)
            for row in night.overall
            if row.arm == arm and row.change is not None
        ]
        axes.plot(
            [at for at, _ in found], [row.change or 0 for _, row in found], "o-", color=f"C{number % 10}", label=arm
        )
        for at, row in found:
            if row.low is not None and row.high is not None:
                axes.plot([at, at], [row.low, row.high], color=f"C{number % 10}", alpha=0.5)
    shown = range(0, len(nights), len(nights) // 6 + 1)
    axes.set_xticks(shown, [nights[at].sweep["started_at"][5:16].replace("T", "\n") for at in shown])
    axes.set_xlim(-0.5, len(nights) - 0.5)
    axes.axhline(0, color="#57606a", linewidth=0.8)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_ylabel("change against the control")


def _plots(report: Report) -> str:
    sections = []
    for title, draw in (
        ("Changes, with 95% intervals", _changes),
        ("Throughput against latency", _throughput),
        ("Trend", _trend),
    ):
        height = max(3, 0.28 * min(len(report.comparisons), 200)) if draw is _changes else 3
        with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):
            figure, image = Figure((6, height), layout="constrained"), io.BytesIO()
            axes = figure.subplots()
            draw(axes, report)
            axes.spines[["top", "right"]].set_visible(False)
            if axes.get_legend_handles_labels()[0]:
                axes.legend(frameon=False)
            figure.savefig(image, format="svg")
        source = f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
        sections.append(f'<section><h2>{title}</h2><img alt="{title}" src="{source}"></section>')
    return f'<div class="plots">{"".join(sections)}</div>'


def _table(table: Table) -> str:
    def cell(text: str) -> str:
        return f'<td class="{text}">{text}</td>' if text in _VERDICT_COLOURS else f"<td>{escape(text)}</td>"

    header = "".join(f"<th>{escape(text)}</th>" for text in table.header)
    rows = "".join(f"<tr>{''.join(map(cell, row))}</tr>\n" for row in table.rows)
    return f"<h2>{escape(table.title)}</h2>\n<table><tr>{header}</tr>\n{rows}</table>"


def page(report: Report) -> str:
    title, parts = escape(f"Sweep {report.sweep['name']}"), tables(report)
    lead = [part for part in parts if part.title in ("Verdicts", "Failures")]
    body = [*map(_table, lead), _plots(report), *(_table(part) for part in parts if part not in lead)]
    head = '<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    return "\n".join(
        [
            head,
            f"<title>{title}</title><style>{_STYLE}</style>",
            f"<h1>{title}</h1><p>{escape(headline(report))}</p>",
            *body,
            "</html>\n",
        ]
    )
