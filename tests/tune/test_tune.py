"""`launch tune` as a user runs it, on the stand-in."""

import json
import shlex
import signal
import sys

import pytest
from harness import ENGINE, STANDIN, bench_calls, free_port, until

LOAD = ("--input-tokens", "8", "--output-tokens", "4", "--concurrency", "8")
BENCH = ("--set", f"SWEEP_BENCH_CMD={ENGINE} bench")
TUNE = ("tune", "a", *BENCH, "--starts", "8")


def poor(machine, *lines):
    machine.config("a", f"PORT={free_port()}", "MAX_NUM_SEQS=1", "FAKE_BATCHES=1", *lines)


def own_knob(machine, key, values, *lines):
    """The engine's own knobs are pinned, so that only this one is left."""
    pinned = ("SWEEP_VARY_MAX_NUM_SEQS=1", "SWEEP_INPUT_TOKENS=8", "SWEEP_OUTPUT_TOKENS=4")
    machine.sweep("ignored", *pinned, f"SWEEP_VARY_{key}={values}", *lines)
    return "tune", "a", "--sweep", "s", "--starts", "8"


def starts(machine):
    return [row for row in machine.json("runs", "-n", "0") if row["name"].startswith("sweep.")]


def test_it_tunes_for_the_traffic_and_the_printed_command_deploys_the_profile(machine):
    poor(machine, "FAKE_TTFT=50")
    machine.launch("a", "--set", "SEED=7", "--set", "MAX_NUM_SEQS=2")
    machine.serve(6, words=30, tokens=5)
    done = machine.launch(*TUNE, "--replace", "--concurrency", "8", env={"PATH": None})
    assert (done.stderr.count("Draining a"), done.stderr.count("Restoring a")) == (1, 1)
    assert {(call["SWEEP_INPUT_TOKENS"], call["SWEEP_OUTPUT_TOKENS"]) for call in bench_calls(machine)} == {("30", "5")}
    assert done.stdout.startswith("Better settings for a: output throughput is +100.0%")
    assert len(starts(machine)) <= 8
    evidence, *_, setting = (machine.root / "profiles/tuned.env").read_text().splitlines()
    assert (evidence.startswith("# Better settings for a"), setting) == (True, "MAX_NUM_SEQS=16")

    command = done.stdout.split("To deploy it:\n")[1].splitlines()[0].strip()
    assert command == "launch a-tuned --replace --set SEED=7"
    machine.launch(*shlex.split(command)[1:])
    assert [row["name"] for row in machine.json("status")] == ["a-tuned"]
    assert "--max-num-seqs 16" in " ".join(machine.facts("a-tuned")["argv"])

    page = machine.launch("report", "--html", "-").stdout
    for part in ("<h1>Better settings", f"<code>{command}</code>", 'alt="The path of the search"', "Verdicts"):
        assert part in page
    assert "tuned.env exists" in machine.launch(*TUNE, *LOAD, code=2).stderr


def test_where_nothing_is_gained_it_says_keep_and_writes_nothing(machine):
    poor(machine, "FAKE_BATCHES=")
    result = machine.json(*TUNE, *LOAD, code=0)
    assert [result[key] for key in ("verdict", "settings", "change", "interval", "profile")] == [
        "keep",
        {},
        *[None] * 3,
    ]
    assert result["starts"] == len(starts(machine)) < 8
    assert not (machine.root / "profiles").exists()
    assert machine.launch(*TUNE, *LOAD, "--resume", "--quiet").stdout == ""


def test_a_gain_that_was_luck_is_not_confirmed(machine):
    poor(machine)
    machine.knobs(speed_lucky=150)
    tuning = machine.begin(*own_knob(machine, "FAKE_WORD", "lucky"), "--json")
    until(lambda: len(starts(machine)) > 2, 60)
    machine.knobs()
    result = json.loads(tuning.communicate()[0])
    assert (result["verdict"], result["change"], result["profile"]) == ("keep", pytest.approx(0), None)
    assert "its gain was not confirmed" in machine.launch("report").stdout


@pytest.mark.parametrize(
    ("line", "note"),
    [
        ("FAKE_FAILS=${_FAST:+no}", "no"),
        ("FAKE_TEMPLATE=${_FAST:+drops}", "it fails the quality check"),
        ("MAX_MODEL_LEN=${_FAST:-4096}", "it shortens the context from 4096 to 2048"),
        ("FAKE_PAUSE=0${_FAST:+60}", "given up as clearly slower"),
    ],
    ids=range(4),
)
def test_a_fast_candidate_with_a_fault_does_not_win(machine, line, note):
    poor(machine, "FAKE_SPEED=${_FAST:-100}", line)
    said = machine.launch(*own_knob(machine, "_FAST", "2048")).stdout
    assert said.startswith("Keep the present settings of a.")
    assert note in next(row for row in said.splitlines() if "_FAST=2048" in row)
    assert len(starts(machine)) == 2


def test_a_candidate_that_cannot_start_costs_no_start(machine):
    poor(machine, "MAX_MODEL_LEN=${_LENGTH:-64}", f"PYTHONPATH={STANDIN / 'bench'}")
    said = machine.launch(*own_knob(machine, "_LENGTH", "8", "SWEEP_BENCH_CMD="))
    assert ("discarded" in said.stdout, len(starts(machine))) == (True, 1)


def test_where_a_profile_would_give_another_plan_the_command_sets_the_keys(machine):
    poor(machine, "FAKE_SPEED=${_SPEED:-100}")
    result = machine.json(*own_knob(machine, "_SPEED", "150"), code=0)
    assert (result["verdict"], result["deploy"]) == ("better", "launch a --replace --set _SPEED=150")


def test_under_an_objective_it_tunes_capacity_and_names_the_nearest_miss(machine):
    poor(machine)
    lengths = LOAD[:4]
    result = machine.json(*TUNE, *lengths, "--objective", "p99_ttft_ms<=29", "--starts", "12", code=0)
    assert (result["verdict"], result["change"] > 1) == ("better", True)
    said = machine.launch(*TUNE, *lengths, "--objective", "p99_ttft_ms<=1", "--save", "other").stdout
    assert "Nothing meets the objective. The nearest is" in said
    assert "at a concurrency of 1." in said


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_production_comes_back_and_no_finished_start_is_repeated(machine, ending):
    poor(machine)
    machine.launch("a")
    tuning = machine.begin(*TUNE, *LOAD, "--replace")
    until(lambda: len(starts(machine)) == 3, 60)
    tuning.send_signal(ending)
    assert tuning.communicate() and tuning.returncode == (-9 if ending == signal.SIGKILL else 1)
    if ending == signal.SIGKILL:
        machine.launch("ensure", "a")
    assert machine.status()["state"] == "ready"
    assert "is not finished" in machine.launch("report").stdout
    machine.serve(6, words=30, tokens=5)
    assert "has changed" in machine.launch(*TUNE, *LOAD, "--resume", "--set", "SEED=1", code=2).stderr
    result = machine.json(*TUNE, *LOAD, "--replace", "--resume", code=0)
    assert (result["verdict"], machine.status()["state"]) == ("better", "ready")
    assert len(starts(machine)) <= result["starts"] + 1
    assert machine.json(*TUNE, *LOAD, "--replace", "--resume", code=0) == result


def test_a_machine_that_breaks_during_the_confirmation_gives_no_verdict(machine):
    poor(machine, "FAKE_SPEED=${_SPEED:-100}")
    arguments = own_knob(machine, "_SPEED", "150")
    tuning = machine.begin(*arguments)
    until(lambda: len(bench_calls(machine)) == 2, 60)
    machine.knobs(fails="the driver is gone")
    printed, said = tuning.communicate()
    assert (tuning.returncode, printed, "is not finished" in said) == (1, "", True)
    machine.knobs()
    assert machine.json(*arguments, "--resume", code=0)["verdict"] == "better"


def test_present_settings_that_do_not_start_are_a_failure_that_can_be_resumed(machine):
    poor(machine)
    machine.knobs(fails="no weights")
    assert "the present settings could not be measured" in machine.launch(*TUNE, *LOAD, code=1).stderr
    machine.knobs()
    script = f"""
from launcher import api
tuned = api.tune("a", input_tokens=8, output_tokens=4, concurrency=8, starts=8, resume=True, set=[{BENCH[1]!r}])
print(tuned.verdict, tuned.settings)
"""
    assert machine.launch("-c", script, command=(sys.executable,)).stdout == "better {'MAX_NUM_SEQS': '16'}\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), "give --input-tokens, --output-tokens, --concurrency"),
        (LOAD[:4], "or give --concurrency."),
        ((*LOAD, "--objective", "p99_ttft<=5"), "Did you mean p99_ttft_ms"),
        ((*LOAD, "--objective", "acceptance>=0.5"), "no speculative decoding"),
        ((*LOAD, "--metric", "capacity"), "needs a SWEEP_OBJECTIVE"),
        ((*LOAD, "--concurrency", "0"), "--concurrency: "),
        ((*LOAD, "--starts", "5"), "--starts takes 6"),
        ((*LOAD, "--save", "../x"), "--save takes"),
        ((*LOAD, "--set", "SWEEP_VARY_MAX_MODEL_LEN=64"), "keeps the model and its context"),
        ((*LOAD, "--set", "SWEEP_VARY_KV_CACHE_DTYPE=fp8"), "add --lossy"),
        ((*LOAD, "--set", "SWEEP_VARY_MAX_NUM_SEQS=many"), "MAX_NUM_SEQS=many"),
        ((*LOAD, "--set", "SWEEP_BENCH_CMD=", "--set", "MAX_MODEL_LEN=10"), "needs a context of 12"),
    ],
    ids=range(12),
)
def test_a_wrong_goal_is_refused_before_anything_stops(machine, options, message):
    poor(machine)
    assert message in machine.launch(*TUNE, "--replace", *options, code=2).stderr
    assert machine.json("runs") == []


def test_a_dry_run_lists_the_knobs_that_this_machine_has(machine):
    poor(machine, "ENFORCE_EAGER=1", "EXTRA_ARGS=--no-async-scheduling")
    assert list(machine.json(*TUNE, *LOAD, "--dry-run", code=0)["knobs"]) == ["MAX_NUM_SEQS"]
    machine.gpus({}, {})
    knobs = machine.json(*TUNE, *LOAD, "--dry-run", "--set", "TENSOR_PARALLEL_SIZE=2", code=0)["knobs"]
    assert list(knobs) == ["MAX_NUM_SEQS", "GPU_MEMORY_UTILIZATION", "ENFORCE_EAGER", "TENSOR_PARALLEL_SIZE"]
    assert "KV_CACHE_DTYPE" in machine.json(*TUNE, *LOAD, "--dry-run", "--lossy", code=0)["knobs"]
    assert machine.json("runs") == []


@pytest.mark.parametrize("line", ["LAUNCH_GPU_SHARE=1", "LAUNCH_STANDBY=asleep"])
def test_memory_that_something_else_needs_is_no_knob(machine, line):
    machine.gpus({})
    poor(machine, "GPU_MEMORY_UTILIZATION=0.4", line)
    assert "GPU_MEMORY_UTILIZATION" not in machine.json(*TUNE, *LOAD, "--dry-run", code=0)["knobs"]
