"""The search, on invented engines. `tuning_simulation.py` prints the full figures."""

import json
import random
from statistics import fmean

import pytest
from landscapes import Blind, Served, Topped
from tuning_simulation import STARTS, at_random, coverage, measured, ours, tunings, within_five_percent

from launcher import storage
from launcher.engines.flags import Flags
from launcher.engines.installation import Installation
from launcher.engines.knobs import Choice, Knob, Limit, Situation
from launcher.engines.registry import ENGINES
from launcher.host.gpus import Gpu
from launcher.tune.risks import Risks
from launcher.tune.search import Search
from launcher.tune.space import Signals, Space, Trial

SEEDS = range(10_000, 10_100)


def sized(name, limit, *sizes):
    choices = (Choice(str(size), {name: str(size)} if at else {}, size) for at, size in enumerate(sizes))
    return Knob(name, tuple(choices), limit)


SPACE = Space((sized("SEQS", Limit.REQUESTS, 4, 8, 16, 64), sized("MEMORY", Limit.CACHE, 0.5, 0.8, 0.9)))


def test_twenty_starts_come_near_the_best_and_beat_random_search():
    own, peers = ([*tunings(way, Served, SEEDS), *tunings(way, Blind, SEEDS)] for way in (ours, at_random))
    assert within_five_percent(own) >= 0.9 > within_five_percent(peers) + 0.2
    assert max(result.starts for result in own) <= STARTS
    assert coverage(own) == pytest.approx(0.95, abs=0.035)  # That is two standard errors.


def test_where_nothing_can_be_gained_it_seldom_says_better():
    assert fmean(result.is_better for result in tunings(ours, Topped, SEEDS)) <= 0.05


def test_stored_trials_lead_to_the_same_next_candidate():
    landscape, rng = Served(random.Random(4)), random.Random(0)
    trials = [measured(landscape, rng, landscape.space.present)]
    while candidate := Search(landscape.space, trials, STARTS, 0.02).next():
        space, stored = storage.decode(
            tuple[Space, list[Trial]], json.loads(storage.to_json([landscape.space, trials]))
        )
        assert Search(space, stored, STARTS, 0.02).next() == candidate
        trials.append(measured(landscape, rng, candidate))
    assert len(trials) > 5


@pytest.mark.parametrize(
    ("signals", "settings"),
    [
        (Signals(4, 28, 0.1, 0), {"SEQS": "64"}),
        (Signals(3, 29, 1.0, 5), {"MEMORY": "0.9"}),
        (Signals(2, 0, 0.1, 0), None),
    ],
    ids=["queue", "full cache", "neither"],
)
def test_the_gauges_choose_the_first_move(signals, settings):
    candidate = Search(SPACE, [Trial(SPACE.present, 0, 1, True, signals)], STARTS, 0.02).next()
    assert SPACE.settings(candidate).items() >= settings.items() if settings else candidate is None


def test_a_failure_is_blamed_on_what_no_sound_start_had():
    risks = Risks(SPACE, [Trial((0, 0), 0, 1), Trial((3, 1)), Trial((3, 0), 0, 1)])
    assert risks.chance_to_work((3, 2)) == pytest.approx(0)
    assert risks.chance_to_work((1, 1)) < 0.5 < risks.chance_to_work((2, 0))


@pytest.mark.parametrize("is_lossy", [False, True])
def test_vllms_knobs_keep_the_context_and_the_answers(is_lossy):
    installation, engine = Installation("vllm"), ENGINES["vllm"]
    words = ["--spec-tokens=3", "-tp=4", "--no-enable-chunked-prefill", "--max-num-seqs=1024"]
    flags, card = Flags.parse(words, installation.known_flags()), Gpu(0, "", "card", 80 * 2**30)
    situation = Situation(flags, installation, card, (1, 1024), 1000, 0.5, True, True, 0.0, True, is_lossy)
    choices = [choice.settings for knob in engine.knobs(situation) for choice in knob.choices]
    flags_set = {installation.known_flags().keys[key][0].name for settings in choices for key in settings}
    assert (engine.context_flag in flags_set, bool(flags_set & set(engine.precision_flags))) == (False, is_lossy)
    assert {
        int(s["TENSOR_PARALLEL_SIZE"]) * int(s["DATA_PARALLEL_SIZE"]) for s in choices if "DATA_PARALLEL_SIZE" in s
    } == {4}
    for settings in (settings for settings in choices if "MAX_NUM_BATCHED_TOKENS" in settings):
        assert (int(settings["MAX_NUM_BATCHED_TOKENS"]) >= 1024, settings["ENABLE_CHUNKED_PREFILL"]) == (True, "1")
