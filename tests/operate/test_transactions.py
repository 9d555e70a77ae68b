"""Operations that are killed, crossed or left to cron. Production has to come back."""

import os
import signal

import pytest
from harness import bench_calls, free_port, is_alive, until


@pytest.fixture
def prod(machine):
    """`prod` serves; `slow` would take its port and never come up, and `bad` fails there."""
    port = f"PORT={free_port()}"
    machine.config("prod", port, "FAKE_WORD=good")
    machine.config("slow", port, "FAKE_DELAY=600")
    machine.config("bad", port, "FAKE_FAILS=no")
    machine.launch("prod", env={"HF_TOKEN": "hunter2-hub"})
    return machine


def serving(machine):
    return [(row["name"], row["state"]) for row in machine.json("status")]


def loading(machine, *command, name="slow"):
    process = machine.begin(*command, env={"HF_TOKEN": "hunter2-hub"})
    until(lambda: [machine.status(name).get(key) for key in ("state", "phase")] == ["starting", "configuring"], 60)
    return process


def test_a_candidate_that_is_replaced_hands_on_its_way_back(prod):
    first = loading(prod, "slow", "--replace")
    failed = prod.launch("bad", "--replace", code=1)
    assert ("This stops slow" in failed.stderr, "prod is ready" in failed.stdout) == (True, True)
    assert (first.wait(), serving(prod)) == (1, [("prod", "ready")])
    assert prod.facts("prod")["env"]["HF_TOKEN"] == "hunter2-hub"


def test_production_comes_back_without_the_command(prod):
    command = loading(prod, "slow", "--replace")
    command.kill()
    os.kill(prod.pid(name="slow"), signal.SIGKILL)
    prod.reaches("ready", "prod")
    assert (serving(prod), prod.facts("prod")["env"]["HF_TOKEN"]) == ([("prod", "ready")], "hunter2-hub")


def test_an_interrupted_replace_is_turned_back(prod):
    command = loading(prod, "slow", "--replace")
    assert "is taking the place of prod" in prod.launch("prod", "--set", "PORT=auto", code=75).stderr
    command.send_signal(signal.SIGINT)
    assert (command.wait(), serving(prod)) == (130, [("prod", "ready")])


def test_a_stop_of_the_displaced_name_stays(prod):
    command = loading(prod, "slow", "--replace")
    prod.launch("stop", "prod")
    os.kill(prod.pid(name="slow"), signal.SIGKILL)
    assert (command.wait(), serving(prod)) == (1, [("slow", "failed")])


def test_a_candidate_that_takes_the_machine_down_twice_is_given_up(prod):
    prod.env["HF_TOKEN"] = "hunter2-hub"
    loading(prod, "slow", "--replace")
    prod.power_cut()
    loading(prod, "ensure", "prod")
    prod.power_cut()
    prod.launch("ensure", "prod")
    assert serving(prod) == [("prod", "ready")]


def test_a_sweep_during_a_bad_reload_restores_the_good_plan(prod):
    prod.config("arm")
    prod.sweep("arm")
    prod.write("configs/prod.env", (prod.root / "configs/slow.env").read_text())
    reloading = loading(prod, "restart", "--reload", name="prod")
    prod.launch("sweep", "s", "--replace")
    assert (reloading.wait(), prod.word("prod")) == (1, "good")


def test_after_a_killed_sweep_each_name_comes_back_by_itself(machine):
    (model := machine.folder / "model").mkdir()
    machine.config("arm", "FAKE_BENCH_SLEEPS=600")
    for name, lines in {"a": [f"MODEL={model}"], "b": [], "c": []}.items():
        machine.config(name, *lines)
        machine.launch(name)
    machine.sweep("arm")
    machine.begin("sweep", "s", "--replace")
    until(lambda: bench_calls(machine), 90)
    machine.power_cut()
    model.rmdir()
    machine.launch("hold", "c")
    machine.launch("ensure", "b")
    assert serving(machine) == [("a", "stopped"), ("c", "stopped"), ("b", "ready")]
    assert "does not exist" in machine.launch("ensure", "a", code=2).stderr
    model.mkdir()
    assert "c is held" in machine.launch("ensure", code=75).stderr
    assert machine.status("a")["state"] == "ready"


def test_stop_all_goes_past_a_dead_arm(machine):
    machine.config()
    machine.config("arm", "FAKE_BENCH_SLEEPS=600")
    machine.sweep("arm")
    machine.begin("sweep", "s")
    until(lambda: bench_calls(machine), 90)
    machine.power_cut()
    machine.launch("a")
    machine.launch("stop", "--all")
    machine.assert_clean()


def test_ensure_looks_after_what_replaced_a_name(prod):
    prod.write("profiles/wide.env", "FAKE_WORD=wide")
    prod.launch("prod-wide", "--replace")
    prod.power_cut()
    prod.launch("ensure", "prod")
    assert (serving(prod), prod.word("prod-wide")) == ([("prod-wide", "ready")], "wide")


def test_what_will_stop_and_change_is_said(prod):
    prod.env["HF_TOKEN"] = "hunter2-hub"
    change = ("prod", "--replace", "--set", "FAKE_WORD=new")
    for command in ((*change, "--dry-run"), change):
        said = prod.launch(*command).stderr
        assert ("This stops prod (run" in said, "FAKE_WORD: good -> new" in said) == (True, True)
    assert "FAKE_WORD: new -> good" in prod.launch("rollback").stderr


def test_a_rollback_brings_back_all_that_was_displaced(machine):
    machine.gpus({}, {})
    machine.config()
    for name in ("one", "two"):
        machine.launch("a", "--name", name)
    machine.launch("a", "--replace", "--set", "TENSOR_PARALLEL_SIZE=2")
    machine.launch("rollback")
    assert sorted(serving(machine)) == [("one", "ready"), ("two", "ready")]


def test_several_names_at_once(machine):
    for name in "abc":
        machine.config(name)
        machine.launch(name)
    machine.launch("restart", "--all")
    assert [row["restarts"] for row in machine.json("status")] == [1, 1, 1]
    engine = machine.pid(name="c")
    assert "absent is not running" in machine.launch("stop", "a", "absent", "c", code=3).stderr
    assert (serving(machine), is_alive(engine)) == ([("b", "ready")], False)


def test_show_gives_the_url_that_a_start_would(machine):
    machine.config("a", "LAUNCH_ROUTER_URL=http://127.0.0.1:30000", "WHERE=${LAUNCH_URL}")
    assert machine.json("show", "a")["env"]["WHERE"] == "http://127.0.0.1:30000"
