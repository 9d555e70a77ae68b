"""The tests share one engine where they can, since a start takes a minute."""

import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from harness import REPO, is_alive, until

MAIN, FULL, KEY = "D-kv6-async-pack", "vllm-full", "a-key-for-the-gpu-tests"
START = 900
GREEDY = {"prompt": " ".join(["red green blue"] * 6), "max_tokens": 48, "temperature": 0, "ignore_eos": True}


def metric(box, run, name):
    return sum(map(float, re.findall(rf"^vllm:{name}\{{.*\}} (\S+)", box.metrics(run), re.MULTILINE)))


def ask(box, path="/v1/completions", **body):
    return box.post(path, FULL, headers={"Authorization": f"Bearer {KEY}"}, **body)


def health(box, run=FULL):
    return box.status(run)["health"]


def core(box):
    return next(child.pid for child in psutil.Process(box.pid(name=FULL)).children() if "Engine" in child.name())


def reasons(box):
    return [event["reason"] for event in box.json("runs", FULL)["events"] if event.get("state") == "restarting"]


@pytest.fixture
def engine(box):
    """As in production: compiled, with graphs, and a KV cache that fills its share. Gives the restarts so far."""
    if box.status(FULL)["state"] in (None, "stopped", "failed"):
        box.write(
            "profiles/full.env",
            "LAUNCH_UNSET=ENFORCE_EAGER KV_CACHE_MEMORY_BYTES VLLM_ENABLE_V1_MULTIPROCESSING OMP_NUM_THREADS\n"
            f"ENABLE_SLEEP_MODE=1\nVLLM_SERVER_DEV_MODE=1\nAPI_KEY={KEY}\nVLLM_CACHE_ROOT={box.folder}/cache\n",
        )
        box.launch(FULL, "--replace")
    return box.reaches("ready", FULL, START)["restarts"]


def test_the_main_job_drafts_through_its_proxy(box):
    box.launch(MAIN, "--set", f"PYTHONPATH={REPO}/launcher/demo/plugin")
    try:
        counts = []
        for _ in range(3):
            assert box.post(name=MAIN, **GREEDY).json()["usage"]["completion_tokens"] == 48
            counts.append(
                [metric(box, MAIN, f"spec_decode_num_{name}_total") for name in ("drafts", "accepted_tokens")]
            )
        print(f"drafts and accepted tokens: {counts}")
        assert all(0 < first < second < third for first, second, third in zip(*counts, strict=True))
        until(lambda: (health(box, MAIN).get("proxy") or {}).get("rounds_ok"))
        box.metrics(MAIN, keep_as="drafting")
        print(box.launch("status").stdout)
        assert box.story(MAIN) == ["starting", "ready"]
        phases = box.json("runs", MAIN)["timings"]
        assert "loading weights" in phases
        assert not {"compiling", "capturing graphs"} & phases.keys()
    finally:
        box.launch("stop", "--now")


def test_a_start_shows_its_true_phases(box, engine):
    record = box.json("runs", FULL)
    print(record["timings"])
    wanted = ["starting the core", "loading weights", "compiling", "capturing graphs", "starting the server"]
    assert [phase for phase in record["timings"] if phase in wanted] == wanted
    assert record["timings"]["configuring"] < record["timings"]["starting the core"]
    assert "warming up" in record["timings"]
    assert record["kv_cache_tokens"] > 2048
    assert not record["live_warnings"]
    assert box.card()["free"] < box.idle["free"] - 0.3 * box.idle["total"]


def test_latency_is_that_of_users_requests(box, engine):
    assert health(box)["ttft_ms"] is None
    until(lambda: ask(box, **GREEDY).status_code == 200 and health(box)["tpot_ms"])
    print(now := health(box))
    assert now["serving"]
    assert now["ttft_ms"] > 0
    box.metrics(FULL, keep_as="serving")


@pytest.mark.parametrize(("down", "up"), [("/sleep", "/wake_up"), ("/pause", "/resume")])
def test_a_sleeper_is_left_alone(box, engine, down, up):
    before = ask(box, **GREEDY).json()["choices"][0]["text"]
    assert ask(box, down).status_code == 200
    try:
        until(lambda: health(box)["asleep"], 60)
        box.metrics(FULL, keep_as=down[1:])
        time.sleep(3)
        print(box.launch("status").stdout)
        assert not health(box)["serving"]
    finally:
        assert ask(box, up).status_code == 200
    until(lambda: health(box)["serving"])
    assert ask(box, **GREEDY).json()["choices"][0]["text"] == before
    assert box.status(FULL)["restarts"] == engine
    assert "degraded" not in box.story(FULL)


def test_a_frozen_core_is_replaced(box, engine):
    os.kill(frozen := core(box), signal.SIGSTOP)
    until(lambda: not health(box)["serving"])
    box.reaches("ready", FULL, START, restarts=engine + 1)
    assert reasons(box)[-1].startswith(f"the engine's core (pid {frozen}) is stopped")
    assert not is_alive(frozen)


def test_a_killed_core_is_named(box, engine):
    os.kill(killed := core(box), signal.SIGKILL)
    box.reaches("ready", FULL, START, restarts=engine + 1)
    assert reasons(box)[-1].startswith(f"the engine's core (pid {killed}) was killed by signal 9, not from")


def test_a_killed_server_leaves_no_core_on_the_gpu(box, engine):
    orphan = core(box)
    os.kill(box.pid(name=FULL), signal.SIGKILL)
    box.reaches("ready", FULL, START, restarts=engine + 1)
    assert not is_alive(orphan)
    assert ask(box, **GREEDY).status_code == 200


def test_a_stop_finishes_a_request_and_returns_the_memory(box, engine):
    with ThreadPoolExecutor() as pool:
        requests = [pool.submit(ask, box, **GREEDY | {"max_tokens": 1900}) for _ in range(12)]
        until(lambda: metric(box, FULL, "num_requests_waiting"))
        time.sleep(0.5)  # for the last of them to arrive
        box.launch("stop")
        assert [request.result().json()["usage"]["completion_tokens"] for request in requests] == [1900] * 12
    box.assert_clean()
    until(lambda: box.card()["free"] > box.idle["free"] - 0.01 * box.idle["total"], 300)


def test_a_kv_cache_that_is_too_large_is_explained(box):
    box.write("profiles/huge.env", f"KV_CACHE_MEMORY_BYTES={2 * box.idle['total']}\n")
    box.launch("stop", "--all", "--now")
    error = box.launch("vllm-huge", code=1).stderr
    print(error)
    assert "out of memory" in error
    assert "profiles/huge.env:1: KV_CACHE_MEMORY_BYTES" in error
    box.assert_clean()
