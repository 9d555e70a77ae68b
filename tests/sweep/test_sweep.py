import csv
import json
import os
import shutil
import signal

import pytest
from harness import PROXY, bench_calls, free_port, until


def sweep_file(machine, *lines, arms="a a-p", profile="FAKE_SPEED=120"):
    machine.config("a", f"PORT={free_port()}")
    machine.write("profiles/p.env", profile)
    machine.sweep(arms, "SWEEP_OUTPUT_TOKENS=64", *lines)


def test_a_sweep_and_its_reports(machine):
    sweep_file(machine, "SWEEP_ROUNDS=2", "SWEEP_CONCURRENCY=1 2", profile="FAKE_SPEED=120\nFAKE_WORD='<b>x'")
    report = machine.json("sweep", "s", env={"PATH": None}, code=0)
    assert [cell["arm"] for cell in report["cells"]] == ["a"] * 2 + ["a-p"] * 4 + ["a"] * 2
    assert len({cell["run_id"] for cell in report["cells"]}) == 4
    assert len({call["SWEEP_SEED"] for call in bench_calls(machine)}) == 4
    assert {call["SWEEP_PROMPTS"] for call in bench_calls(machine)} == {"4"}
    overall = report["comparisons"][0]
    assert (overall["concurrency"], overall["verdict"], overall["change"]) == (None, "better", pytest.approx(0.2))
    assert len(report["output_differences"]) == 6
    assert machine.json("status") == []
    assert not (machine.state / "intents").exists()
    assert "| a-p | +20.0% |" in machine.launch("report", "--markdown").stdout
    page = machine.launch("report", "s", "--html", "-").stdout
    assert (page.count("<img"), "<b>" in page, "http" in page) == (3, False, False)
    assert machine.launch("report", "--quiet").stdout == ""


def test_a_regression_against_the_previous_sweep(machine):
    sweep_file(machine, "SWEEP_ROUNDS=2", profile="FAKE_WORD=p")
    machine.knobs(speed_p=120)
    assert machine.launch("sweep", "s", "--quiet", "--against", "previous").stdout == ""
    machine.knobs(speed_p=100)
    machine.launch("sweep", "s")
    assert "-16.7%" in machine.launch("report", "--against", "previous", "--quiet", code=1).stdout


def test_dry_run_lists_varied_arms(machine):
    sweep_file(machine, "SWEEP_VARY_MAX_NUM_SEQS=4 8", "SWEEP_INPUT_TOKENS=4K 32K", arms="a")
    cells = machine.json("sweep", "s", "--dry-run")["cells"]
    expected = [(f"a MAX_NUM_SEQS={seqs}", tokens) for seqs in (4, 8) for tokens in (4096, 32768)]
    assert [(cell["arm"], cell["input_tokens"]) for cell in cells] == expected


def test_dry_run_warns_of_batch_sizes_that_cannot_matter_and_estimates_the_time(machine):
    sweep_file(machine, "SWEEP_VARY_MAX_NUM_SEQS=4 8", arms="a")
    said = machine.launch("sweep", "s", "--dry-run").stderr
    assert ("MAX_NUM_SEQS=4, 8 cannot matter at a concurrency of 1" in said, "a rough guess" in said) == (True, True)
    assert "cannot matter" not in machine.launch("sweep", "s", "--dry-run", "--set", "SWEEP_CONCURRENCY=8").stderr
    machine.launch("sweep", "s")
    assert "going by the last time" in machine.launch("sweep", "s", "--dry-run").stderr


@pytest.mark.parametrize(
    ("line", "profile", "message"),
    [
        ("", "", "same Plan"),
        ("", "MAX_NUM_SEQ=4", "profiles/p.env:1"),
        ("SWEEP_ROUNDS=5001", "SEED=1", "limit of 10,000"),
        ("SWEEP_ROUND=2", "SEED=1", "Did you mean SWEEP_ROUNDS?"),
        ("SWEEP_METRIC=speed", "SEED=1", "not a metric"),
        ("SWEEP_BENCH_CMD=absent-bench", "SEED=1", "was not found"),
        ("SWEEP_BENCH_ARGS=--burstiness 2", "SEED=1", "Put them in SWEEP_BENCH_CMD"),
    ],
)
def test_a_bad_sweep_touches_nothing(machine, line, profile, message):
    sweep_file(machine, line, profile=profile)
    assert message in machine.launch("sweep", "s", "--replace", code=2).stderr
    assert machine.json("runs") == []


@pytest.mark.parametrize(
    ("profile", "reason"),
    [
        ("FAKE_FAILED=1", "1 requests failed"),
        ("FAKE_FOREIGN=1", "foreign traffic"),
        (f"{PROXY}FAKE_NO_DRAFTS=1", "degraded"),
        ("FAKE_FOREIGN=1\nFAKE_LACKS_METRIC=request_success_total", "foreign traffic"),
        ("FAKE_MOST_TOKENS=43", "43 of 64 tokens"),
        ("FAKE_FAILS=no", "did not run"),
        ("FAKE_BENCH_SLEEPS=600", "did not end within"),
    ],
    ids=range(7),
)
def test_an_invalid_cell_is_recorded_and_the_rest_goes_on(machine, profile, reason):
    sweep_file(machine, "SWEEP_CELL_TIMEOUT=8", arms="a-p a", profile=profile)
    bad, good = machine.json("sweep", "s", code=1)["cells"]
    assert (bad["ok"], good["ok"]) == (False, True)
    assert reason in bad["reason"]


def test_a_restart_invalidates_its_cell_only(machine):
    sweep_file(machine, "SWEEP_CONCURRENCY=1 2", arms="a")
    machine.knobs(bench_sleeps=3)
    sweep = machine.begin("sweep", "s", "--json")
    until(lambda: bench_calls(machine))
    machine.knobs()
    os.kill(machine.pid(name="sweep.s.0"), signal.SIGKILL)
    first, second = json.loads(sweep.communicate()[0])["cells"]
    assert ("restarted" in first["reason"], second["ok"]) == (True, True)


@pytest.mark.parametrize("ending", [None, signal.SIGTERM, signal.SIGKILL])
def test_production_comes_back_and_resume_repeats_nothing(machine, ending):
    sweep_file(machine, profile="FAKE_BENCH_SLEEPS=600")
    machine.launch("a")
    production = machine.status()
    sweep = machine.begin("sweep", "s", "--replace", *(["--set", "SWEEP_DEADLINE=20"] if ending is None else []))
    until(lambda: len(bench_calls(machine)) == 2)
    assert machine.status()["state"] == "stopped"
    if ending:
        assert "sweep s" in machine.launch("ensure", "a", code=75).stderr
        machine.launch("sweep", "s", code=75)
        sweep.send_signal(ending)
    assert sweep.communicate() and sweep.returncode == (-9 if ending == signal.SIGKILL else 1)
    if ending == signal.SIGKILL:
        machine.launch("ensure", "a")
    assert [(row["state"], row["url"], row["hold"]) for row in machine.json("status")] == [
        ("ready", production["url"], None)
    ]
    machine.knobs(bench_sleeps=0)
    assert len(machine.json("sweep", "s", "--replace", "--resume", code=0)["cells"]) == 2
    assert [call["SWEEP_ARM"] for call in bench_calls(machine)] == ["a", "a-p", "a-p"]


def test_a_hold_keeps_sweeps_away(machine):
    sweep_file(machine)
    machine.launch("hold", "--reason", "new driver")
    assert "new driver" in machine.launch("sweep", "s", code=75).stderr


def test_text_stays_text_in_a_spreadsheet(machine):
    sweep_file(machine, arms="=a.env")
    shutil.copy(machine.root / "configs/a.env", machine.root / "configs/sweeps/=a.env")
    machine.launch("sweep", "s")
    (row,) = csv.DictReader(machine.launch("report", "--csv").stdout.splitlines())
    assert row["arm"] == "'=a.env"
