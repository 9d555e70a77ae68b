"""A stored sweep, judged."""

from dataclasses import dataclass
from statistics import fmean

from launcher.storage import Json
from launcher.sweep import statistics, store
from launcher.sweep.measure import GREEDY_PROMPTS
from launcher.sweep.statistics import Comparison
from launcher.sweep.store import Sweep

_NIGHTS_IN_A_TREND = 30


@dataclass(frozen=True)
class Report:
    sweep: Json
    cells: list[Json]
    comparisons: list[Comparison]
    against: str | None = None  # the earlier sweep's id
    movements: tuple[Comparison, ...] = ()

    @classmethod
    def of(cls, sweep: Sweep, against: Sweep | None = None) -> "Report":
        facts, cells = sweep.read(), sweep.cells()
        method = facts["arms"], facts["metric"], facts["margin"]
        movements = statistics.compare_nights(cells, against.cells(), *method) if against else []
        return cls(facts, cells, statistics.compare(cells, *method), against.id if against else None, tuple(movements))

    @property
    def overall(self) -> list[Comparison]:
        return [row for row in self.comparisons if row.concurrency is None]

    @property
    def regressions(self) -> list[Comparison]:
        return [row for row in self.movements if row.verdict == "worse"]

    @property
    def failures(self) -> list[str]:
        reasons = [(cell["arm"], cell["reason"]) for cell in self.cells if not cell["ok"]]
        invalid = [f"{arm}: {reasons.count((arm, why))} invalid cell(s): {why}" for arm, why in dict.fromkeys(reasons)]
        unfinished = [] if self.sweep["ended_at"] else ["the sweep has not ended: it is running, or was killed"]
        return [*invalid, *self.sweep["problems"], *unfinished]

    @property
    def output_differences(self) -> list[Json]:
        outputs, control = self.sweep["outputs"], self.sweep["arms"][0]
        return [
            {"arm": arm, "prompt": prompt, "control": expected, "output": text}
            for arm, texts in outputs.items()
            for prompt, expected, text in zip(GREEDY_PROMPTS, outputs.get(control, ()), texts, strict=False)
            if text != expected
        ]

    def means(self) -> dict[tuple[str, int, int], Json]:
        """Of the valid cells, over rounds, by arm, concurrency and input tokens."""
        groups: dict[tuple[str, int, int], list[Json]] = {}
        for cell in (cell for cell in self.cells if cell["ok"]):
            groups.setdefault((cell["arm"], cell["concurrency"], cell["input_tokens"]), []).append(cell["metrics"])
        order = sorted(groups, key=lambda key: (key[2], key[1], self.sweep["arms"].index(key[0])))
        return {
            key: {name: fmean(m[name] for m in groups[key] if name in m) for name in groups[key][0]} for key in order
        }

    def trend(self) -> list["Report"]:
        """This sweep and the comparable ones before it, oldest first."""
        return [*map(Report.of, reversed(earlier(Sweep(self.sweep["id"]))[:_NIGHTS_IN_A_TREND])), self]

    def as_json(self) -> Json:
        head = {key: self.sweep[key] for key in ("id", "name", "started_at", "ended_at", "arms", "metric", "margin")}
        against = self.against and {"id": self.against, "comparisons": self.movements}
        judged = {"comparisons": self.comparisons, "output_differences": self.output_differences, "against": against}
        return head | {"cells": self.cells, **judged, "failures": self.failures}


def earlier(sweep: Sweep) -> list[Sweep]:
    """Of the same name, control and metric, with something measured. Newest first."""

    def method(facts: Json) -> tuple[str, str]:
        return facts["arms"][0], facts["metric"]

    facts = sweep.read()
    older = (other for other in store.newest_first(facts["name"]) if other.id < sweep.id)
    return [other for other in older if method(other.read()) == method(facts) and any(c["ok"] for c in other.cells())]


def previous(sweep: Sweep) -> Sweep | None:
    """The newest earlier one that has enough rounds to be compared with."""
    return next((other for other in earlier(sweep) if any(row.rounds > 1 for row in Report.of(other).overall)), None)
