"""Clients of real engines, for the tests of SGLang and of pairs."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import psutil
from harness import until

from launcher.demo.install import MODEL

PATIENCE = 600
CAPITAL = "The capital of France is"


def complete(url, prompt=CAPITAL, tokens=2, key=""):
    body = {"model": MODEL, "prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return httpx.post(f"{url}/v1/completions", json=body, headers=headers, timeout=PATIENCE, trust_env=False)


def says_paris(reply):
    return reply.status_code == 200 and reply.json()["choices"][0]["text"].startswith(" Paris")


def long_prompt():
    """It takes seconds on a CPU, and no cache has it."""
    return " ".join(random.choices(["red", "green", "blue", "black", "white"], k=1800))


def metric(url, name):
    lines = httpx.get(f"{url}/metrics", timeout=PATIENCE, trust_env=False).text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name + "{") and 'method="GET"' not in line)


def core_of(machine, name, program):
    family = psutil.Process(machine.pid(program, name)).children(recursive=True)
    return next(member for member in family if member.name().startswith(("sglang::sched", "VLLM::Engine")))


def url_of(machine, name, program):
    words = psutil.Process(machine.pid(program, name)).cmdline()
    return f"http://127.0.0.1:{words[words.index('--port') + 1]}"


@contextmanager
def a_request_in_prefill(machine, name, program, key=""):
    """The block begins while the core computes the prompt. Afterwards the whole reply has to be there."""
    url, core = machine.status(name)["url"], core_of(machine, name, program)
    with ThreadPoolExecutor() as clients:
        spent = core.cpu_times().user
        pending = clients.submit(complete, url, long_prompt(), 8, key)
        until(lambda: core.cpu_times().user > spent + 0.5)
        assert not pending.done()
        yield
        reply = pending.result()
    assert reply.status_code == 200, reply.text
    assert json.loads(reply.text)["usage"]["completion_tokens"] == 8
