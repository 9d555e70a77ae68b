"""Over a real sshd, with the stand-in engine."""

import os
import signal

import psutil
from harness import free_port, is_alive, until

RUN = "a-nodes"
AWKWARD = 'a\'b "c" $HOME `x` \\ é\n%'


def test_ranks_get_their_values_byte_for_byte_and_restart_as_one(machine, nodes):
    hook = "LAUNCH_BEFORE_START=touch ${LAUNCH_RUN_DIR}/before"
    machine.config("a", hook, "LAUNCH_NODE_1_ENV_NCCL_IB_GID_INDEX=3", "API_KEY=hunter2-key", "FAKE_SAYS=${API_KEY}")
    machine.launch(RUN, "--set", f"ODD={AWKWARD}", "--set", f"CHAT_TEMPLATE={AWKWARD}")
    head, worker = (psutil.Process(machine.pid(rank, RUN)) for rank in ("engine", "rank1"))
    assert "--nnodes 2 --node-rank 1 --master-addr 127.0.0.1 --headless" in " ".join(worker.cmdline())
    assert (worker.environ()["ODD"], AWKWARD in head.cmdline()) == (AWKWARD, True)
    assert [rank.environ().get("NCCL_IB_GID_INDEX") for rank in (head, worker)] == [None, "3"]
    assert len(list(machine.state.glob("node/runs/*/before"))) == 2
    assert machine.post(name=RUN, max_tokens=1).status_code == 401
    worker.kill()
    machine.reaches("ready", RUN, restarts=1)
    assert not is_alive(head.pid)
    assert "rank1 on node1: was killed" in machine.launch("runs", RUN).stdout
    assert "rank1 | Resolved architecture" in machine.launch("logs").stdout
    machine.launch("restart")
    assert not any("hunter2" in line for line in machine.command_lines())
    machine.launch("stop")
    assert not any(b"hunter2" in path.read_bytes() for path in machine.state.rglob("*") if path.is_file())


def test_a_dropped_connection_or_a_dead_supervisor_spares_the_engine(machine, nodes):
    machine.config()
    machine.launch(RUN)
    engine = machine.pid(name=RUN)
    nodes["node0"].stop()
    assert "node node0 is unreachable" in machine.reaches("degraded", RUN)["reason"]
    nodes["node0"].start()
    machine.reaches("ready", RUN, restarts=0)
    os.kill(machine.pid("supervisor", RUN), signal.SIGKILL)
    machine.launch("ensure", RUN)
    assert machine.pid(name=RUN) == engine
    assert machine.post(name=RUN, max_tokens=1).status_code == 200


def test_a_hold_reaches_a_frozen_engine_on_its_node(machine, nodes):
    machine.config("a", "LAUNCH_HEALTH_TIMEOUT=2", "LAUNCH_HEALTH_FAILURES=2")
    machine.launch(RUN)
    machine.launch("hold")
    engine = machine.pid(name=RUN)
    os.kill(machine.pid("core", RUN), signal.SIGSTOP)
    until(lambda: "no token in 3 of 2 probes" in machine.status(RUN)["reason"])
    assert is_alive(engine)
    machine.launch("release")
    machine.reaches("ready", RUN, restarts=1)
    assert "restarting: engine on node0: the engine gave no token" in machine.launch("runs", RUN).stdout
    assert len(list(machine.state.glob("node/runs/*-engine/evidence/*"))) == 1


def test_what_differs_on_a_node_is_told_before_the_start_and_recorded(machine, nodes):
    for rank in "01":
        machine.write(f"packages{rank}/vllm/__init__.py", "")
    paths = (f"LAUNCH_NODE_{rank}_ENV_PYTHONPATH={machine.root}/packages{rank}" for rank in "01")
    machine.config("a", *paths)
    assert "warning: node" not in machine.launch(RUN).stderr
    machine.write("packages1/vllm/__init__.py", "# edited by hand")
    odd = (RUN, "--set", "LAUNCH_NODE_1_ENV_GLOO_SOCKET_IFNAME=absent0")
    for command in (("doctor", *odd), (*odd, "--dry-run"), (*odd, "--replace")):
        said = machine.launch(*command).stderr
        assert "node node1: GLOO_SOCKET_IFNAME=absent0 does not match" in said
        assert "node node1: Its vLLM files differ from rank 0's" in said
    changed = machine.json("diff", *(run["run_id"] for run in machine.json("runs")))
    assert [row["name"] for row in changed if row["section"] == "machine"] == ["rank1: engine"]
    assert any("files differ" in warning for warning in machine.json("runs", RUN)["warnings"])


def test_ensure_brings_all_ranks_back_after_a_reboot(machine, nodes):
    machine.config("a", f"PORT={free_port()}")
    machine.launch(RUN)
    machine.power_cut()
    machine.launch("ensure", RUN)
    assert machine.post(name=RUN, max_tokens=1).status_code == 200


def test_an_unreachable_node_is_checked_first_and_cleaned_when_it_returns(machine, nodes):
    machine.config("a", f"PORT={free_port()}")
    machine.launch(RUN)
    engine, worker = machine.pid(name=RUN), machine.pid("rank1", RUN)
    nodes["node1"].stop()
    for command in (("restart",), (RUN, "--set", "SEED=1", "--replace")):
        assert "node node1 is unreachable" in machine.launch(*command, code=75).stderr
    assert is_alive(engine)
    assert "cleaned up when the node returns" in machine.launch("stop", code=75).stderr
    assert (is_alive(engine), is_alive(worker)) == (False, True)
    nodes["node1"].start()
    until(lambda: not machine.processes())


def test_an_abandoned_part_never_blocks_the_next_start(machine, nodes):
    machine.config("a", f"PORT={free_port()}")
    machine.launch(RUN)
    old = machine.pid(name=RUN)
    nodes["node0"].stop()
    machine.launch("stop", "--abandon")
    nodes["node0"].start()
    machine.launch(RUN)
    assert not is_alive(old)


def test_a_failed_candidate_on_nodes_is_rolled_back(machine, nodes):
    machine.config("a", f"PORT={free_port()}")
    machine.launch(RUN)
    error = machine.launch(RUN, "--replace", "--set", "LAUNCH_NODE_1_ENV_FAKE_FAILS=ValueError: no link", code=1).stderr
    assert "rank1 on node1: exited with code 1: ValueError: no link" in error
    assert machine.status(RUN)["state"] == "ready"


def test_a_service_on_another_host_restarts_alone(machine, nodes):
    service = "SERVICE_DRAFTER_CMD=sh -c 'echo worker ready in 1s; exec sleep 600'"
    placed = ("LAUNCH_USE=ssh", "SERVICE_DRAFTER_NODE=node1", "SERVICE_DRAFTER_READY=log:worker ready")
    machine.config("a", service, *placed, "LAUNCH_HEALTH_TIMEOUT=2")
    machine.launch("a")
    engine = machine.pid()
    os.kill(machine.pid("drafter"), signal.SIGKILL)
    until(lambda: machine.story()[2:] == ["degraded", "ready"])
    os.kill(machine.pid("drafter"), signal.SIGSTOP)
    until(lambda: machine.story()[2:] == ["degraded", "ready"] * 2)
    assert machine.pid() == engine


def test_overlays_are_copied_and_a_sweep_runs(machine, nodes):
    packages = machine.write("site-packages/vllm/__init__.py", "").parent.parent
    machine.write("site-packages/vllm/words.py", "WORD = 'stock'\n")
    machine.write("words.py", "WORD = 'patched'\n")
    machine.config("a", f"PYTHONPATH={packages}", "LAUNCH_OVERLAYS=words.py=vllm/words.py")
    machine.launch(RUN)
    assert machine.word(RUN) == "patched"
    assert [path.name for path in machine.state.glob("node/overlays/*/vllm/*")] == ["words.py"]
    machine.sweep(RUN)
    assert machine.json("sweep", "s", "--replace", code=0)["cells"][0]["ok"]
    assert machine.status(RUN)["state"] == "ready"
