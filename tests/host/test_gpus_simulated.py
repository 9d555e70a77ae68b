"""Several GPUs, MIG and GB10, against a simulated NVML."""

import os
import signal

import pytest
from harness import until

CPU = min(os.sched_getaffinity(0))


def pinned(machine, name="a"):
    return machine.facts(name)["env"]["CUDA_VISIBLE_DEVICES"]


@pytest.mark.parametrize(
    ("cards", "expected"),
    [
        ([{"free": 74}, {}, {"free": 75}, {}], "1,3"),
        ([{"switch": 0}, {"switch": 1}, {"switch": 2}, {"switch": 1}], "1,3"),
        ([{"switch": 0}, {"switch": 1}, {"switch": 0, "free": 75}], "0,1"),
        ([{"pids": [1]}, {}, {}], "1,2"),
    ],
)
def test_free_memory_decides_first_and_then_closeness(machine, cards, expected):
    machine.gpus(*cards)
    machine.config("a", "TENSOR_PARALLEL_SIZE=2")
    assert machine.json("a", "--dry-run")["env"]["CUDA_VISIBLE_DEVICES"] == expected


def test_pinning_by_uuid_with_the_cpus_near_it(machine):
    machine.gpus({}, {"cpus": [CPU]}, {})
    machine.config("a", "SERVICE_D_CMD=sleep 600", "SERVICE_D_GPUS=auto")
    machine.launch("a", "--gpus", "GPU-0001")
    facts, record = machine.facts(), machine.json("runs", "a")
    assert (pinned(machine), facts["env"]["CUDA_DEVICE_ORDER"], facts["cpus"]) == ("1", "PCI_BUS_ID", [CPU])
    assert (machine.status()["gpus"], record["driver"]) == ([1], "580.1")
    assert [bool(gpu["held_by"]) for gpu in machine.json("gpus")] == [True, True, False]


def test_the_callers_devices_bound_the_choice(machine):
    machine.gpus({}, {}, {})
    machine.config()
    env = {"CUDA_VISIBLE_DEVICES": "2"}
    assert "within CUDA_VISIBLE_DEVICES=2" in machine.launch("a", "--gpus", "0", env=env, code=2).stderr
    machine.launch("a", env=env)
    assert pinned(machine) == "2"


def test_launches_at_once_never_get_the_same_gpu(machine):
    machine.gpus({}, {}, {})
    machine.config()
    launches = [machine.begin("a", "--name", f"n{number}") for number in range(5)]
    assert sorted(launch.communicate() and launch.returncode for launch in launches) == [0, 0, 0, 75, 75]
    assert sorted(row["gpus"] for row in machine.json("status")) == [[0], [1], [2]]


def test_a_strangers_gpu_is_refused_even_with_replace(machine):
    machine.gpus({"pids": [os.getpid()]})
    machine.config()
    assert f"GPU 0 is in use by pid {os.getpid()} (" in machine.launch("a", "--replace", code=75).stderr


def test_replace_takes_no_more_gpus_than_it_needs(machine):
    machine.gpus({}, {})
    machine.config()
    for name in ("one", "two"):
        machine.launch("a", "--name", name)
    machine.launch("a", "--replace", "--gpus", "0")
    assert sorted((row["name"], row["gpus"]) for row in machine.json("status")) == [("a", [0]), ("two", [1])]


def test_sharing_is_opt_in_has_to_fit_and_starts_one_at_a_time(machine):
    machine.gpus({})
    machine.config("a", "LAUNCH_GPU_SHARE=1", "GPU_MEMORY_UTILIZATION=0.4")
    machine.launch("a", "--no-wait", "--set", "FAKE_DELAY=2")
    machine.reaches("starting", phase="configuring")
    machine.launch("a", "--name", "b")
    first, second = (machine.json("runs", name)["events"] for name in "ab")
    assert second[1]["at"] >= next(event["at"] for event in first if event["event"] == "first token")
    assert "0.4 does not fit" in machine.launch("a", "--name", "c", code=75).stderr
    machine.launch("a", "--name", "c", "--set", "LAUNCH_GPU_SHARE=0", "--set", "GPU_MEMORY_UTILIZATION=0.1", code=75)


def test_a_restart_keeps_its_lease_and_waits_for_memory(machine):
    machine.gpus({})
    machine.config()
    machine.launch("a")
    machine.gpus({"free": 3})
    os.kill(machine.pid(), signal.SIGKILL)
    until(lambda: "has 3.0 GiB free" in machine.status()["phase"])
    assert "held by a" in machine.launch("a", "--name", "b", code=75).stderr
    machine.gpus({})
    machine.reaches("ready", restarts=1)


@pytest.mark.parametrize(
    ("error", "options", "code"), [(12, (), 0), (12, ("--gpus", "0"), 2), (9, (), 75), (9, ("--gpus", "none"), 0)]
)
def test_no_driver(machine, error, options, code):
    machine.gpus(error=error)
    machine.config()
    assert machine.launch("a", *options, code=None).returncode == code


def test_no_gpu_is_spelt_so_that_vllm_on_a_cpu_survives(machine):
    machine.config("a", "LAUNCH_GPUS=none")
    assert machine.json("show", "a")["env"]["CUDA_VISIBLE_DEVICES"] == "-1"


def test_gb10_counts_the_hosts_memory(machine):
    machine.gpus({"name": "NVIDIA GB10"})
    (gpu,) = machine.json("gpus")
    assert (gpu["unified"], gpu["total"]) == (True, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))


def test_mig_slices_go_by_uuid(machine):
    machine.gpus({"slices": [{}, {}]})
    machine.config()
    assert "split by MIG" in machine.launch("a", "--gpus", "0", code=2).stderr
    machine.launch("a")
    machine.launch("a", "--name", "b")
    assert [pinned(machine, name) for name in "ab"] == ["MIG-0-0", "MIG-0-1"]


def test_an_xid_error_degrades(machine):
    machine.gpus({})
    machine.config()
    machine.launch("a")
    machine.gpus({}, xids=[79])
    assert "Xid error 79" in machine.reaches("degraded")["reason"]
