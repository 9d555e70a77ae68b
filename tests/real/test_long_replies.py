"""A stream of several minutes on real vLLM, across each command that ends its engine."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from harness import free_port, until
from real_vllm import START, core, metric

from launcher.door import control

SECONDS = 180


def stream(url, tokens):
    """Return its last two events."""
    body = {"prompt": "Once", "max_tokens": tokens, "ignore_eos": True, "stream": True}
    body |= {"stream_options": {"include_usage": True}}
    events = httpx.post(f"{url}/v1/completions", json=body, timeout=START, trust_env=False).text.split("\n\n")
    return events[-3:-1]


@pytest.mark.long
@pytest.mark.parametrize("door", [0, 1], ids=["without the door", "behind the door"])
def test_a_long_stream_survives_restart_replace_and_stop(demo, door):
    port = free_port()
    demo.write("profiles/long.env", f"LAUNCH_DOOR={door}\nPORT={port}\nMAX_MODEL_LEN=8192\nLAUNCH_GPUS=none\n")
    demo.launch(name := "vllm-long", "--no-deep")
    url, began = demo.status(name)["url"], time.monotonic()
    stream(url, 200)
    tokens = min(8000, int(200 / (time.monotonic() - began) * SECONDS * 0.7))  # Later tokens take longer.
    for command in (["restart"], [name, "--replace", "--no-deep", "--set", "SEED=1"], ["stop"]):
        before, began = metric(demo, "generation_tokens_total", name), time.monotonic()
        with ThreadPoolExecutor() as pool:
            reply = pool.submit(lambda: (stream(url, tokens), time.monotonic()))
            until(lambda before=before: metric(demo, "generation_tokens_total", name) > before + 30)
            said = demo.launch(*command).stderr
        (usage, done), ended = reply.result()
        print(f"{command[:2]}: {tokens} tokens in {ended - began:.0f} s\n{said}")
        assert (f'"completion_tokens":{tokens}' in usage, done) == (True, "data: [DONE]")
        assert "draining (1 requests)" in said and "warning" not in said


@pytest.mark.long
def test_a_dead_cores_error_event_is_counted_and_a_stream_without_a_token_is_served(demo, monkeypatch):
    demo.launch(name := "vllm-door", "--no-deep", "--gpus", "none", "--set", "MAX_NUM_SEQS=1")
    url = demo.status(name)["url"]
    with ThreadPoolExecutor() as pool:
        begun = pool.submit(stream, url, 2000)
        until(lambda: metric(demo, "num_requests_running", name))
        queued = pool.submit(stream, url, 5)
        until(lambda: metric(demo, "num_requests_waiting", name))
        supervisor = demo.pid("supervisor", name)
        os.kill(supervisor, signal.SIGSTOP)  # The door then has only the engine's own words to go by.
        os.kill(core(demo, name), signal.SIGKILL)
        assert begun.result()[0].startswith('data: {"error"')
        os.kill(supervisor, signal.SIGCONT)
        assert '"completion_tokens":5' in queued.result()[0]
    monkeypatch.setenv("LAUNCH_STATE", str(demo.state))
    assert control.view(int(url.rpartition(":")[2])).failed == 1
