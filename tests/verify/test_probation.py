"""A change under traffic, and clients' errors at any time."""

import os
import signal

import pytest
from door_parts import needs_haproxy
from harness import free_port, until
from pager import Pager

BAD = ("FAKE_WORD=new", "FAKE_CLIENTS=400")


@pytest.fixture
def change(machine):
    """Start `a` at a fixed port. The result replaces it."""
    port = free_port()

    def apply(*lines, name="a", options=()):
        machine.config(name, f"PORT={port}", *lines)
        return machine.launch(name, "--replace", "--no-deep", *options)

    machine.url = f"http://127.0.0.1:{port}"
    return apply


def send(machine, count, **request):
    return {machine.post(url=machine.url, max_tokens=1, **request).status_code for _ in range(count)}


def comes_back(machine, headers=None):
    def is_back():
        status = machine.status()
        is_alone = len(status.get("replicas", [status])) == 1
        return is_alone and status["state"] == "ready" and machine.json("runs", status["run_id"])["verb"] == "rollback"

    until(is_back)
    assert (machine.word(headers=headers), machine.status()["probation"]) == ("old", None)


@pytest.mark.parametrize(("name", "door"), [("a", 0), ("b", 0), pytest.param("a", 1, marks=needs_haproxy)])
def test_a_change_that_fails_its_clients_is_rolled_back_with_a_page_and_an_incident(machine, change, name, door):
    with Pager() as pager:
        shared = (f"LAUNCH_NOTIFY={pager.url}", f"LAUNCH_DOOR={door}")
        change(*shared, "FAKE_WORD=old")
        change(*shared, *BAD, name=name)
        assert send(machine, 9) == {400}
        probation = until(lambda: (found := machine.status(name)["probation"])["errors"] == 9 and found)
        assert probation["requests"] == 9 and "9 of 9 requests have failed" in machine.launch("status").stdout
        send(machine, 1)
        comes_back(machine)
        until(lambda: "was rolled back" in pager.told())
    assert "10 of 10 requests of its clients failed" in pager.heard[0]["message"]
    account = machine.launch("incident", name).stdout
    assert "rolled back: 10 of 10 requests" in account.partition("## First cause")[2]
    assert "FAKE_CLIENTS" in account and "failed 10 of this run's 10 requests" in account


def test_two_crashes_roll_it_back_and_a_rotated_key_stays(machine, change):
    change("FAKE_WORD=old", "API_KEY=the-first-key")
    change("FAKE_WORD=new", "API_KEY=the-second-key")
    assert send(machine, 15, headers={"Authorization": "Bearer the-first-key"}) == {401}
    os.kill(machine.pid(), signal.SIGKILL)
    assert machine.reaches("ready", restarts=1)["probation"]["errors"] == 0
    os.kill(machine.pid(), signal.SIGKILL)
    comes_back(machine, {"Authorization": "Bearer the-second-key"})


def test_a_mitigation_is_not_rolled_back_for_the_errors_that_were_there(machine, change):
    change("FAKE_WORD=old", "LAUNCH_HEALTH_INTERVAL=1h")
    send(machine, 12, model="unknown")
    send(machine, 8)
    change("FAKE_WORD=new")
    send(machine, 5)
    send(machine, 15, model="unknown")
    machine.reaches("degraded")
    machine.launch("ensure", code=1)
    assert machine.word() == "new" and machine.status()["probation"]["errors"] == 15


@pytest.mark.parametrize("ending", ["restart", "hold", "LAUNCH_PROBATION=0", "LAUNCH_PROBATION=1"])
def test_after_its_probation_a_failing_run_is_only_degraded(machine, change, ending):
    change("FAKE_WORD=old")
    change(*BAD, ending * ("=" in ending))
    for command in {"restart": ["restart"], "hold": ["hold", "release"]}.get(ending, ()):
        machine.launch(command)
    run_id = until(lambda: (status := machine.status())["probation"] is None and status["run_id"])
    send(machine, 12)
    status = machine.reaches("degraded")
    assert (status["health"]["error_share"], status["serving"]) == (1, True)
    assert 'launch_error_share{name="a"} 1' in machine.launch("status", "--prometheus").stdout
    assert "most of its clients" in machine.launch("incident").stdout
    machine.launch("ensure", code=1)
    assert machine.status()["run_id"] == run_id
    machine.knobs(clients=0)
    send(machine, 13)
    machine.reaches("ready")


def test_it_stays_if_the_predecessor_cannot_come_back(machine, change):
    machine.gpus({}, {})
    with Pager() as pager:
        change("FAKE_WORD=old", "LAUNCH_GPUS=0")
        change(*BAD, "LAUNCH_GPUS=1", f"LAUNCH_NOTIFY={pager.url}")
        machine.config("other", "LAUNCH_GPUS=0")
        machine.launch("other")  # The probation has reserved nothing.
        engine = machine.pid()
        send(machine, 10)
        until(lambda: "could not be rolled back" in pager.told())
    assert (machine.pid(), machine.status()["probation"]) == (engine, None)


def test_rollback_passes_over_what_was_refused_or_rolled_back(machine, change):
    change("FAKE_WORD=oldest")
    change("FAKE_WORD=old")
    change(*BAD)
    send(machine, 10)
    comes_back(machine)
    change("FAKE_WORD=unwanted")
    machine.launch("rollback")
    assert machine.word() == "old"
    said = machine.launch("rollback").stderr
    assert (machine.word(), said.count("it was rolled back")) == ("oldest", 2)
    assert "No earlier good Plan" in machine.launch("rollback", code=1).stderr


def test_rollback_passes_over_a_forced_change_that_failed_its_clients(machine, change):
    change("FAKE_WORD=old")
    change(*BAD, options=["--no-verify"])
    send(machine, 10)
    change("FAKE_WORD=mended")
    assert "it failed most of its clients" in machine.launch("rollback").stderr
    assert machine.word() == "old"


def test_pruning_spares_what_a_probation_would_return_to(machine, change):
    change("FAKE_WORD=old", "FAKE_CLIENTS=400", options=("--no-verify",))
    before = machine.status()["run_id"]
    send(machine, 12)
    until(lambda: machine.status()["state"] == "degraded")
    change("FAKE_WORD=new")
    assert machine.status()["probation"]
    machine.launch("runs", "--prune", "--keep", "1")
    assert machine.json("runs", before)["run_id"] == before
