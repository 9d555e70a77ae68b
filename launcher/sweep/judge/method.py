"""How a sweep's cells are judged. The schedule and the report share it, so a sweep stops on the verdict it shows."""

from collections import defaultdict
from dataclasses import dataclass, replace

from launcher.storage import Json
from launcher.sweep.judge import capacity, objective, statistics
from launcher.sweep.judge.capacity import Ladder
from launcher.sweep.judge.objective import Bound
from launcher.sweep.judge.statistics import Comparison, Point, point_fields, point_of

_FINEST_STEP = 0.01
SearchKey = tuple[str, Point, int]  # A key holds the arm, the point with a concurrency of 0, and the round.


def looks_of(least_rounds: int, rounds: int) -> tuple[int, ...]:
    """Return the rounds after which a sweep may stop. Even ones, since a pair of rounds cancels drift."""
    return (*range(least_rounds + least_rounds % 2, rounds, 2), rounds) if least_rounds else ()


def is_void(cell: Json) -> bool:
    """An overloaded cell is not valid, but it does answer a search for capacity."""
    return not (cell["ok"] or cell.get("overloaded"))


@dataclass(frozen=True)
class Method:
    arms: tuple[str, ...]
    metric: str
    margin: float
    looks: tuple[int, ...] = ()  # With no looks, the number of rounds is fixed.
    bounds: tuple[Bound, ...] = ()
    ladder: Ladder | None = None

    @classmethod
    def of(cls, facts: Json) -> "Method":
        step = min(capacity.RESOLUTION, max(facts["margin"], _FINEST_STEP))
        ends = facts["concurrency"]
        return cls(
            arms=tuple(facts["arms"]),
            metric=facts["metric"],
            margin=facts["margin"],
            looks=looks_of(facts.get("least_rounds", 0), facts["rounds"]),
            bounds=tuple(Bound(*bound) for bound in facts.get("objective", ())),
            ladder=Ladder(ends[0], ends[-1], step) if facts["metric"] == "capacity" else None,
        )

    def searches(self, cells: list[Json]) -> dict[SearchKey, dict[int, bool] | None]:
        """Return which concurrencies met the objective.

        None where a cell was invalid for another reason than its load.
        """
        found: dict[SearchKey, dict[int, bool] | None] = {}
        for cell in cells:
            key = cell["arm"], point_of(cell | {"concurrency": 0}), cell["round"]
            if is_void(cell):
                found[key] = None
            elif (met := found.setdefault(key, {})) is not None:
                met[cell["concurrency"]] = cell["ok"] and objective.is_met(self.bounds, cell["metrics"])
        return found

    def capacities(self, cells: list[Json]) -> dict[SearchKey, int]:
        """Return the answers of the searches that came to an end."""
        if not self.ladder:
            return {}
        searches = self.searches(cells).items()
        return {key: capacity.answer(met) for key, met in searches if met and self.ladder.next_probe(met) is None}

    def observations(self, cells: list[Json]) -> list[Json]:
        """Return what is compared, in the shape of cells."""
        if not self.ladder:
            return _without_zeros(cells) if self.metric == "goodput" else cells
        if self.metric != "capacity":
            return _in_every_search(cells)
        # Below the range, the most that it could be: a ratio needs a number.
        most_unseen, highest = max(self.ladder.lowest - 1, 0.5), self.ladder.highest
        return [
            {"arm": arm, "round": number, **point_fields(point), "ok": True}
            | {"metrics": {"capacity": found or most_unseen}, "off_scale": found in (0, highest)}
            for (arm, point, number), found in self.capacities(cells).items()
        ]

    def undecided(self, arms: list[str], cells: list[Json], look: int) -> list[str]:
        """Return those of the arms that go on after this look."""
        seen = self.observations([cell for cell in cells if cell["round"] <= look])
        rows = (statistics.overall(seen, arm, self.arms, self.metric, self.margin, len(self.looks)) for arm in arms)
        return [row.arm for row in rows if row.verdict == "unclear"]

    def compare(self, cells: list[Json]) -> list[Comparison]:
        """With looks, an arm is judged at the last one that it reached: another look would need a wider boundary."""
        seen = self.observations(cells)
        if not self.looks:
            return statistics.compare(seen, self.arms, self.metric, self.margin)
        rows = []
        for arm in self.arms[1:]:
            reached = min(max((c["round"] for c in cells if c["arm"] == a), default=0) for a in (arm, self.arms[0]))
            look = max((look for look in self.looks if look <= reached), default=0)
            counted = [cell for cell in seen if cell["round"] <= (look or reached)]
            found = statistics.arm_rows(counted, arm, self.arms, self.metric, self.margin, len(self.looks))
            rows += found if look else [replace(row, verdict="unclear", rounds_needed=self.looks[0]) for row in found]
        return rows


def _without_zeros(cells: list[Json]) -> list[Json]:
    """No goodput counts as half a request in the time that the slowest arm took."""
    longest: dict[tuple[Point, int], float] = defaultdict(float)
    for cell in cells:
        key = point_of(cell), cell["round"]
        longest[key] = max(longest[key], cell["metrics"].get("duration") or 1)
    return [
        cell | {"metrics": {"goodput": 0.5 / longest[point_of(cell), cell["round"]]}, "off_scale": True}
        if cell["metrics"].get("goodput") == 0
        else cell
        for cell in cells
    ]


def _in_every_search(cells: list[Json]) -> list[Json]:
    """Searches take different paths, so only where all arms of a round met can another metric be compared."""
    arms: dict[tuple[Point, int], set[str]] = defaultdict(set)
    for cell in cells:
        arms[point_of(cell), cell["round"]].add(cell["arm"])
    everyone = {cell["arm"] for cell in cells}
    return [cell for cell in cells if arms[point_of(cell), cell["round"]] == everyone]
