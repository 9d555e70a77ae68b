import json
import os
import signal
import threading
from contextlib import contextmanager

import httpx
import psutil
import pytest
from door_parts import needs_haproxy
from fake_nodes import FakeNodes
from harness import PROXY, is_alive, until
from standbys import events, standby_pid, stored

pytestmark = needs_haproxy
ROOMY = "GPU_MEMORY_UTILIZATION=0.4"
TINY = "GPU_MEMORY_UTILIZATION=0.05"  # a GB10 has the memory of this machine, which other tests use too


def failover(machine, *lines, card=()):
    machine.gpus(dict(card))
    machine.config("a", "LAUNCH_STANDBY=asleep", "LAUNCH_GPUS=0", *lines)


def sleeper(machine, **options):
    return standby_pid(machine, kind="asleep", **options)


def sleepers_facts(machine):
    argv = psutil.Process(sleeper(machine)).cmdline()
    return httpx.get(f"http://127.0.0.1:{argv[argv.index('--port') + 1]}/facts", trust_env=False).json()


@contextmanager
def no_request_fails(machine):
    url, codes, is_over = machine.status()["url"], [], threading.Event()

    def ask():
        while not is_over.wait(0.02):
            codes.append(machine.post(url=url, max_tokens=1).status_code)

    client = threading.Thread(target=ask)
    client.start()
    try:
        until(lambda: codes)
        yield
        before = len(codes)
        until(lambda: len(codes) > before)
    finally:
        is_over.set()
        client.join()
    assert set(codes) == {200}


@pytest.mark.parametrize("fault", ["server killed", "core killed", "core frozen", "restart"])
def test_the_sleeper_takes_over_and_no_request_fails(machine, fault):
    failover(machine, "LAUNCH_HEALTH_TIMEOUT=1", "LAUNCH_EXPECT_LOG=KV cache size", "LAUNCH_DRAIN_TIMEOUT=30")
    machine.launch("a")
    waiting, engine, run_id = sleeper(machine), machine.pid(), machine.status()["run_id"]
    with no_request_fails(machine):
        if fault == "restart":
            machine.launch("restart")
        else:
            victim = machine.pid("engine" if "server" in fault else "core")
            os.kill(victim, signal.SIGSTOP if "frozen" in fault else signal.SIGKILL)
        status = machine.reaches("ready", restarts=1)
    assert (machine.pid(), status["run_id"]) == (waiting, run_id) and not is_alive(engine)
    assert "waking the standby" in status["downtime"]["phases"]


def test_without_room_an_imported_one_stands_in_until_the_next_restart(machine):
    failover(machine)
    machine.launch("a")
    sleeper(machine)
    for restarts in (1, 2):
        os.kill(machine.pid(), signal.SIGKILL)
        machine.reaches("ready", restarts=restarts)
        standby_pid(machine)
    assert [event["kind"] for event in events(machine, "started from a standby")] == ["asleep", "imported"]
    assert "until the next `launch restart`" in machine.launch("status").stdout
    machine.launch("restart")
    assert sleeper(machine) and not machine.status()["warnings"]


def test_with_room_it_is_made_beside_the_engine_and_again_after_use(machine):
    failover(machine, ROOMY, "LAUNCH_WARMUP=2", f"LAUNCH_BEFORE_START=sh -c 'echo >> {machine.folder}/hooks'")
    machine.launch("a")
    engine, first = machine.pid(), sleeper(machine)
    assert engine < first and sleepers_facts(machine)["counters"]["generation_tokens_total"] >= 32
    os.kill(engine, signal.SIGKILL)
    second = sleeper(machine, other_than=first)
    assert machine.pid() == first
    os.kill(second, signal.SIGKILL)
    assert sleeper(machine, other_than=second) and machine.status()["restarts"] == 1
    assert (machine.folder / "hooks").read_text() == "\n"


def test_with_room_crashes_in_a_row_wait_for_neither_an_exit_nor_a_backoff(machine):
    failover(machine, ROOMY, "FAKE_OUTLIVES_CORE=1000", "FAKE_STUBBORN_CORE=1")
    machine.launch("a")
    waiting = None
    for restarts, victim in enumerate(("engine", "core", "engine"), 1):
        waiting, old = sleeper(machine, other_than=waiting), {name: machine.pid(name) for name in ("engine", "core")}
        with no_request_fails(machine):
            os.kill(old[victim], signal.SIGKILL)
            status = machine.reaches("ready", restarts=restarts)
        assert machine.pid() == waiting and "waiting" not in status["downtime"]["phases"]
        until(lambda old=old: not any(map(is_alive, old.values())))


def test_it_is_watched_without_being_woken_and_cannot_be_reached_through_the_door(machine):
    failover(machine, "HOST=127.0.0.2")
    machine.launch("a")
    before = sleepers_facts(machine)
    until(lambda: sleepers_facts(machine)["requests"]["/is_sleeping"] > before["requests"]["/is_sleeping"] + 2)
    after = sleepers_facts(machine)
    assert after["counters"] == before["counters"] and "/wake_up" not in after["requests"]
    assert after["argv"][after["argv"].index("--host") + 1] == "127.0.0.1"
    assert machine.post("/sleep").status_code == 403


@pytest.mark.parametrize("fault", ["dead", "frozen", "fails to wake", "hangs as it wakes", "stale", "garbage"])
def test_a_bad_sleeper_costs_only_its_head_start(machine, fault):
    machine.write("lib/vllm/__init__.py", "")
    python_path = f"PYTHONPATH={machine.root}/lib:${{PYTHONPATH}}"
    failover(machine, "LAUNCH_HEALTH_INTERVAL=600", "LAUNCH_HEALTH_TIMEOUT=2", python_path)
    machine.launch("a")
    waiting = sleeper(machine)
    if fault in ("dead", "frozen"):
        os.kill(waiting, signal.SIGKILL if fault == "dead" else signal.SIGSTOP)
    elif fault == "stale":
        machine.write("lib/vllm/new.py", "")
    elif fault == "garbage":
        machine.knobs(garbage_after_sleep=1)
    else:
        machine.knobs(**{"fails_to" if "fails" in fault else "hangs_at": "/wake_up"})
    with no_request_fails(machine):
        os.kill(machine.pid(), signal.SIGKILL)
        machine.reaches("ready", restarts=1)
    assert machine.pid() != waiting and not is_alive(waiting) and events(machine, "standby lost")


def test_an_engine_that_will_not_sleep_still_comes_up(machine):
    failover(machine, "FAKE_FAILS_TO=/sleep")
    machine.launch("a")
    assert machine.word() == "token" and standby_pid(machine)
    assert "/sleep?level=1 answered 500" in machine.status()["warnings"]["standby"]


def test_a_second_engine_that_cannot_start_leaves_the_first_serving(machine):
    failover(machine, "FAKE_HANGS_AT=/sleep")
    machine.launch("a", "--no-wait")
    first = until(
        lambda: (spares := stored(machine).get("spares")) and spares[0]["state"] == "ready" and spares[0]["pid"]
    )
    machine.knobs(fails="OSError: a port is taken", hangs_at="")
    machine.reaches("ready")
    assert machine.pid() == first and machine.word() == "token"
    until(lambda: "a port is taken" in machine.status()["warnings"].get("standby", ""))


def test_a_new_supervisor_keeps_the_sleeper_and_a_stop_ends_it(machine):
    failover(machine, ROOMY)
    machine.launch("a")
    first = sleeper(machine)
    machine.launch("restart")
    second = sleeper(machine, other_than=first)
    os.kill(machine.pid("supervisor"), signal.SIGKILL)
    os.kill(first, signal.SIGKILL)
    machine.launch("ensure", "a")
    machine.reaches("ready", restarts=2)
    assert machine.pid() == second and machine.word() == "token"
    sleeper(machine, other_than=second)
    os.kill(machine.pid("supervisor"), signal.SIGKILL)
    machine.launch("stop")
    machine.assert_clean()


@pytest.mark.parametrize(
    ("lines", "card", "says"),
    [
        ([PROXY], {}, "can evict the first"),
        (["LAUNCH_USE=nodes"], {}, "listens to the network"),
        (["VLLM_PORT=5000"], {}, "cannot share VLLM_PORT"),
        (["LAUNCH_ENGINE=sglang"], {}, "no sleep mode"),
        ([TINY], {"name": "NVIDIA GB10"}, "no memory of its own"),
        (["LAUNCH_GPUS=none"], {}, "only on a GPU"),
        (["GPU_MEMORY_UTILIZATION=0.99"], {}, "at most 0.97"),
        (["MODEL=${LAUNCH_ROOT}/huge"], {}, "of host memory"),
    ],
)
def test_it_is_refused_before_the_start_with_a_pointer_to_imported(machine, lines, card, says):
    FakeNodes(machine)
    machine.write("huge/config.json", "{}")
    os.truncate(machine.write("huge/model.safetensors", ""), psutil.virtual_memory().total)
    failover(machine, *(line.replace("${LAUNCH_ROOT}", str(machine.root)) for line in lines), card=card)
    complaint = machine.launch("a", code=2).stderr
    assert says in complaint and "LAUNCH_STANDBY=imported" in complaint
    assert not list(machine.state.glob("runs/*"))


@pytest.mark.parametrize("line", ["ENABLE_SLEEP_MODE=0", "VLLM_SERVER_DEV_MODE=0"])
def test_a_setting_against_it_is_not_overruled_in_silence(machine, line):
    failover(machine, line)
    assert "configs/a.env:10: LAUNCH_STANDBY=asleep needs" in machine.launch("check", "a", code=2).stderr


@pytest.mark.parametrize(("card", "says"), [({}, "asleep: fits"), ({"name": "NVIDIA GB10"}, "asleep: no")])
def test_doctor_says_which_standby_has_room(machine, card, says):
    machine.gpus(card)
    machine.config("a", "LAUNCH_GPUS=0", TINY)
    verdict = json.loads(machine.launch("doctor", "a", "--json", "--no-deep").stdout)["standby"]
    assert says in verdict and "imported: fits" in verdict
