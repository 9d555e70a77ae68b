"""Operations behind a door, through the real command."""

import json
import os
import re
import shutil
import signal

import pytest
from door_parts import certificate, connect, needs_haproxy, read, send
from door_stories import CUT, Load, configure, engine_pid, play
from fake_nodes import FakeNodes
from harness import REPO, command_line, free_port, is_alive, until

TOKENS = "generation_tokens_total"
pytestmark = [needs_haproxy, pytest.mark.timeout(600)]


@pytest.mark.parametrize(
    ("seed", "steps"),
    [
        (2, ("restart", "bad_reload", "crash", "fatal_request", "lose_keeper", "reload", "rollback", "lose_haproxy")),
        (
            4,
            (
                "scale",
                "lose_core",
                "bad_requests",
                "restart_now",
                "replace",
                "lose_supervisor",
                "freeze",
                "bad_reload",
                "reboot",
            ),
        ),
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


def port_of(row):
    return int(row["url"].rpartition(":")[2])


def two_replicas(machine, *lines):
    configure(machine, "a", "LAUNCH_DOOR=", "LAUNCH_REPLICAS=2", "LAUNCH_HEALTH_INTERVAL=0.3", *lines)
    machine.launch("a")
    return machine.status()


def become(replica, **model):
    read(send(connect(port_of(replica)), "/become", **model))


def pids_met(status):
    return {json.loads(read(send(connect(port_of(status)))).content)["pid"] for _ in range(6)}


def test_a_name_keeps_its_door_until_it_is_told_otherwise(machine):
    status = two_replicas(machine, port := f"PORT={free_port()}")
    configure(machine, "a", "LAUNCH_DOOR=", "LAUNCH_HEALTH_INTERVAL=0.3", port)
    with Load(port_of(status)) as load:
        assert "keeps the door" in machine.launch("a", "--replace").stderr
        assert machine.status()["probation"] is None
        assert [engine_pid(replica) for replica in machine.status()["replicas"]] == [engine_pid(status["replicas"][0])]
        machine.launch("restart", "--reload")
        assert not load.take()
    assert "unchanged" in machine.launch("a").stdout and "No differences" in machine.launch("diff", "a").stdout
    machine.launch("a", "--replace", "--set", "LAUNCH_DOOR=0")
    assert "door" not in machine.status()
    machine.launch("a", "--replace", "--set", "LAUNCH_DOOR=1")
    machine.launch("stop")
    machine.launch("a")
    assert "door" not in machine.status()


def test_status_and_metrics_give_each_replicas_share_and_cache_hits(machine):
    status = two_replicas(machine)
    for prompt in ("one " * 500, *["two " * 500] * 3):
        read(send(connect(port_of(status)), prompt=prompt))

    assert sorted(row["share"] for row in machine.status()["replicas"]) == [0.25, 0.75]

    def best_hit_rate():
        """Requests that come during the supervisor's own sample stay out of the rate, so they keep coming."""
        read(send(connect(port_of(status)), prompt="two " * 500))
        return max(row["health"]["cache_hit_rate"] or 0 for row in machine.status()["replicas"])

    until(lambda: best_hit_rate() > 0.6)
    assert re.search(r"traffic +\d+% of requests, \d+% of prompt tokens cached", machine.launch("status").stdout)
    metrics = machine.launch("status", "--prometheus").stdout
    assert "launch_replica_request_share{" in metrics and "launch_prefix_cache_hit_rate{" in metrics


def test_a_slow_replica_is_avoided_and_named_until_it_recovers(machine):
    status = two_replicas(machine, "FAKE_STEP=0", "FAKE_FIRST=0")
    sound, slow = status["replicas"]
    become(slow, step=0.15)
    assert (
        "replica 1 is degraded: the door avoids it: it is over 3 times slower" in machine.reaches("degraded")["reason"]
    )
    assert pids_met(status) == {engine_pid(sound)}
    become(slow, step=0)
    machine.reaches("ready", restarts=0)
    assert len(pids_met(status)) == 2


def test_garbage_is_restarted_while_a_sound_replica_serves_but_never_the_last(machine):
    status = two_replicas(machine)
    sound, spoilt = status["replicas"]
    machine.launch("hold")
    become(spoilt, word="!")
    machine.reaches("degraded")
    until(lambda: pids_met(status) == {engine_pid(sound)})
    become(sound, word="!")
    until(lambda: len(pids_met(status)) == 2)

    def let_checks_pass():
        tokens = machine.fetch(facts := f"{spoilt['url']}/facts").json()[TOKENS]
        until(lambda: machine.fetch(facts).json()[TOKENS] > tokens + 30)

    let_checks_pass()  # A supervisor hears of its sibling a moment after the door.
    machine.launch("release")
    let_checks_pass()
    assert machine.status()["restarts"] == 0
    become(sound, word="token")
    after = machine.reaches("ready", restarts=1)["replicas"]
    assert engine_pid(after[0]) == engine_pid(sound) and not is_alive(engine_pid(spoilt))


def test_a_fatal_call_with_its_retries_leaves_the_run_ready(machine):
    configure(machine, "a")
    machine.launch("a")
    assert [machine.post(kills=True).status_code for _ in range(3)] == [502] * 3
    assert machine.reaches("ready", crashes=3) and machine.word() == "token"


def test_a_door_from_another_version_is_replaced_without_failing_a_request(machine):
    shutil.copytree(REPO / "launcher", older := machine.folder / "older/launcher")
    (older / "door/lua/common.lua").write_text(f"-- Older.\n{(older / 'door/lua/common.lua').read_text()}")
    configure(machine, "a")
    machine.launch("a", env={"PYTHONPATH": str(older.parent)})
    before = machine.status()
    with Load(port_of(before), long_tokens=50) as load:
        machine.launch("ensure")
        assert not load.take()
    assert machine.status()["door"]["pid"] != before["door"]["pid"]
    assert machine.pid() == engine_pid(before["replicas"][0])


def test_a_replica_whose_requests_queue_is_not_taken_for_slow(machine):
    machine.config("a", "LAUNCH_REPLICAS=2")
    machine.launch("a")
    path = machine.state / "runs" / machine.status()["run_id"] / "status.json"
    until(lambda: len(json.loads(path.read_text())["sample_seconds"]) == 3)
    machine.knobs(gauges='{"num_requests_waiting": 5}')
    until(lambda: not json.loads(path.read_text())["sample_seconds"])
