"""Nodes behind the stand-in ssh."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from fake_nodes import FakeNodes
from harness import ROUTER, free_port, is_alive, until

RUN = "a-nodes"


@pytest.fixture
def nodes(machine):
    return FakeNodes(machine)


def test_the_reply_that_tells_of_a_dead_engine_is_cut_short(machine, nodes):
    machine.config()
    machine.launch(RUN)
    engine, worker = machine.pid(name=RUN), machine.pid("rank1", RUN)
    was_cut = nodes.cut_reply("node0", saying='"failing": true')
    os.kill(engine, signal.SIGKILL)
    machine.reaches("ready", RUN, restarts=1)
    assert was_cut()
    assert not is_alive(worker)
    events = machine.json("runs", RUN)["events"]
    assert [event["cause"] for event in events if event.get("state") == "restarting"] == ["killed"]


def test_a_broken_link_spares_the_engine_and_a_cut_check_may_pass(machine, nodes):
    machine.config()
    nodes.cut_reply("node1", saying='"build"')
    assert "node node1 is unreachable: the connection broke" in machine.launch(RUN, code=75).stderr
    machine.launch(RUN)
    engine = machine.pid(name=RUN)
    nodes.disconnect("node0")
    assert "node node0 is unreachable" in machine.reaches("degraded", RUN)["reason"]
    nodes.connect("node0")
    machine.reaches("ready", RUN, restarts=0)
    assert machine.pid(name=RUN) == engine


def test_a_rollback_does_not_take_the_same_port_of_another_node_for_its_own(machine, nodes):
    port = f"PORT={free_port()}"
    machine.config("other", "LAUNCH_USE=ssh", "LAUNCH_NODES=node1", port)
    machine.launch("other")
    machine.launch("stop", "other")
    machine.config("a", "LAUNCH_USE=ssh", "LAUNCH_NODES=node0", port)
    machine.launch("a")
    assert "No earlier good Plan" in machine.launch("rollback", "a", code=1).stderr
    assert [(row["name"], row["state"]) for row in machine.json("status")] == [("a", "ready")]


@pytest.mark.parametrize("nodes_forget", [False, True])
@pytest.mark.slow
def test_one_ensure_is_enough_after_all_nodes_went_down_in_a_first_start(machine, nodes, nodes_forget):
    machine.config("a", f"PORT={free_port()}")
    machine.knobs(delay=99)
    machine.launch(RUN, "--no-wait")
    (saved,) = machine.state.glob("runs/*/status.json")
    until(lambda: [bool(entry["pid"]) for entry in json.loads(saved.read_text())["processes"]] == [True, True])
    machine.power_cut()
    machine.knobs()
    if nodes_forget:
        shutil.rmtree(machine.state / "node")
    machine.launch("ensure", RUN)
    assert machine.post(name=RUN, max_tokens=1).status_code == 200
    assert json.loads(saved.read_text())["cause"] == "lost"


@pytest.mark.parametrize("hosts", ["node0 node1", "node1 node1"])
def test_roles_on_nodes_come_back_alone_and_drain(machine, nodes, hosts):
    machine.config("a", "LAUNCH_ROLES='prefill=1 decode=1'", f"LAUNCH_ROUTER_CMD={ROUTER}")
    machine.launch(RUN, "--set", f"LAUNCH_NODES={hosts}", "--set", "TENSOR_PARALLEL_SIZE=")
    assert [entry.get("node") for entry in machine.status(RUN)["processes"]] == [*hosts.split(), None]
    decode = machine.pid("decode", RUN)
    os.kill(machine.pid("prefill", RUN), signal.SIGKILL)
    url = machine.reaches("ready", RUN, restarts=1)["url"]
    assert machine.pid("decode", RUN) == decode
    with ThreadPoolExecutor() as clients:
        reply = clients.submit(machine.post, url=url, max_tokens=3, prefill_pause=2)
        until(lambda: machine.status(RUN)["health"]["running"])
        machine.launch("stop")
    assert reply.result().status_code == 200
