"""What shortens the time without tokens for every run, and the figure that records it."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
from harness import free_port, until
from standbys import events

from launcher.host import gpus
from launcher.plan import weights

SLOW_START, LOG_LAG = 3.0, 2.0  # a phase begins when its log line is read


def test_a_crash_is_recorded_by_phase_and_added_up(machine):
    machine.config()
    machine.launch("a")
    assert machine.status()["downtime"] is None and "downtime" not in machine.launch("status", "--prometheus").stdout
    machine.knobs(delay=SLOW_START)
    figures = []
    for restarts in (1, 2):
        began = time.time()
        os.kill(machine.pid(), signal.SIGKILL)
        figures.append(figure := machine.reaches("ready", restarts=restarts)["downtime"])
        assert SLOW_START < figure["seconds"] < time.time() - began
        assert SLOW_START - LOG_LAG < figure["phases"]["configuring"] < figure["seconds"]
        assert sum(figure["phases"].values()) == pytest.approx(figure["seconds"], abs=0.01)
    (row,) = machine.json("runs")
    assert row["downtime"]["total"] == pytest.approx(sum(figure["seconds"] for figure in figures), abs=0.01)
    assert [event["seconds"] for event in events(machine, "downtime")] == [figure["seconds"] for figure in figures]
    assert f"no tokens for {figure['seconds']:.1f}s: " in machine.launch("runs", "a").stdout
    metrics = dict(line.rsplit(" ", 1) for line in machine.launch("status", "--prometheus").stdout.splitlines())
    assert float(metrics['launch_last_downtime_seconds{name="a"}']) == figure["seconds"]
    assert float(metrics['launch_downtime_seconds_total{name="a"}']) == row["downtime"]["total"]
    assert float(metrics['launch_last_downtime_phase_seconds{name="a",phase="configuring"}']) > SLOW_START - LOG_LAG


def test_a_freeze_counts_from_before_it_was_judged(machine):
    machine.config()
    machine.launch("a")
    os.kill(machine.pid("core"), signal.SIGSTOP)
    assert machine.reaches("ready", restarts=1)["downtime"]["phases"]["noticing"] > 5


def test_a_replacement_counts_from_the_last_token_of_the_run_before(machine):
    machine.config("a", port := f"PORT={free_port()}", "FAKE_TEARS_DOWN=1")
    machine.config("b", port)
    machine.launch("a")
    machine.launch("b", "--replace")
    assert machine.status("b")["downtime"]["phases"]["stopping"] > 1


def test_a_rollback_counts_the_candidate_that_failed(machine):
    machine.config("a", port := f"PORT={free_port()}")
    machine.config("b", port, "FAKE_DELAY=2", "LAUNCH_EXPECT_LOG=never logged")
    machine.launch("a")
    machine.launch("b", "--replace", code=1)
    assert machine.status()["downtime"]["seconds"] > 2


def test_a_start_after_a_stop_is_no_downtime(machine):
    machine.config("a", f"PORT={free_port()}")
    machine.launch("a")
    machine.launch("stop")
    machine.launch("restart", "a")
    assert machine.status()["downtime"] is None


@pytest.mark.parametrize(
    ("line", "end"),
    [
        ("LAUNCH_UNSET=LAUNCH_STOP_TIMEOUT", "signal 9"),
        ("LAUNCH_STOP_TIMEOUT=30", "code 0"),
        ('LAUNCH_UNSET=LAUNCH_STOP_TIMEOUT\nKV_TRANSFER_CONFIG={"kv_connector": "LMCacheConnectorV1"}', "code 0"),
    ],
)
def test_an_idle_engine_gets_time_to_tear_down_only_if_that_was_asked_for_or_saves_something(machine, line, end):
    machine.config("a", line, "FAKE_TEARS_DOWN=4")
    machine.launch("a")
    machine.launch("stop")
    assert end in events(machine, "process ended")[-1]["how"]


def test_an_engine_that_still_has_a_request_is_not_hurried(machine):
    machine.config("a", "LAUNCH_UNSET=LAUNCH_STOP_TIMEOUT", "LAUNCH_DRAIN_TIMEOUT=0.1", "SHUTDOWN_TIMEOUT=60")
    machine.launch("a")
    url = machine.status()["url"]
    with ThreadPoolExecutor() as client:
        reply = client.submit(machine.post, url=url, max_tokens=100, pause=0.05)
        until(lambda: machine.facts()["counters"]["num_requests_running"])
        machine.launch("stop")
    assert reply.result().status_code == 200 and events(machine, "drain timed out")


@pytest.mark.parametrize("victim", ["engine", "core"])
def test_a_death_waits_for_no_probe(machine, victim):
    machine.config("a", "LAUNCH_HEALTH_INTERVAL=600", "FAKE_OUTLIVES_CORE=600")
    machine.launch("a")
    os.kill(machine.pid(victim), signal.SIGKILL)
    machine.reaches("ready", restarts=1)


def model(machine, size):
    machine.write("model/config.json", "{}")
    os.truncate(machine.write("model/model.safetensors", ""), size)
    machine.write("model/pytorch_model.bin", "the same weights in an older form")
    return f"MODEL={machine.root}/model"


def test_the_next_weights_are_read_before_anything_is_stopped(machine):
    machine.config("a", port := f"PORT={free_port()}")
    machine.config("b", port, model(machine, 2**30))
    machine.launch("a")
    said = machine.launch("b", "--replace").stderr
    assert said.index("Reading 1.0 GiB of weights") < said.index("This stops a")


@pytest.mark.parametrize("memory", ["ample", "short", "under the floor", "unified"])
def test_weights_are_read_ahead_only_into_spare_memory(machine, composed, monkeypatch, memory):
    size = psutil.virtual_memory().total if memory == "short" else 2**24
    floor = f"LAUNCH_MIN_FREE_RAM={psutil.virtual_memory().total * (memory == 'under the floor')}"
    plan = composed(model(machine, size), floor, "LAUNCH_GPUS=0").plan
    monkeypatch.setattr(gpus, "discover", lambda: [SimpleNamespace(unified=memory == "unified")])
    before = psutil.Process().io_counters().read_chars
    amount = weights.read_ahead(plan, {}, print)
    assert amount == (size if memory == "ample" else 0)
    assert amount <= psutil.Process().io_counters().read_chars - before < amount + 2**20
