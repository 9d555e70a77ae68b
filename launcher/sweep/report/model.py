"""A stored sweep, judged."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Any

from launcher.errors import ConfigError, did_you_mean
from launcher.state.diff import Facts
from launcher.storage import Json
from launcher.sweep import store
from launcher.sweep.judge import quality, setbacks, statistics
from launcher.sweep.judge.method import Method
from launcher.sweep.judge.quality import Quality
from launcher.sweep.judge.statistics import Comparison, point_fields, point_of
from launcher.sweep.report.drift import Drift, drifts, observations
from launcher.sweep.spec import dataset_in
from launcher.sweep.store import Sweep
from launcher.verify.probabilities import PROMPTS

NIGHTS_KEPT_IN_VIEW = 30
_LENGTH_TOLERANCE = 0.1  # Random prompts come out a few tokens longer or shorter than asked.


@dataclass(frozen=True)
class Report:
    sweep: Json
    cells: list[Json]
    comparisons: list[Comparison]
    against: str | None = None  # This is the earlier sweep's id.
    movements: tuple[Comparison, ...] = ()  # These compare each arm's ratio to the control.
    drifts: dict[str, Drift] = field(default_factory=dict)  # These compare each arm with its good nights.
    spoiled: tuple[Comparison, ...] = ()  # The perplexity of these arms has risen above their lowest.
    quality: tuple[Quality, ...] = ()
    explored: str = ""  # This metric was chosen afterwards.
    setups: dict[str, Facts] = field(default_factory=dict)

    @classmethod
    def of(
        cls, sweep: Sweep, against: Sweep | None = None, metric: str | None = None, nights: Sequence[Sweep] = ()
    ) -> "Report":
        """The arms are held against `nights`, newest first; or else against `against`."""
        facts, cells = sweep.read(), sweep.cells()
        explored = _explored(metric, facts, cells) if metric and metric != facts["metric"] else ""
        method = replace(Method.of(facts), metric=explored or facts["metric"])
        margin, readings = quality.margin_of(facts), quality.readings(facts)
        qualities = tuple(quality.judge(facts))
        failed = {row.arm for row in qualities if row.verdict == "failed"}
        rows = [_without_a_win(row) if row.arm in failed else row for row in method.compare(cells)]
        report = cls(facts, cells, rows, quality=qualities, explored=explored, setups=store.setups(sweep))
        if not against:
            return report
        before = observations(against, method.metric)
        moved = statistics.compare_nights(method.observations(cells), before, method.arms, method.metric, method.margin)
        nights = nights or [against]
        then = [quality.readings(night.read()) for night in nights]
        rises = {
            arm: max((reading.change_from(night[arm]) or 0 for night in then if arm in night), default=0)
            for arm, reading in readings.items()
        }
        spoiled = (Comparison(a, None, None, "perplexity", n, verdict="worse") for a, n in rises.items() if n > margin)
        drifted = drifts(sweep, nights, method.metric)
        return replace(report, against=against.id, movements=tuple(moved), drifts=drifted, spoiled=tuple(spoiled))

    @property
    def drift(self) -> Drift | None:
        return self.drifts.get(self.control)

    @property
    def metric(self) -> str:
        return self.explored or self.sweep["metric"]

    @property
    def control(self) -> str:
        return str(self.sweep["arms"][0])

    @property
    def method(self) -> Method:
        return Method.of(self.sweep)

    @property
    def overall(self) -> list[Comparison]:
        return [row for row in self.comparisons if row.concurrency is None]

    @property
    def regressions(self) -> list[Comparison]:
        if self.sweep.get("accepted_at"):
            return []
        moved = {row.arm: row for row in self.movements if row.verdict == "worse"}
        fallen = (
            Comparison(arm, None, None, self.metric, drift.change, verdict="worse")
            for arm, drift in self.drifts.items()
            if drift.has_fallen and arm not in moved
        )
        return [*fallen, *moved.values(), *self.spoiled]

    @property
    def winner(self) -> Comparison | None:
        """An exploratory verdict makes no winner."""
        better = [row for row in self.overall if row.verdict == "better" and not self.explored]
        return max(better, key=lambda row: abs(row.change or 0), default=None)

    @property
    def setbacks(self) -> list[Comparison]:
        """Return what the winner makes worse."""
        if not self.winner:
            return []
        return setbacks.of(self.cells, self.winner.arm, self.control, self.metric, self.sweep["margin"])

    @property
    def deploy(self) -> str:
        return str(self.sweep.get("deploy", {}).get(self.winner.arm, "")) if self.winner else ""

    @property
    def failures(self) -> list[str]:
        return self.failures_without(())

    def failures_without(self, arms: Collection[str]) -> list[str]:
        """A search is meant to overload the engine, unless that is all that it ever did."""
        cells = [cell for cell in self.cells if cell["arm"] not in arms]
        sound = {(cell["arm"], cell["round"]) for cell in cells if cell["ok"]}
        reasons = Counter(
            (cell["arm"], cell["reason"])
            for cell in cells
            if not (cell["ok"] or (cell.get("overloaded") and (cell["arm"], cell["round"]) in sound))
        )
        invalid = [f"{arm}: {count} invalid cell(s): {why}" for (arm, why), count in reasons.items()]
        unfinished = [] if self.sweep["ended_at"] else ["the sweep has not ended: it is running, or was killed"]
        failed = (row for row in self.quality if row.verdict == "failed" and row.arm not in arms)
        damaged = [f"{row.arm} fails the quality check: {row.fault}" for row in failed]
        return [*invalid, *damaged, *self.sweep["problems"], *unfinished]

    @property
    def output_differences(self) -> list[Json]:
        outputs, control = self.sweep["outputs"], self.sweep["arms"][0]
        return [
            {"arm": arm, "prompt": prompt, "control": expected, "output": text}
            for arm, texts in outputs.items()
            for prompt, expected, text in zip(PROMPTS, outputs.get(control, ()), texts, strict=False)
            if text != expected
        ]

    @property
    def data_name(self) -> str:
        return str((self.sweep.get("dataset") or {}).get("name") or dataset_in(self.sweep["bench_args"]))

    @cached_property
    def input_lengths(self) -> dict[int | None, int]:
        """Return the measured mean, by the length that was asked for, where the two differ."""
        found: dict[int | None, int] = {}
        for asked in self.sweep["input_tokens"]:
            if lengths := [measured_input(c["metrics"]) for c in self.cells if c["ok"] and c["input_tokens"] == asked]:
                mean = fmean(lengths)
                if all(lengths) and (self.data_name != "random" or abs(mean - asked) > _LENGTH_TOLERANCE * asked):
                    found[asked] = round(mean)
        return found

    def labelled(self, row: Json) -> Json:
        """Return the row with its input tokens as they were measured."""
        return row | {"input_tokens": self.input_lengths.get(row["input_tokens"], row["input_tokens"])}

    @property
    def capacity(self) -> list[Json]:
        return [
            {"arm": arm, "round": number, **point_fields(point), "concurrency": found}
            for (arm, point, number), found in self.method.capacities(self.cells).items()
        ]

    def means(self) -> dict[tuple[Any, ...], Json]:
        """Return the means of the valid cells, over rounds, by arm and point."""
        groups: dict[tuple[Any, ...], list[Json]] = {}
        for cell in (cell for cell in self.cells if cell["ok"]):
            groups.setdefault((cell["arm"], *point_of(cell)), []).append(cell["metrics"])
        order = sorted(groups, key=lambda key: (key[2:], key[1], self.sweep["arms"].index(key[0])))
        return {
            key: {name: fmean(m[name] for m in groups[key] if name in m) for name in groups[key][0]} for key in order
        }

    def trend(self) -> list["Report"]:
        """This sweep and the comparable ones before it, oldest first."""
        return [*map(Report.of, reversed(earlier(Sweep(self.sweep["id"]))[:NIGHTS_KEPT_IN_VIEW])), self]

    def as_json(self) -> Json:
        head = {key: self.sweep[key] for key in ("id", "name", "started_at", "ended_at", "arms", "margin")}
        others = {arm: drift for arm, drift in self.drifts.items() if arm != self.control}
        since = {"id": self.against, "comparisons": self.movements, "control": self.drift, "quality": self.spoiled}
        return head | {
            "metric": self.metric,
            "exploratory": bool(self.explored),
            "cells": list(map(self.labelled, self.cells)),
            "comparisons": [Comparison(**self.labelled(asdict(row))) for row in self.comparisons],
            "capacity": list(map(self.labelled, self.capacity)),
            "quality": self.quality,
            "setbacks": self.setbacks,
            "deploy": self.deploy or None,
            "output_differences": self.output_differences,
            "against": self.against and since | {"arms": others},
            "failures": self.failures,
        }


def measured_input(metrics: Json) -> float:
    """Return the mean tokens of a prompt, or 0 where the benchmark does not say."""
    return float(metrics.get("total_input_tokens", 0) / metrics["completed"]) if metrics.get("completed") else 0


def _without_a_win(row: Comparison) -> Comparison:
    return replace(row, fails_quality=True, verdict="unclear" if row.verdict == "better" else row.verdict)


def _explored(metric: str, facts: Json, cells: list[Json]) -> str:
    known = [name for name in statistics.METRICS if any(name in cell["metrics"] for cell in cells)]
    if metric not in known:
        hint = did_you_mean(metric, known, 3) or f" It has: {', '.join(known) or 'none'}."
        raise ConfigError(f"Sweep {facts['id']} has no metric {metric!r}.{hint}")
    return metric


def earlier(sweep: Sweep) -> list[Sweep]:
    """Return the earlier sweeps of the same name, control and metric, with something measured. Newest first."""

    def method(facts: Json) -> tuple[str, str]:
        return facts["arms"][0], facts["metric"]

    facts = sweep.read()
    older = (other for other in store.newest_first(facts["name"]) if other.id < sweep.id)
    return [other for other in older if method(other.read()) == method(facts) and any(c["ok"] for c in other.cells())]


def since_accepted(sweep: Sweep) -> list[Sweep]:
    """Return the earlier sweeps back to the last one that a person has accepted. Newest first."""
    older = earlier(sweep)
    return older[: next((at + 1 for at, other in enumerate(older) if other.read().get("accepted_at")), None)]


def previous(nights: list[Sweep]) -> Sweep | None:
    """Return the newest of them that has enough rounds to compare ratios with; or else the newest."""
    older = nights[:NIGHTS_KEPT_IN_VIEW]
    enough = (
        other for other in older if any(row.rounds >= statistics.LEAST_ROUNDS for row in Report.of(other).overall)
    )
    return next(enough, older[0] if older else None)
