import math
import random

import pytest

from launcher.sweep.measure import from_counters
from launcher.sweep.spec import Arm, Spec
from launcher.sweep.statistics import Comparison, compare, compare_nights, paired

METRIC = "output_throughput"


def simulate(rng, gains, rounds=6, night=1.0):
    """5% drift between rounds, 2% noise for each start, and 1% for each of its cells."""
    cells = []
    for number in range(rounds):
        drift = rng.gauss(0, 0.05)
        for arm, gain in enumerate(gains):
            start = rng.gauss(0, 0.02)
            for concurrency in (1, 4):
                value = night * concurrency * gain * math.exp(drift + start + rng.gauss(0, 0.01))
                point = {"arm": str(arm), "round": number, "concurrency": concurrency, "input_tokens": 1}
                cells.append(point | {"ok": True, "metrics": {METRIC: value}})
    return cells


def verdicts(cells):
    arms = sorted({cell["arm"] for cell in cells})
    return [row.verdict for row in compare(cells, arms, METRIC, 0.02) if row.concurrency is None]


@pytest.mark.parametrize("arms", [2, 3, 4])
def test_false_winners_are_rare_and_a_real_gain_is_found(arms, monkeypatch):
    monkeypatch.setattr("launcher.sweep.statistics._MOST_ROUNDS_SUGGESTED", 0)
    rng, sweeps = random.Random(arms), 2000
    false = sum(bool({"better", "worse"} & set(verdicts(simulate(rng, [1] * arms)))) for _ in range(sweeps))
    found = sum(verdicts(simulate(rng, [1] * (arms - 1) + [1.1]))[-1] == "better" for _ in range(sweeps))
    print(f"{arms} arms: {false / sweeps:.1%} false, {found / sweeps:.1%} found")
    assert false / sweeps <= 0.05
    assert found / sweeps >= 0.9


@pytest.mark.parametrize(
    ("metric", "samples", "verdict"),
    [
        (METRIC, [0.10, 0.11, 0.09], "better"),
        ("ms_per_round", [0.10, 0.11, 0.09], "worse"),
        (METRIC, [0.010, 0.011, 0.009], "same"),
        (METRIC, [0.10, -0.02, 0.07], "unclear"),
        (METRIC, [0.5], "unclear"),
    ],
)
def test_verdicts(metric, samples, verdict):
    row = paired(Comparison("b", None, None, metric), samples, 1, 0.02)
    assert (row.verdict, bool(row.rounds_needed)) == (verdict, verdict == "unclear")


def test_the_interval_is_students_and_widens_with_more_arms():
    one, five = (paired(Comparison("b", None, None, METRIC), [0.0, 0.1, 0.2], tests, 0.02) for tests in (1, 5))
    assert math.log1p(one.high) == pytest.approx(0.1 + 4.3027 * 0.1 / math.sqrt(3), abs=1e-4)
    assert math.log1p(five.high) == pytest.approx(0.1 + 9.9248 * 0.1 / math.sqrt(3), abs=1e-4)


def test_an_invalid_cell_is_never_averaged_in():
    cells = simulate(random.Random(0), [1, 1])
    cells[2] |= {"ok": False, "metrics": {METRIC: 1e9}}
    overall = compare(cells, ["0", "1"], METRIC, 0.02)[0]
    assert (overall.rounds, abs(overall.change) < 0.05) == (5, True)


@pytest.mark.parametrize(
    ("gain", "failing", "verdict"), [(1.2, "1", "unclear"), (0.8, "1", "worse"), (1.2, "01", "better")]
)
def test_an_arm_cannot_win_by_failing_the_hard_cells(gain, failing, verdict):
    cells = simulate(random.Random(0), [1, gain])
    assert verdicts([c | {"ok": c["concurrency"] == 1 or c["arm"] not in failing} for c in cells]) == [verdict]


@pytest.mark.parametrize(("gain", "is_regression"), [(1.2, False), (1.0, True)])
def test_a_slow_night_is_no_regression_but_a_lost_gain_is(gain, is_regression):
    rng = random.Random(0)
    (row,) = compare_nights(simulate(rng, [1, gain], night=0.7), simulate(rng, [1, 1.2]), ["0", "1"], METRIC, 0.02)
    assert (row.verdict == "worse") == is_regression


@pytest.mark.parametrize("count", [2, 3, 4])
def test_every_arm_has_the_same_mean_place(count):
    spec = Spec(**dict.fromkeys(Spec.__dataclass_fields__) | {"arms": tuple(Arm(str(n), None) for n in range(count))})
    assert {sum(spec.order(number).index(arm) for number in range(1, 7)) for arm in spec.arms} == {3 * (count - 1)}


def test_ms_per_round_counts_accepted_drafts():
    change = {"generated": 101, "finished": 1, "drafts": 25, "drafted": 125, "accepted": 75}
    assert from_counters({"mean_tpot_ms": 10}, change) == {"acceptance": 0.6, "ms_per_round": 40}
    assert from_counters({"mean_tpot_ms": 10}, {"generated": 101, "finished": 1}) == {"ms_per_round": 10}
