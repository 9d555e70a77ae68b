"""Troubles that /health does not show, and that on-call must see all the same."""

import json
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from door_parts import connect, needs_haproxy, send
from door_stories import configure
from harness import free_port, until
from pager import Pager

GIB = 2**30


def metrics(machine):
    lines = machine.launch("status", "--prometheus", code=None).stdout.splitlines()
    return {name: float(value) for name, value in (line.rsplit(maxsplit=1) for line in lines if line[0] != "#")}


@needs_haproxy
def test_the_death_of_haproxy_is_in_a_page_status_runs_and_incident(machine):
    with Pager() as pager:
        configure(machine, "a", f"PORT={(port := free_port())}", "LAUNCH_REPLICAS=2", f"LAUNCH_NOTIFY={pager.url}")
        machine.launch("a")
        stream = send(connect(port), stream=True, max_tokens=10**5).getresponse()
        os.kill(machine.status()["door"]["pid"], signal.SIGKILL)
        until(lambda: pager.heard and "HAProxy died" in machine.launch("status").stdout, 15)
        stream.close()
        until(lambda: machine.launch("runs").stdout.count("its door died") == 2)
        assert "HAProxy died" in machine.launch("runs", "a").stdout
        account = machine.launch("incident").stdout
        assert "HAProxy died" in account.partition("## First cause")[2]
        assert "**Failed requests:** 1 at the door" in account and "not yet" not in account
        machine.launch("restart")
        assert not machine.status()["warnings"]
        machine.launch("stop")
    assert pager.told() == ["lost the connections at its door"]


def test_requests_that_wait_while_none_begins_degrade_the_run(machine):
    machine.config("a", "LAUNCH_STABLE_AFTER=2")
    machine.launch("a")
    url = machine.status()["url"]
    with ThreadPoolExecutor() as pool:
        pool.submit(machine.post, url=url, max_tokens=10**5, pause=0.02)
        try:
            machine.knobs(gauges=json.dumps({"num_requests_waiting": 14}))
            status = machine.reaches("degraded", timeout=15)
            assert ("none has begun" in status["reason"], status["serving"]) == (True, True)
            until(lambda: machine.word(url=url) and machine.status()["state"] == "ready")
            assert machine.status()["restarts"] == 0
        finally:
            machine.launch("stop", "--now")


def test_growing_host_memory_is_in_status_the_metrics_and_the_incident(machine):
    machine.config()
    machine.launch("a")
    until(lambda: machine.status()["host_memory"])
    machine.post("/allocate", size=GIB // 4)
    until(lambda: (figures := machine.status()["host_memory"])["used"] > figures["at_start"] + GIB // 5)
    assert re.search(r"memory +0\.3 GiB in use \(0\.0 GiB at the start\)", machine.launch("status").stdout)
    assert metrics(machine)['launch_host_memory_used_bytes{name="a"}'] > GIB // 4
    os.kill(machine.pid(), signal.SIGKILL)
    machine.reaches("ready", restarts=1)
    assert "before the failure  0.3 GiB in use" in machine.launch("incident").stdout


@pytest.mark.parametrize(
    ("line", "folder", "files"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current", "")),
        ("0::/outside/the/container", ".", ("memory.max", "memory.current", "")),
        ("4:cpu,memory:/job/step", "memory/job", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")),
    ],
)
def test_the_floor_goes_by_the_limit_of_a_control_group(composed, machine, monkeypatch, line, folder, files):
    from launcher.host import memory
    from launcher.plan.machine import memory_shortage

    limit, usage, prefix = files
    machine.write("proc/self/cgroup", f"{line}\n")
    machine.write("cgroup/job/step/memory.max", "max\n")
    machine.write(f"cgroup/{folder}/{limit}", f"{GIB}\n")
    machine.write(f"cgroup/{folder}/{usage}", f"{GIB}\n")
    machine.write(
        f"cgroup/{folder}/memory.stat", f"anon 1\n{prefix}active_file {GIB // 4}\n{prefix}inactive_file {GIB // 4}\n"
    )
    monkeypatch.setattr(memory, "_PROC", machine.root / "proc")
    monkeypatch.setattr(memory, "_CGROUPS", machine.root / "cgroup")
    assert memory_shortage(composed("LAUNCH_MIN_FREE_RAM=600MiB").plan).startswith("only 0.5 GiB")


@pytest.mark.parametrize(
    ("available", "limit", "is_low"), [(1, 16, True), (2, 16, False), (3, 512, True), (9, 512, False)]
)
def test_memory_is_low_under_both_a_tenth_and_four_gibibytes(available, limit, is_low):
    from launcher.state.status import HostMemory
    from launcher.supervise.health.memory_watch import _warning

    assert ("nearly used up" in _warning(HostMemory(GIB, GIB, available * GIB, limit * GIB))) == is_low


def test_the_metrics_tell_a_planned_restart_from_a_crash(machine):
    machine.config()
    machine.launch("a")
    crashes = f'launch_crashes_total{{name="a",run="{machine.status()["run_id"]}"}}'
    for count, restart in enumerate(
        (lambda: machine.launch("restart", "--no-wait"), lambda: os.kill(machine.pid(), 9))
    ):
        machine.knobs(delay=600)
        restart()
        until(lambda: machine.status()["phase"] == "configuring")
        found = metrics(machine)
        assert (found['launch_planned{name="a"}'], found[crashes]) == (1 - count, count)
        machine.knobs()
        machine.launch("restart", "--now")


def test_an_incident_shows_a_traceback_once(machine):
    traceback = [
        "Traceback (most recent call last):",
        '  File "worker.py", line 1, in step',
        "    fail()",
        "KeyError: 7",
    ]
    of_ranks = [f"(Worker_TP{rank} pid={rank + 10}) {line}" for line in traceback for rank in range(4)]
    machine.config()
    machine.knobs(says="\n".join(of_ranks * 2), fails="it is over")
    machine.launch("a", code=1)
    cause = machine.launch("incident", "a").stdout.partition("From the log")[2]
    assert [cause.count(line) for line in traceback] == [1, 1, 1, 1]


def test_since_reads_a_containers_times_as_utc(monkeypatch):
    from datetime import UTC

    from launcher.oncall import log_reading

    with monkeypatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        line = time.strftime("INFO %m-%d %H:%M:%S just now", time.gmtime())
        kept = log_reading.choose([line], since=time.time() - 600, zone=UTC)
    time.tzset()
    assert list(kept) == [line]
