"""One real `D-kv6-async-pack`, as a new user gets it: from a wheel, with the packaged configs, and with no hub.

The tests share that engine, and each leaves it ready.
"""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from harness import free_port, until
from pager import Pager
from real_vllm import START, Mirror, core, metric

from launcher.demo.install import MODEL

MAIN = "D-kv6-async-pack"
# With a trailing space, the next token would be a near tie that the CPU's rounding decides.
REPEATING = {"prompt": " ".join(["red green blue"] * 6), "max_tokens": 48, "temperature": 0, "ignore_eos": True}


def install_from_a_mirror(demo, installed):
    home = Path(demo.env.get("HF_HOME", Path.home() / ".cache/huggingface"))
    folder = Path(demo.env.get("HF_HUB_CACHE") or home / "hub", f"models--{MODEL.replace('/', '--')}")
    with Mirror(folder / "snapshots" / (folder / "refs/main").read_text()) as mirror:
        demo.env |= {"HF_ENDPOINT": mirror.url, "HF_HUB_CACHE": str(demo.folder / "hub")}
        assert "Fetched" in demo.launch("demo", "install", command=(installed,)).stderr


@pytest.fixture(scope="module")
def pager():
    with Pager() as pager:
        yield pager


@pytest.fixture(scope="module")
def main(shared_demo, install_wheel, pager):
    installed = install_wheel("notify")
    shared_demo.launch("fetch", "vllm")
    install_from_a_mirror(shared_demo, installed)
    sets = [f"PORT={free_port()}", f"LAUNCH_NOTIFY={pager.url}", "LAUNCH_STABLE_AFTER=10", "LAUNCH_DRAIN_TIMEOUT=0"]
    sets += ["LAUNCH_HEALTH_INTERVAL=2", "LAUNCH_HEALTH_TIMEOUT=8"]
    options = (word for setting in sets for word in ("--set", setting))
    started = shared_demo.launch(MAIN, *options, "--no-verify", command=(installed,), env={"LAUNCH_ROOT": None})
    assert "launcher/shipped, site demo" in started.stderr
    yield shared_demo
    shared_demo.launch("stop")
    shared_demo.assert_clean()


def comes_back(main, fault):
    restarts = main.status(MAIN)["restarts"]
    fault()
    main.reaches("ready", MAIN, START, restarts=restarts + 1)


def test_it_answers_on_loopback_and_is_recorded(main):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    answer = main.post("/v1/chat/completions", MAIN, model=MODEL, messages=question, max_tokens=20).json()
    assert "Paris" in answer["choices"][0]["message"]["content"]
    sockets = (link for process in main.processes() for link in process.net_connections())
    assert {link.laddr.ip for link in sockets if link.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    record = main.json("runs", MAIN)
    assert (record["engine"]["version"], record["model_revision"]) == ("0.33.0", Mirror.OF_THE_LIST)
    assert record["kv_cache_tokens"] > 200_000


def test_our_own_probes_are_left_out_of_the_log(main):
    until(lambda: "launch-probe" in main.launch("logs", "--probes").stdout)
    assert not re.search(r'(/metrics|launch-probe) HTTP/1.1" 200', main.launch("logs").stdout)


def test_a_killed_core_is_one_page_and_one_recovery_and_the_incident_names_the_signal(main, pager):
    comes_back(main, lambda: os.kill(core(main, MAIN), signal.SIGKILL))
    until(lambda: len(pager.heard) == 2, timeout=START)
    account = main.launch("incident").stdout
    assert pager.told() == ["crashed", "has recovered"]
    assert "signal 9" in pager.heard[0]["message"]
    assert "signal 9" in account.partition("## First cause")[2].partition("##")[0]
    assert re.search(r"\*\*Downtime:\*\* \d", account)


def test_a_frozen_proxy_opens_the_breaker(main):
    """Drafts from just before the freeze may clear the breaker's alarm, and the lack of drafts then raises another."""

    def alarm_after_a_request():
        assert main.post(name=MAIN, **REPEATING).status_code == 200
        return re.search("circuit breaker open|drafts have stopped", main.status(MAIN)["reason"])

    restarts = main.status(MAIN)["restarts"]
    main.launch("hold")
    try:
        os.kill(main.pid("proxy", MAIN), signal.SIGSTOP)
        until(alarm_after_a_request, 120)
        assert "circuit breaker open" in main.launch("logs").stdout
    finally:
        main.launch("release")
    main.reaches("ready", MAIN, 120, restarts=restarts)


def test_a_killed_proxy_comes_back_alone_and_drafts_flow_again(main):
    engine, proxy, told = main.pid(name=MAIN), main.pid("proxy", MAIN), len(main.story(MAIN))
    os.kill(proxy, signal.SIGKILL)
    until(lambda: main.story(MAIN)[told : told + 2] == ["degraded", "ready"])
    assert (main.pid(name=MAIN), main.pid("proxy", MAIN) != proxy) == (engine, True)
    before = metric(main, "spec_decode_num_accepted_tokens_total", MAIN)
    main.post(name=MAIN, **REPEATING)
    assert metric(main, "spec_decode_num_accepted_tokens_total", MAIN) > before + 20
    assert re.search(r"degraded: proxy was killed.*ready", main.launch("runs", MAIN).stdout, re.S)


def test_a_restart_lets_a_request_finish(main):
    """With no time to drain, that is up to vLLM's own --shutdown-timeout."""
    before = metric(main, "generation_tokens_total", MAIN)
    with ThreadPoolExecutor() as pool:
        request = pool.submit(main.post, name=MAIN, prompt="Tell a story.", max_tokens=100, ignore_eos=True)
        until(lambda: metric(main, "generation_tokens_total", MAIN) > before + 20)
        assert not request.done()
        main.launch("restart")
        assert request.result().json()["usage"]["completion_tokens"] == 100


def test_a_frozen_core_is_restarted_although_health_passes(main):
    def freeze():
        os.kill(core(main, MAIN), signal.SIGSTOP)
        assert main.get("/health", MAIN).status_code == 200

    comes_back(main, freeze)


def test_the_engine_outlives_its_supervisor(main):
    engine = main.pid(name=MAIN)
    os.kill(main.pid("supervisor", MAIN), signal.SIGKILL)
    main.launch("ensure", MAIN)
    assert main.pid(name=MAIN) == engine
