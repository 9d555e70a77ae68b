"""Reading /metrics. The gpu-* replies are vLLM 0.33.0's, from an H200."""

import random
import re

import pytest
from harness import REPO

from launcher.engines import metrics
from launcher.engines.vllm.engine import VLLM

DRAFTING, ASLEEP = ((REPO / f"tests/fixtures/metrics/gpu-{name}.txt").read_text() for name in ("drafting", "sleep"))


def read(text):
    return metrics.total(metrics.parse(VLLM, text))


def test_real_replies_hold_all_that_we_ask_for():
    drafting, asleep = read(DRAFTING), read(ASLEEP)
    assert (drafting["drafts"], drafting["accepted"], drafting["awake"]) == (34, 9, 1)
    assert (asleep["awake"], asleep["sleep_changes"], "drafts" in asleep) == (0, 0, False)
    assert drafting.keys() | asleep.keys() == {*VLLM.metrics, "ttft_sum", "ttft_count", "gap_sum", "gap_count"}


def test_ranks_stay_apart_and_in_order():
    one = re.sub(r"(?m)^(vllm:kv_cache_usage_perc\S+) .*", r"\1 0.6", ASLEEP)
    labelled = "".join(line for line in one.splitlines(keepends=True) if 'engine="0"' in line)
    text = one + labelled.replace('engine="0"', 'engine="10"') + labelled.replace('engine="0"', 'engine="2"')
    assert list(metrics.parse(VLLM, text)) == ["0", "2", "10"]
    assert (read(text)["kv_usage"], read(text)["generated"]) == (0.6, 3 * read(one)["generated"])


def test_the_gap_between_tokens_has_had_two_names():
    old = DRAFTING.replace("vllm:inter_token_latency", "vllm:time_per_output_token")
    assert (
        read(old)
        == read(old + DRAFTING.replace("vllm:", "other:").replace("other:inter", "vllm:inter"))
        == read(DRAFTING)
    )


@pytest.mark.parametrize("value", ["+Inf", "NaN", "1e999", "9" * 400, "many", ""], ids=lambda value: value[:5])
def test_a_bad_value_loses_only_itself(value):
    text = f'vllm:num_requests_running{{engine="0"}} {value}\nvllm:num_requests_waiting{{model_name="a}} b"}} 2\n'
    assert read(text) == {"waiting": 2}


def test_no_damage_raises():
    rng, lines = random.Random(1), re.findall(r"(?m)^vllm:num_requests_running.*|^vllm:engine_sleep.*", ASLEEP)
    for _ in range(2000):
        line = list(rng.choice(lines))
        for _ in range(3):
            line[rng.randrange(20, len(line))] = rng.choice(['"', "\\", "{", "}", ",", "=", " ", "#", "", "\0"])
        assert read("".join(line)).keys() <= {"running", "awake"}


def test_latency_is_recent_and_counts_accepted_drafts_as_tokens():
    latency = metrics.Recent()
    latency.add(0, {"ttft_sum": 50, "ttft_count": 1})
    latency.add(61, {"ttft_sum": 0.4, "ttft_count": 2, "gap_sum": 3, "gap_count": 100, "accepted": 200})
    assert latency.summary() == {"ttft_ms": 200, "tpot_ms": 10, "cache_hit_rate": None}
    latency.add(61, {"cache_hits": 300, "cache_queries": 400})
    assert latency.summary()["cache_hit_rate"] == 0.75
    latency.add(122, {})
    assert latency.summary() == {"ttft_ms": None, "tpot_ms": None, "cache_hit_rate": None}
