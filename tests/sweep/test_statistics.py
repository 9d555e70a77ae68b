import math
import random

import pytest
from scipy import stats
from sweep_simulation import METRIC, figures, one_round

from launcher.sweep.judge.statistics import Comparison, compare, compare_nights, paired
from launcher.sweep.lineup import Arm
from launcher.sweep.run.measure import from_counters, from_telemetry
from launcher.sweep.spec import Spec


def simulate(rng, gains, night=1.0):
    gains = {str(arm): gain for arm, gain in enumerate(gains)}
    return [cell for number in range(6) for cell in one_round(rng, number, gains, night)]


def verdicts(cells):
    arms = sorted({cell["arm"] for cell in cells})
    return [row.verdict for row in compare(cells, arms, METRIC, 0.02) if row.concurrency is None]


@pytest.mark.parametrize("arms", [2, 4])
def test_false_winners_are_rare_and_a_real_gain_is_found_early(arms):
    """The goals, give or take two standard errors of so few sweeps. sweep_simulation.py prints the exact figures."""
    false, five, ten, rounds = figures(arms, sweeps := 400)
    error = 2 * math.sqrt(0.05 * 0.95 / sweeps)
    assert false <= 0.05 + error
    assert min(five, ten) >= 0.95 - error
    assert rounds <= 5.5


def test_the_boundary_is_pococks():
    row = paired(Comparison("b", None, None, METRIC), [0.0, 0.1, 0.2], 1, 0.02, looks=5)
    assert 2 * stats.t.sf((math.log1p(row.high) - 0.1) / (0.1 / math.sqrt(3)), 2) == pytest.approx(0.0157)


def test_two_rounds_can_give_a_verdict_and_one_asks_for_two():
    one, two = (paired(Comparison("b", None, None, METRIC), [0.2] * count, 1, 0.02) for count in (1, 2))
    assert (one.verdict, one.rounds_needed, two.verdict) == ("unclear", 2, "better")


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


def test_energy_is_counted_in_the_timed_window():
    """100 W while the benchmark prepares, then 400 W for the four seconds that it times, then 100 W again."""
    joules = [0, 100, 200, 300, 700, 1100, 1500, 1900, 2000]
    samples = [
        {"at": at, "energy_mj": 1000 * n, "power_mw": 4e5 if 3 < at <= 7 else 1e5} for at, n in enumerate(joules)
    ]
    found = from_telemetry({"duration": 4, "total_output_tokens": 800}, samples, ended=7)
    assert found == {"joules_per_token": 2, "power_watts": 400}
