"""Real vLLM with two keys behind the door. The tests share that engine, and each leaves one ready."""

import os
import re
import signal

import httpx
import psutil
import pytest
from real_vllm import START, Clients, altered, core
from standbys import crash_into_the_standby

RUN = "vllm-door-mine"
KEY = {"Authorization": "Bearer first-key"}
OPEN = {"/health", "/ping", "/metrics", "/version"}
SETTINGS = """\
API_KEY='first-key second-key'
VLLM_SERVER_DEV_MODE=1
VLLM_ALLOW_RUNTIME_LORA_UPDATING=1
ENABLE_TOKENIZER_INFO_ENDPOINT=1
ADDITIONAL_CONFIG={"store":{"password":"open-sesame"}}
MAX_MODEL_LEN=1024
LAUNCH_GPUS=none
LAUNCH_HEALTH_INTERVAL=5
"""


def configure(demo, *lines):
    demo.write("profiles/mine.env", SETTINGS + "\n".join(lines))


@pytest.fixture(scope="module")
def door(shared_demo):
    configure(shared_demo)
    shared_demo.launch(RUN)
    return shared_demo


@pytest.fixture
def clients(door):
    with Clients(door.status(RUN)["url"], "first-key") as clients:
        yield clients


def test_no_route_outside_the_open_list_answers_without_a_key(door):
    status, log = door.status(RUN), next(door.state.glob("runs/*/engine.log")).read_text()
    urls = status["replicas"][0]["url"], status["url"]
    routes = [
        (method, re.sub(r"\{.*?\}", "x", path))
        for path, methods in re.findall(r"Route: (\S+), Methods: (.*)", log)
        for method in methods.split(", ")
    ]
    assert {("POST", "/tokenize"), ("POST", "/invocations"), ("POST", "/sleep"), ("GET", "/docs")} <= set(routes)
    with httpx.Client(trust_env=False, timeout=120) as client:
        for url in urls:
            for headers in ({}, {"Authorization": "Bearer wrong-key"}):
                codes = {
                    route: client.request(route[0], url + route[1], headers=headers).status_code for route in routes
                }
                assert {path for (_, path), code in codes.items() if code not in (401, 403)} == OPEN
            assert client.get(f"{url}/metrics").status_code == 200
            for key in ("first-key", "second-key"):
                ask = {"json": {"prompt": "Paris is"}, "headers": {"Authorization": f"Bearer {key}"}}
                for path in ("/tokenize", "/v1/completions"):
                    assert client.post(url + path, **ask).status_code == 200
            preflight = {"Origin": "https://example.com", "Access-Control-Request-Method": "POST"}
            assert client.options(f"{url}/v1/completions", headers=preflight).text == "Disallowed CORS origin"
    print(f"{len(routes)} routes")

    arguments = " ".join(psutil.Process(door.pid(name=RUN)).cmdline())
    assert "'additional_config': {'store': {'password': '***********'}}" in log
    assert [secret for secret in ("open-sesame", "first-key", "second-key") if secret in arguments + log] == []


def test_the_estimate_of_the_kv_cache_is_the_engines_own_figure(door):
    estimate = door.json("doctor", RUN, code=0)["estimate"]
    assert estimate["tokens"] == pytest.approx(door.json("runs", RUN)["kv_cache_tokens"], rel=0.01)
    assert estimate["token_bytes"] == pytest.approx(30 * 3 * 64 * 2 * 2, rel=0.01)


def test_a_reload_with_too_long_a_context_leaves_the_engine_serving(door):
    before = door.pid(name=RUN)
    configure(door, "MAX_MODEL_LEN=99999")
    assert "profiles/mine.env:9: MAX_MODEL_LEN=99999" in door.launch("restart", "--reload", code=2).stderr
    assert (door.pid(name=RUN), door.story(RUN)) == (before, ["starting", "ready"])
    assert door.post(name=RUN, headers=KEY, prompt="Hello", max_tokens=2).status_code == 200


def test_it_passes_the_checks_and_only_clients_are_counted(door):
    checks = door.json("runs", RUN)["verification"]["checks"]
    assert [check["verdict"] for check in checks] == ["passed"] * 8
    ask = {"name": RUN, "prompt": " a" * 300, "max_tokens": 1}
    assert [door.post(**ask).status_code for _ in range(3)] == [401] * 3
    assert door.post(**ask, headers=KEY, model="unknown").status_code == 404
    assert door.post(**ask, headers=KEY).status_code == 200
    configure(door, "MAX_MODEL_LEN=256", "SERVED_MODEL_NAME=renamed")
    said = door.launch("restart", "--reload", code=2).stderr
    assert "prompts of at least 300 tokens" in said and "would get 404" in said
    assert door.json("runs", RUN)["traffic"]["errors"] == 1


def test_weights_that_are_nan_fail_the_start_and_no_request(door, clients):
    before = door.pid(name=RUN)
    configure(door, f"MODEL={altered(door.folder / 'spoilt', 'nan')}")
    assert "as it does when its logits are NaN" in door.launch("restart", "--reload", "--no-deep", code=1).stderr
    assert (clients.failures_so_far(), door.pid(name=RUN)) == ([], before)


def test_a_change_fails_no_request_and_a_crash_only_a_reply_that_had_begun(door, clients):
    """The change adds a standby, from which the engine then comes back with the same tokens."""
    before = door.pid(name=RUN)
    configure(door, "LAUNCH_STANDBY=imported", "DTYPE=float32")
    door.launch("restart", "--reload", "--no-deep")
    engine = door.pid(name=RUN)
    assert (clients.failures_so_far(), engine != before) == ([], True)

    def kill_in_a_stream():
        clients.is_streaming.clear()
        assert clients.is_streaming.wait(START)
        os.kill(engine, signal.SIGKILL)

    parked = crash_into_the_standby(door, RUN, kill_in_a_stream, KEY)
    assert core(door, RUN) in parked
    assert [has_begun for has_begun, _ in clients.failures_so_far()] in ([], [True])
    requests = door.json("runs", RUN)["requests"]
    assert (requests["waited"], requests["failed"]) == (2, len(clients.failures))
    assert re.search(r"restarting: engine was killed.*ready", door.launch("runs", RUN).stdout, re.S)
