"""The plots of a tuning's search."""

import itertools
from functools import partial

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from launcher.sweep.judge.statistics import METRICS
from launcher.sweep.report import summary
from launcher.sweep.report.plots import VERDICT_COLOURS, Plot
from launcher.tune.effects import Effect
from launcher.tune.record import Record

_GREEN, _RED, _BLUE, _GREY = (VERDICT_COLOURS[verdict] for verdict in ("better", "worse", "same", "unclear"))


def plots(record: Record, metric: str, effects: list[Effect]) -> list[Plot]:
    return [
        Plot("The path of the search", partial(_path, record, metric)),
        Plot("Each knob's effect", partial(_effects, effects, metric), len(effects)),
    ]


def _path(record: Record, metric: str, axes: Axes) -> None:
    started = dict(enumerate((trial for trial in record.trials if trial.is_started), 1))
    if not (values := {start: trial.value for start, trial in started.items() if trial.value is not None}):
        return
    best = itertools.accumulate(values.values(), max if METRICS[metric] else min)
    axes.step(list(values), list(best), where="post", color=_GREY, linewidth=1, label="best so far")
    axes.plot(list(values), list(values.values()), "o", color=_BLUE, label="measured")
    if lost := [start for start in started if start not in values]:
        axes.plot(lost, [0] * len(lost), "x", color=_RED, clip_on=False, label="failed or given up")
    for start, value in values.items():
        if started[start].candidate == record.finalist:
            axes.plot([start], [value], "*", color=_GREEN, markersize=15, label="finalist")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.margins(y=0.1)
    axes.set(xlabel="start (the first has the present settings)", ylabel=summary.title_of(metric), ylim=(0, None))


def _effects(effects: list[Effect], metric: str, axes: Axes) -> None:
    if not (known := [effect for effect in reversed(effects) if effect.change is not None]):
        return
    axes.barh(
        [f"{effect.knob}={effect.choice}" for effect in known],
        [effect.change or 0 for effect in known],
        color=[_GREEN if effect.is_chosen else _GREY for effect in known],
        height=0.6,
    )
    axes.axvline(0, color=_GREY, linewidth=0.8)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.locator_params(axis="x", nbins=5)
    axes.set_xlabel(f"estimated change in\n{summary.title_of(metric)}")
