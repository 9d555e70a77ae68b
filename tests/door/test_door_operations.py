"""Operations behind a door, through the real command."""

import os
import signal

import pytest
from door_parts import certificate, connect, needs_haproxy, read, send
from door_stories import CUT, Load, configure, engine_pid, play
from fake_nodes import FakeNodes
from harness import command_line, free_port, is_alive, until

pytestmark = [needs_haproxy, pytest.mark.timeout(600)]


@pytest.mark.parametrize(
    ("seed", "steps"),
    [
        (2, ("restart", "bad_reload", "crash", "lose_keeper", "reload", "rollback", "lose_haproxy")),
        (4, ("scale", "lose_core", "replace", "lose_supervisor", "freeze", "bad_reload", "reboot")),
    ],
)
@pytest.mark.slow
def test_changes_and_faults_under_load(machine, seed, steps):
    assert play(machine, seed, steps) > 8 * len(steps)


def test_without_room_requests_wait_and_the_record_counts_them(machine):
    machine.gpus({})
    configure(machine, "a", f"PORT={(port := free_port())}", "FAKE_DELAY=1", "API_KEY=hunter2-key")
    machine.launch("a")
    with Load(port, {"Authorization": "Bearer hunter2-key"}) as load:
        assert not load.take()
        machine.launch("restart")
        assert not load.take()
        after_restart = machine.json("runs", "a")["requests"]
        os.kill(machine.pid(), signal.SIGKILL)
        machine.reaches("ready", restarts=1)
        lost = load.take()
    assert (after_restart["waited"], after_restart["failed"]) == (4, 0)
    assert after_restart["waited_seconds"] > after_restart["longest_wait"] > 0.5
    after_crash = machine.json("runs", "a")["requests"]
    assert (set(lost) <= {CUT}, after_crash["waited"], after_crash["failed"]) == (True, 4, lost[CUT])
    assert read(send(connect(port), "/invocations")).status == 401


def test_with_room_the_successor_serves_while_the_old_engine_drains(machine):
    machine.gpus({}, {})
    files = certificate(machine.folder)
    configure(machine, "a", f"PORT={(port := free_port())}")
    machine.launch("a", "--set", f"SSL_CERTFILE={files[0]}", "--set", f"SSL_KEYFILE={files[1]}")
    old, link = machine.pid(), send(connect(port, tls=True), stream=True, max_tokens=10**5)
    stream, restart = link.getresponse(), machine.begin("restart")
    until(lambda: "draining (1 requests)" in machine.status()["phase"], 60)
    assert machine.post(max_tokens=1).json()["pid"] != old and is_alive(old)
    stream.close()
    link.close()
    assert (restart.wait(), is_alive(old), machine.json("runs", "a")["requests"]["waited"]) == (0, False, 0)


def test_a_hold_turns_waiting_into_a_quick_503_and_a_dead_door_comes_back(machine):
    configure(machine, "a")
    machine.launch("a")
    engine = machine.pid()

    def kill_the_door():
        haproxy = machine.status()["door"]["pid"]
        next(process for process in machine.processes() if "launcher.door.main" in command_line(process)).kill()
        os.kill(haproxy, signal.SIGKILL)
        until(lambda: machine.status()["door"]["pid"] not in (None, haproxy))

    kill_the_door()
    assert (machine.word(), machine.pid()) == ("token", engine)
    assert "lease:" not in machine.launch("status").stdout
    machine.launch("hold")
    os.kill(engine, signal.SIGKILL)
    assert machine.post(max_tokens=1).status_code == 503
    kill_the_door()
    assert machine.post(max_tokens=1).status_code == 503
    machine.launch("release")
    assert machine.word() == "token"


@pytest.mark.slow
def test_replicas_on_nodes(machine):
    FakeNodes(machine)
    port = free_port()
    configure(machine, "a", "LAUNCH_USE=ssh", "LAUNCH_NODES=node0 node1", "LAUNCH_REPLICAS=2", f"PORT={port}")
    machine.launch("a")
    replicas = machine.status()["replicas"]
    assert [replica["processes"][0]["node"] for replica in replicas] == ["node0", "node1"]
    with Load(port) as load:
        os.kill(engine_pid(replicas[0]), signal.SIGKILL)
        machine.reaches("ready", restarts=1, timeout=120)
        assert set(load.take()) <= {CUT} and is_alive(engine_pid(replicas[1]))
        machine.launch("restart")
        assert not load.take() and not is_alive(engine_pid(replicas[1]))
