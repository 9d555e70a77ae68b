"""On a real NVIDIA GPU, around a PyTorch process that holds its memory. Skipped without either."""

import importlib.util
import os
import signal
import subprocess
import sys

import pytest
from harness import STANDIN, is_alive, until

from launcher.host import gpus

pytestmark = [
    pytest.mark.skipif(not (importlib.util.find_spec("torch") and gpus.discover()), reason="needs a GPU and PyTorch"),
    pytest.mark.xdist_group("card"),
]
CORE = STANDIN / "torch_core.py"


@pytest.fixture
def card(machine):
    machine.env |= {name: os.environ.get(name) for name in ("LD_LIBRARY_PATH", "PYTHONPATH")}
    machine.config("a", f"FAKE_CORE={CORE}", "LAUNCH_GPUS=0", "LAUNCH_HEALTH_TIMEOUT=20")
    until(lambda: not machine.json("gpus")[0]["pids"])
    return machine.json("gpus")[0]


def hold_memory(machine):
    holder = machine.begin(CORE, command=(sys.executable,), stdin=subprocess.PIPE)
    print(file=holder.stdin, flush=True)
    assert holder.stdout.readline().startswith("GPU-")
    return holder


def test_discovery_agrees_with_nvidia_smi(card):
    query = ["nvidia-smi", "-i", "0", "--query-gpu=uuid,name,memory.free", "--format=csv,noheader,nounits"]
    uuid, name, free = subprocess.check_output(query, text=True).strip().split(", ")
    assert (card["uuid"], card["name"]) == (uuid, name)
    assert card["free"] / 2**20 == pytest.approx(int(free), abs=64)
    assert card["free"] == pytest.approx(card["total"], rel=0.005)


@pytest.mark.parametrize("by", ["index", "uuid"])
def test_pinning_and_cpu_affinity(machine, card, by):
    machine.launch("a", "--gpus", card[by])
    assert machine.word() == card["uuid"]
    assert card["cpus"]
    assert os.sched_getaffinity(machine.pid("core")) == set(card["cpus"]) & os.sched_getaffinity(0)
    until(lambda: machine.status()["health"]["gpu_memory"][0]["used"] > card["total"] * 0.3)


def test_explicit_cpus_and_no_gpu(machine, card):
    machine.launch("a", "--set", f"LAUNCH_CPUS={card['cpus'][-1]}")
    assert os.sched_getaffinity(machine.pid("core")) == {card["cpus"][-1]}
    machine.launch("stop")
    assert "No CUDA GPUs" in machine.launch("a", "--gpus", "none", code=1).stderr


def test_a_busy_card_is_refused_and_its_owner_spared(machine, card):
    with hold_memory(machine) as holder:
        assert f"is in use by pid {holder.pid} (" in machine.launch("a", "--replace", code=75).stderr
        assert holder.poll() is None
        holder.kill()


def test_a_lease_between_two_launches(machine, card):
    launches = {name: machine.begin("a", "--name", name) for name in ("one", "two")}
    errors = {launch.communicate()[1]: launch.returncode for launch in launches.values()}
    assert sorted(errors.values()) == [0, 75]
    assert "GPU 0 is held by" in max(errors, key=errors.get)
    machine.launch("a", "--replace")
    assert [row["name"] for row in machine.json("status")] == ["a"]


def test_a_restart_waits_for_the_memory(machine, card):
    machine.launch("a")
    with hold_memory(machine) as holder:
        machine.launch("restart", "--no-wait")
        until(lambda: f"in use by pid {holder.pid}" in machine.status()["phase"])
        assert machine.pid() is None
        holder.kill()
    machine.reaches("ready", restarts=1, timeout=90)


def test_an_orphan_that_holds_memory_is_cleared(machine, card):
    machine.launch("a")
    orphan = machine.pid("core")
    for pid in (machine.pid("supervisor"), machine.pid()):
        os.kill(pid, signal.SIGKILL)
    assert machine.json("gpus")[0]["pids"] == [orphan]
    machine.launch("a", "--name", "b", code=75)
    machine.launch("ensure", "a")
    machine.reaches("ready", restarts=1, timeout=90)
    assert not is_alive(orphan)
    machine.launch("stop")
    until(lambda: machine.json("gpus")[0]["free"] == pytest.approx(card["free"], rel=0.005))


def test_a_sweep_records_telemetry(machine, card):
    machine.sweep("a")
    metrics = machine.json("sweep", "s", code=0)["cells"][0]["metrics"]
    print(card["name"], metrics)
    assert metrics["gpu_memory_bytes"] > card["total"] * 0.3
    assert metrics["sm_clock_mhz"] > 500
    assert 0 < metrics["joules_per_token"] < 100
    assert metrics["power_watts"] > 50
