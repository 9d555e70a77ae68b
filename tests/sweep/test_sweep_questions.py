"""Capacity, profiles, quality, nights and real text, through the command and the benchmark's server."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest
from harness import REPO, STANDIN, bench_calls, until
from pager import Pager
from test_sweep import sweep_file

SEARCH = ("SWEEP_OBJECTIVE='p95_ttft_ms <= 105'", "SWEEP_CONCURRENCY=1-64")


def on_vllm_bench(machine, *lines, **options):
    base = ("SWEEP_BENCH_CMD=", f"PYTHONPATH={STANDIN / 'bench'}", "SWEEP_OUTPUT_TOKENS=2", "SWEEP_PROMPTS=1")
    sweep_file(machine, *base, *lines, **options)


def test_a_capacity_sweep_stops_once_its_verdict_is_clear(machine):
    on_vllm_bench(machine, *SEARCH, "SWEEP_ROUNDS=2-12", "TOKENIZER=acme/words", profile="FAKE_SPEED=150")
    report = machine.json("sweep", "s", code=0)
    found = [(row["arm"], row["round"], row["input_tokens"], row["concurrency"]) for row in report["capacity"]]
    assert found == [("a", 1, 1024, 10), ("a-p", 1, 1024, 15), ("a-p", 2, 1024, 15), ("a", 2, 1024, 10)]
    assert [cell["concurrency"] for cell in report["cells"] if cell["round"] == 2] == [15, 16, 10, 11]
    assert (report["comparisons"][0]["verdict"], report["comparisons"][0]["change"]) == ("better", pytest.approx(0.5))
    assert {call["tokenizer"] for call in bench_calls(machine)} == {"acme/words"}
    assert machine.json("sweep", "s", "--resume", code=0)["cells"] == report["cells"]

    page = machine.launch("report", "--html", "-").stdout
    assert "<h1>a-p is better than a: capacity is +50.0%" in page
    assert "a meets the objective with 10 concurrent clients." in page
    for fact in ("tiny", "vLLM", os.uname().nodename, "random prompts", "FAKE_SPEED", "Median time to first token"):
        assert fact in page
    assert 'alt="Load against the objective p95_ttft_ms&lt;=105"' in page
    explored = machine.launch("report", "--metric", "output_throughput").stdout
    assert explored.startswith("Exploratory")
    assert "+50.0%" in explored
    assert [row["id"] for row in machine.json("report", "--list")] == [report["id"]]


def test_requests_that_fail_under_load_bound_the_capacity(machine):
    on_vllm_bench(machine, *SEARCH, "FAKE_MOST_CLIENTS=6", "FAKE_LOGPROB=-2", "SWEEP_QUALITY_MARGIN=off", arms="a")
    report = machine.json("sweep", "s", code=0)
    assert [row["concurrency"] for row in report["capacity"]] == [6]
    assert report["quality"][0]["verdict"] == "not measured"


def test_goodput_over_rates_and_output_lengths(machine):
    axes = ("SWEEP_REQUEST_RATE=0.5 2", "SWEEP_OUTPUT_TOKENS=1 2", "SWEEP_CONCURRENCY=20")
    on_vllm_bench(machine, *axes, SEARCH[0], "SWEEP_METRIC=goodput", profile="FAKE_SPEED=200")
    report = machine.json("sweep", "s", code=0)
    points = [(1, 0.5), (1, 2), (2, 0.5), (2, 2)] * 2
    assert [(cell["output_tokens"], cell["request_rate"]) for cell in report["cells"]] == points
    assert [(call["random_output_len"], float(call["request_rate"])) for call in bench_calls(machine)] == points
    assert [cell["metrics"]["goodput"] for cell in report["cells"]] == [0] * 4 + [20] * 4
    assert report["comparisons"][0]["change"] > 1


def test_real_text_is_labelled_with_its_measured_length(machine):
    lines = [json.dumps({"prompt": f"{word} " * 15}) for word in ("one", "two")]
    machine.write("configs/sweeps/text.jsonl", "\ufeff" + "\r\n".join([*lines, "", ""]))
    given = ("SWEEP_DATASET=text.jsonl", "SWEEP_INPUT_TOKENS=512", "SWEEP_BENCH_ARGS=--num-warmups 1")
    on_vllm_bench(machine, *given, "SWEEP_CONCURRENCY=1 2", arms="a")
    assert [cell["input_tokens"] for cell in machine.json("sweep", "s", code=0)["cells"]] == [15, 15]
    assert len({body["cache_salt"] for call in bench_calls(machine) for body in call["bodies"]}) == 2
    shown = machine.launch("report", "--markdown").stdout
    assert "text.jsonl; measured means of 15 tokens in and 2 out" in shown
    assert ("| a | 2 | 15 |" in shown, "| 512 |" in shown) == (True, False)


@pytest.mark.parametrize(
    ("line", "option", "message"),
    [
        ("SWEEP_BENCH_ARGS=--burstyness 2", "--dry-run", "unrecognized arguments: --burstyness"),
        ("SWEEP_DATASET=sharegtp", "--replace", "invalid choice: 'sharegtp'"),
        ("SWEEP_DATASET=long.jsonl\nMAX_MODEL_LEN=64", "--replace", "need 102 tokens, and a allows 64"),
    ],
    ids=range(3),
)
def test_a_benchmark_that_cannot_work_is_refused_first(machine, line, message, option):
    machine.write("long.jsonl", json.dumps({"prompt": "word " * 100}))
    on_vllm_bench(machine, line)
    assert message in machine.launch("sweep", "s", option, code=2).stderr
    assert not (machine.state / "runs").exists()


def test_replies_that_are_shorter_than_asked_void_the_cell(machine):
    on_vllm_bench(machine, "SWEEP_OUTPUT_TOKENS=64", profile="FAKE_MOST_TOKENS=63")
    reasons = [cell["reason"] for cell in machine.json("sweep", "s", code=1)["cells"]]
    assert reasons == ["", "1 replies were cut, or shorter than asked"]


def test_an_arm_that_decodes_one_token_throughout_cannot_win(machine):
    sweep_file(machine, "SWEEP_ROUNDS=2", "FAKE_LOGPROB=-2", profile="FAKE_SPEED=200\nFAKE_TOKEN_IDS=7")
    machine.config("a", "FAKE_TOKEN_IDS='1 2 3 4 5 6 7 8'")
    report = machine.json("sweep", "s", code=1)
    assert (report["comparisons"][0]["verdict"], report["deploy"]) == ("unclear", None)
    assert "6 of its greedy outputs are empty or repeat themselves" in report["failures"][0]


def test_a_control_that_fails_a_check_of_the_users_fails_the_sweep(machine):
    machine.write("checks.yaml", "- {name: lists it, path: /v1/models, expect: another}")
    sweep_file(machine, "LAUNCH_VERIFY=checks.yaml", arms="a")
    assert machine.json("sweep", "s", code=1)["failures"] == ['a fails the quality check: it fails "lists it"']


def test_a_cell_that_paid_for_compiling_is_measured_again(machine):
    sweep_file(machine, "SWEEP_ROUNDS=2", f"TRITON_CACHE_DIR={machine.folder / 'triton'}", arms="a")
    machine.knobs(bench_compiles=str(machine.folder / "triton/kernel"))
    first, second = (cell["metrics"]["output_throughput"] for cell in machine.json("sweep", "s", code=0)["cells"])
    assert first == pytest.approx(second, rel=0.11)
    assert len({call["SWEEP_SEED"] for call in bench_calls(machine)}) == 3


def test_the_summary_says_what_the_winner_costs_and_its_command_deploys_it(machine):
    varied = "SWEEP_VARY_FAKE_SPEED=100 130"
    sweep_file(machine, "SWEEP_ROUNDS=2", varied, "FAKE_WORD='a b;c'", arms="a-p", profile="FAKE_TTFT=${FAKE_SPEED}")
    answer, deploy, *_ = machine.launch("sweep", "s").stdout.split("\n\n")
    assert "What gets worse with a-p FAKE_SPEED=130: median time to first token is +30.0%." in answer
    machine.launch(*shlex.split(deploy.splitlines()[1])[1:])
    served = machine.facts("a-p")["env"]
    assert (served["FAKE_SPEED"], served["FAKE_WORD"]) == ("130", "a b;c")


def test_an_arm_that_has_fallen_stays_a_regression_until_it_is_accepted(machine):
    sweep_file(machine, profile="FAKE_WORD=p")
    for speed, code in ((120, 0), (106, 0), (93, 1), (93, 1)):
        machine.knobs(speed_p=speed)
        said = machine.launch("sweep", "s", "--against", "previous", "--quiet", code=code).stdout
    assert "a-p's output throughput, relative to the control's, is -22.5%" in said
    machine.launch("report", "s", "--accept", "--against", "previous")
    machine.launch("sweep", "s", "--against", "previous")


def test_a_sweep_takes_the_shape_of_the_controls_traffic_and_keeps_it_when_resumed(machine):
    on_vllm_bench(machine, "SWEEP_DATASET=traffic", "SWEEP_OUTPUT_TOKENS=", arms="a")
    assert "No traffic of a is recorded" in machine.launch("sweep", "s", code=2).stderr
    machine.launch("a")
    machine.serve(10, words=70, tokens=9)
    assert "70 tokens in and 9 out, 1 at once" in machine.launch("runs", "a").stdout
    machine.launch("sweep", "s")
    machine.serve(10, words=300, tokens=9)
    machine.launch("sweep", "s", "--resume", "--set", "SWEEP_ROUNDS=2")
    assert [(call["random_input_len"], call["random_output_len"]) for call in bench_calls(machine)] == [(70, 9)] * 2


def test_a_benchmark_that_keeps_failing_is_given_up(machine):
    sweep_file(machine, "SWEEP_BENCH_CMD=false", "SWEEP_ROUNDS=4", "SWEEP_CONCURRENCY=1 2 3 4 5")
    report = machine.json("sweep", "s", code=1)
    assert [cell["ran"] for cell in report["cells"]] == [True, True, True, False, False] * 2
    assert "gave up" in report["failures"][-1]


def test_each_profile_is_left_out_and_a_damaged_arm_cannot_win(machine):
    sweep_file(machine, "SWEEP_WITHOUT=fast careful", "SWEEP_ROUNDS=2", arms="b-careful")
    machine.write("configs/b.env", "LAUNCH_USE=a fast\nFAKE_LOGPROB=-2.1\n")
    machine.write("profiles/fast.env", "FAKE_SPEED=150\n")
    machine.write("profiles/careful.env", "FAKE_LOGPROB=-2\nFAKE_SPEED=${FAKE_SPEED:-100}e-1\n")
    report = machine.json("sweep", "s", code=1)
    overall = {row["arm"]: (row["verdict"], row["change"]) for row in report["comparisons"] if not row["concurrency"]}
    assert overall == {
        "b-careful~fast": ("worse", pytest.approx(-1 / 3)),
        "b-careful~careful": ("unclear", pytest.approx(9)),
    }
    assert [row["verdict"] for row in report["quality"]] == ["control", "passed", "failed"]
    assert report["quality"][2]["change"] == pytest.approx(0.1052, abs=1e-4)
    shown = machine.launch("report", "--markdown").stdout
    assert "| fast | +50.0% | +50.0% to +50.0% | 100% | pays |" in shown
    assert "fails the quality check" in shown.splitlines()[0]


@pytest.mark.parametrize(
    ("without", "message"),
    [("pp", "does not use 'pp'. Did you mean p?"), ("p", "profiles/q.env:1: Without p: FAKE_WORD: _WORD is not set")],
)
def test_a_removal_that_cannot_run_is_reported_first(machine, without, message):
    sweep_file(machine, f"SWEEP_WITHOUT={without}", arms="a-p-q", profile="_WORD=x")
    machine.write("profiles/q.env", "FAKE_WORD=${_WORD:?}\n")
    assert message in machine.launch("sweep", "s", code=2).stderr
    assert not (machine.state / "runs").exists()


def test_a_lone_control_that_halves_is_a_regression_that_pages(machine):
    with Pager() as pager:
        sweep_file(machine, f"LAUNCH_NOTIFY={pager.url}", arms="a")
        first = machine.json("sweep", "s", "--against", "previous", code=0)
        assert first["quality"][0]["verdict"] == "not measured"
        shutil.rmtree(machine.state / "runs")
        said = machine.launch("sweep", "s", "--against", "previous", "--quiet", "--set", "FAKE_SPEED=50", code=1).stdout
        assert f"against the last good night {first['id']}" in said
        assert ["settings", "FAKE_SPEED", "not", "set", "50"] in [line.split() for line in said.splitlines()]
        until(lambda: pager.heard and not machine.processes())
        assert len(pager.heard) == 1
        assert "Regression" in str(pager.heard)


def test_what_a_sweep_file_makes_of_a_secret_stays_out_of_the_records(machine):
    sweep_file(machine, "X=Bearer ${HF_TOKEN}", "_HELPER=${HF_TOKEN}", arms="a-p", profile="Y=${X}${_HELPER}")
    machine.launch("sweep", "s", env={"HF_TOKEN": "hf_0123456789"})
    files = [path for path in machine.state.rglob("*") if path.is_file()]
    assert {"record.json", "setups.json"} <= {path.name for path in files}
    assert [path for path in files if b"hf_0123456789" in path.read_bytes()] == []


def test_an_arm_is_measured_without_a_door(machine):
    sweep_file(machine, arms="a-p", profile="LAUNCH_DOOR=1\nLAUNCH_REPLICAS=2")
    said = machine.launch("sweep", "s").stderr
    assert "profiles/p.env:1: An arm is one engine alone, so it is measured with LAUNCH_DOOR=0" in said
    assert len(machine.json("runs")) == 1


def test_ctrl_c_and_a_benchmark_that_will_not_close_still_restore_production(machine):
    sweep_file(machine, arms="a-p")
    machine.launch("a")
    script = f"""
from launcher.config.names import Source
from launcher.api import sweeps
from launcher.sweep.run import bench
def fail(error):
    def raising(*_): raise error
    return raising
bench.Bench.measure, bench.Bench.close = fail(KeyboardInterrupt), fail(OSError("stuck"))
try:
    sweeps.sweep(Source("s", {str(machine.root)!r}), replace=True)
except KeyboardInterrupt:
    print(sweeps.report("s").failures)
"""
    said = machine.launch("-c", script, command=(sys.executable,)).stdout
    assert ("KeyboardInterrupt" in said, "stuck" in said) == (True, True)
    assert [(row["name"], row["state"]) for row in machine.json("status")] == [("a", "ready")]


def test_a_sweep_of_the_release_is_resumed_and_compared(machine):
    archive = subprocess.run(["git", "-C", REPO, "archive", "39aafdf", "launcher"], capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout's history lacks the release")
    (release := machine.folder / "release").mkdir()
    subprocess.run(["tar", "-x", "-C", release], input=archive.stdout, check=True)
    sweep_file(machine)
    old = machine.json("sweep", "s", env={"PYTHONPATH": str(release)}, code=0)
    assert "quality" not in old
    more = ("sweep", "s", "--resume", "--set", "SWEEP_ROUNDS=2")
    assert "have changed" in machine.launch(*more, "--set", "SEED=3", code=2).stderr
    resumed = machine.json(*more, code=0)
    assert (resumed["id"], resumed["cells"][:2], len(resumed["cells"])) == (old["id"], old["cells"], 4)
    assert resumed["comparisons"][0]["verdict"] == "better"
    against = machine.json("sweep", "s", "--against", "previous", code=0)["against"]
    assert (against["id"], against["control"]["has_fallen"]) == (old["id"], False)
