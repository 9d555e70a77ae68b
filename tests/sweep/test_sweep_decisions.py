"""The schedule, the search, the nights and the sweep file, in process."""

import math
import random
from dataclasses import asdict

import pytest
from harness import REPO

from launcher.config.names import Source, find_site
from launcher.config.settings import Settings
from launcher.errors import ConfigError
from launcher.sweep.judge import capacity, quality
from launcher.sweep.judge.capacity import Ladder
from launcher.sweep.judge.method import Method
from launcher.sweep.judge.quality import Reading
from launcher.sweep.report import summary
from launcher.sweep.report.drift import judge
from launcher.sweep.run import progress, schedule
from launcher.sweep.spec import Spec

SEARCH = ("SWEEP_OBJECTIVE='p99_ttft_ms<=100'", "SWEEP_CONCURRENCY=1-256")


@pytest.fixture
def spec(machine):
    def load(*lines, arms="a b c"):
        machine.sweep(arms, *lines)
        return Spec.load(Source("s", str(machine.root)))

    return load


def run(spec, measure, cells=(), most=math.inf):
    cells = list(cells)
    for arm, number in schedule.starts(spec, cells):
        while len(cells) < most and (left := schedule.cells_left(spec, cells, arm.label, number)):
            cells.append(asdict(left[0]) | {"ok": True} | measure(left[0]))
    return cells


def overall(spec, cells):
    return [row for row in Method.of(spec.facts()).compare(cells) if row.concurrency is None]


def clear_b_and_noisy_c(cell):
    return {"metrics": {"output_throughput": {"a": 100, "b": 120, "c": 100 + 9 * (-1) ** cell.round}[cell.arm]}}


def planted(**capacities):
    return lambda cell: {"metrics": {"p99_ttft_ms": 100 * cell.concurrency / capacities[cell.arm]}}


@pytest.mark.parametrize("highest", [8, 256, capacity.MOST_CLIENTS])
def test_a_planted_capacity_is_found_within_five_percent_in_twelve_cells(highest):
    rng, ladder = random.Random(highest), Ladder(1, highest)
    for truth in {*range(min(highest, 256) + 1), highest, *(rng.randint(1, highest) for _ in range(200))}:
        for last_answer in (None, 0, highest, truth, rng.choice(ladder.rungs)):
            met = {}
            while clients := ladder.next_probe(met, last_answer):
                met[clients] = clients <= truth
            assert truth / 1.05 <= capacity.answer(met) <= truth
            assert len(met) <= 12


def test_a_decided_arm_leaves_the_schedule(spec):
    sweep = spec("SWEEP_ROUNDS=4-12")
    cells = run(sweep, clear_b_and_noisy_c)
    assert [sum(cell["arm"] == arm for cell in cells) for arm in "abc"] == [12, 4, 12]
    assert [(row.verdict, row.rounds) for row in overall(sweep, cells)] == [("better", 4), ("unclear", 12)]


def test_a_sweep_cut_short_is_judged_at_its_last_look(spec):
    sweep = spec("SWEEP_ROUNDS=4-12")
    assert overall(sweep, run(sweep, clear_b_and_noisy_c, most=9))[0].verdict == "unclear"
    assert overall(sweep, run(sweep, clear_b_and_noisy_c, most=14))[1].rounds == 4


@pytest.mark.parametrize(("lines", "measure"), [((), clear_b_and_noisy_c), (SEARCH, planted(a=50, b=90, c=50))])
def test_a_sweep_resumed_anywhere_measures_the_same_cells(spec, lines, measure):
    sweep = spec("SWEEP_ROUNDS=2-6", *lines)
    whole = run(sweep, measure)
    assert all(run(sweep, measure, whole[:cut]) == whole for cut in range(len(whole)))


@pytest.mark.parametrize(
    ("a", "b", "verdict"),
    [(100, 150, "better"), (100, 103, "same"), (100, 0.5, "worse"), (255, 900, "unclear"), (0.5, 0.1, "unclear")],
)
def test_capacity_gets_a_verdict_only_where_the_search_could_see(spec, a, b, verdict):
    sweep = spec("SWEEP_ROUNDS=2", *SEARCH, arms="a b")
    assert overall(sweep, run(sweep, planted(a=a, b=b)))[0].verdict == verdict


def test_an_invalid_probe_voids_its_search(spec):
    sweep = spec(*SEARCH, arms="a")
    cells = run(sweep, lambda cell: planted(a=50)(cell) | {"ok": cell.concurrency < 30})
    assert (len(cells), Method.of(sweep.facts()).capacities(cells)) == (2, {})


STEADY, NOISY = [100, 101, 99, 100.5, 99.5, 100], [100, 106, 95, 104, 96, 100]


@pytest.mark.parametrize(
    ("nights", "has_fallen", "last_good"),
    [
        ([100, 90], False, 0),
        ([100, 80], True, 0),
        ([100, 50, 50], True, 0),
        ([100, *[50] * 40], True, 0),
        ([100, 88, 77], True, 0),
        ([100, 88, 77, 68, 60, 53, 46], True, 1),
        ([100 * 0.99**night for night in range(18)], True, 0),
        ([*NOISY, 112, 100, 94], False, 7),
        ([*STEADY, 92], True, 5),
        ([*NOISY, 92], False, 5),
        ([*STEADY, 200, 100], True, 6),
    ],
)
def test_the_control_is_held_against_its_good_nights(nights, has_fallen, last_good):
    levels = {str(night): math.log(value) for night, value in enumerate(nights)}
    drift = judge(levels, "output_throughput", 0.15, 0.02)
    assert (drift.has_fallen, drift.last_good) == (has_fallen, str(last_good))


@pytest.mark.parametrize(
    ("low", "high", "text"),
    [
        (-0.1, 0.25, "-10.0% to +25.0%"),
        (-1.0, 171379.174, "Too few rounds to say"),
        (None, None, "Too few rounds to say"),
        (0.2, 90.0, "+20.0% or more"),
        (-0.999, -0.3, "-30.0% or less"),
    ],
)
def test_an_interval_shows_only_what_it_can_tell(low, high, text):
    assert summary.interval(low, high) == text


def test_a_slow_first_start_does_not_move_the_estimate(monkeypatch):
    now, said = [0], []
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    counter = progress.Progress(said.append, 6, may_end_early=False)
    for seconds in (110, 40, 40, 40):
        counter.begin_start()
        counter.tell("")
        now[0] += seconds
        counter.end_start()
        counter.passed += 1
    assert said == ["[start 1/6] ", "[start 2/6] ", "[start 3/6, about 2m40s left] ", "[start 4/6, about 2m00s left] "]


def test_for_a_latency_it_is_a_rise_that_counts():
    assert [judge({"0": 0, "1": n}, "p99_ttft_ms", 0.15, 0.02).has_fallen for n in (0.2, -0.2)] == [True, False]


def test_quality_compares_the_whole_text_whatever_its_tokens():
    taken = {"a": Reading(100, 200, "x"), "b": Reading(200, 200, "x"), "c": Reading(200, 203, "x"), "d": Reading()}
    facts = {"arms": list("abcd"), "quality": {arm: asdict(reading) for arm, reading in taken.items()}}
    assert [row.verdict for row in quality.judge(facts)] == [
        "control",
        "passed",
        "failed",
        "not measured",
    ]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["SWEEP_ROUNDS=12-4"], "rising range"),
        (["SWEEP_ROUNDS=2-9999999999"], "limited to 20 looks"),
        (["SWEEP_CONCURRENCY=1-256"], "needs a SWEEP_OBJECTIVE"),
        ([*SEARCH, "SWEEP_METRIC=goodput"], "Other metrics take a list"),
        ([SEARCH[0], "SWEEP_METRIC=capacity"], "searches a range"),
        ([*SEARCH, "SWEEP_REQUEST_RATE=2"], "would hide the capacity"),
        (["SWEEP_METRIC=goodput"], "Goodput needs"),
        (["SWEEP_OBJECTIVE='p99_ttft<=2'"], "Did you mean p99_ttft_ms"),
        (["SWEEP_OBJECTIVE='p99_ttft_ms>=2'"], "bound it with <="),
        (["SWEEP_OBJECTIVE='p99_ttft_ms<=2,000'"], "plain numbers"),
        (["SWEEP_REQUEST_RATE=0"], "above zero"),
        (["SWEEP_DATASET=absent.jsonl"], "there is no file"),
        (["SWEEP_DATASET=bad.jsonl"], "bad.jsonl:3 is not a line such as"),
    ],
)
def test_a_bad_sweep_file_says_where_and_why(machine, spec, lines, message):
    machine.write("bad.jsonl", '{"prompt": "a"}\n\n{"text": "b"}\n')
    with pytest.raises(ConfigError, match=rf"configs/sweeps/s.env:\d.*{message}"):
        spec(*lines)


def test_a_rate_alone_is_not_throttled_by_one_client(spec):
    sweep = spec("SWEEP_REQUEST_RATE=1 2 4")
    assert (sweep.concurrency, sweep.prompts) == ((64,), 1)


def test_the_shipped_sweep_leaves_out_each_profile_of_production():
    control, *others = Spec.load(Source("profiles", str(REPO), find_site(REPO, "demo"))).arms
    lost = {arm.label: Settings.load(control.source).layers.keys() - Settings.load(arm.source).layers for arm in others}
    assert lost == {f"D-kv6-async-pack~{p}": {str(REPO / f"profiles/{p}.env")} for p in ("kv6", "async", "pack")}
