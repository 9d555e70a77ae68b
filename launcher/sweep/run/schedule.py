"""What to measure next: a pure function of the cells so far, so that a resumed sweep goes on as it would have."""

from collections.abc import Iterator, Mapping

from launcher.storage import Json
from launcher.sweep.judge.method import Method
from launcher.sweep.judge.statistics import Point, point_fields, point_of
from launcher.sweep.lineup import Arm
from launcher.sweep.spec import Cell, Spec


def starts(spec: Spec, cells: list[Json]) -> Iterator[tuple[Arm, int]]:
    """Return each start with its round, finished ones too. A look reads `cells` as the caller has filled it by then."""
    method = Method.of(spec.facts())
    control, *undecided = method.arms
    for number in range(1, spec.rounds + 1):
        for arm in spec.order(number, [control, *undecided]):
            yield arm, number
        if number in method.looks and not (undecided := method.undecided(undecided, cells, number)):
            return


def cells_left(spec: Spec, cells: list[Json], arm: str, number: int, expected: Mapping[Point, int] = {}) -> list[Cell]:
    """Return the cells of one start. A search shows only its next probe, and its first is what is `expected`."""
    method, own = Method.of(spec.facts()), [cell for cell in cells if cell["arm"] == arm]
    if not method.ladder:
        done = {point_of(cell) for cell in own if cell["round"] == number}
        return [Cell(arm, number, **point_fields(point)) for point in spec.points if point not in done]
    searches, answers, left = method.searches(own), method.capacities(own), []
    for point in spec.points:
        earlier = (answers.get((arm, point, before)) for before in range(number - 1, 0, -1))
        last_answer = next((answer for answer in earlier if answer is not None), expected.get(point))
        met = searches.get((arm, point, number), {})
        if met is not None and (clients := method.ladder.next_probe(met, last_answer)):
            left.append(Cell(arm, number, **point_fields(point) | {"concurrency": clients}))
    return left
