"""Where the door sends a chat's turns, and what that is worth.

`affinity` and `hot_keys` use stand-ins. sglang-router is a peer if it is on the PATH. `cached_turns` needs a GPU,
which is chosen as in after_a_crash.py.
"""

import asyncio
import contextlib
import json
import random
import shutil
import statistics
import subprocess
import time
from collections import Counter
from typing import NamedTuple

import httpx
from after_a_crash import ON_GPU, set_up
from door_parts import STREAMING
from harness import Machine, free_port, until
from timing import show

CHAT, REPLICAS, ROUNDS = "/v1/chat/completions", 4, 3


class Turn(NamedTuple):
    seconds: float  # To the first token.
    pid: int | None  # A stand-in says which it is.


def _words(rng: random.Random, count: int) -> str:
    return " ".join(f"w{rng.randrange(3, 128000)}" for _ in range(count))


async def _ask(client: httpx.AsyncClient, url: str, messages: list[dict], tokens: int) -> Turn:
    body = {"model": "chat", "messages": messages, "max_tokens": tokens, "ignore_eos": True, "stream": True}
    began, first = time.perf_counter(), None
    async with client.stream("POST", url + CHAT, json=body) as reply:
        async for line in reply.raise_for_status().aiter_lines():
            if line.startswith("data: {"):
                first = first or Turn(time.perf_counter() - began, json.loads(line[6:]).get("pid"))
    assert first
    return first


def converse(urls, seed, *, chats, at_once, turns=6, opening=50, tokens=(4, 24), pause=0.1, opens_alike=False):
    """Return each chat's turns. A chat keeps to one of the URLs, and all share a system prompt."""
    system = {"role": "system", "content": _words(random.Random(0), 500)}

    async def chat(client, seats, number):
        rng, messages, taken = random.Random(f"{seed} {number}"), [system], []
        async with seats:
            for turn in range(turns):
                text = "Hi" if opens_alike and not turn else _words(rng, 50 if turn else opening)
                messages.append({"role": "user", "content": text})
                await asyncio.sleep(rng.uniform(0, 2 * pause))
                taken.append(await _ask(client, urls[number % len(urls)], messages, rng.randint(*tokens)))
                messages.append({"role": "assistant", "content": _words(rng, 30)})
        return taken

    async def everybody():
        seats = asyncio.Semaphore(at_once)
        async with contextlib.AsyncExitStack() as stack:
            # One client for all would spend its time in its pool of connections.
            clients = [httpx.AsyncClient(trust_env=False, verify=False, timeout=300) for _ in range(chats)]
            opened = [await stack.enter_async_context(client) for client in clients]
            return await asyncio.gather(*(chat(client, seats, number) for number, client in enumerate(opened)))

    return asyncio.run(everybody())


def _stand_ins(machine: Machine, batch: int) -> dict[str, str]:
    """Return the URL of a door for each way to balance."""
    lines = (f"LAUNCH_ENGINE_CMD={STREAMING}", f"FAKE_BATCH={batch}", "LAUNCH_HEALTH_INTERVAL=10")
    for balance in ("prefix", "least"):
        machine.config(balance, *lines, f"LAUNCH_REPLICAS={REPLICAS}", f"LAUNCH_DOOR_BALANCE={balance}")
        machine.launch(balance)
    return {balance: machine.status(balance)["url"] for balance in ("prefix", "least")}


def _router(machine: Machine, workers: list[str]) -> str:
    port, metrics = free_port(), free_port()
    argv = ["sglang-router", "launch", "--host", "127.0.0.1", "--port", str(port), "--worker-urls", *workers]
    argv += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(metrics)]
    subprocess.Popen(argv, env=machine.env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def has_workers():
        with contextlib.suppress(httpx.HTTPError):
            return machine.fetch(f"http://127.0.0.1:{port}/readiness").json().get("healthy_workers") == len(workers)

    until(has_workers, 120)
    return f"http://127.0.0.1:{port}"


def affinity(machine: Machine) -> None:
    urls = _stand_ins(machine, batch=64)
    if shutil.which("sglang-router"):
        urls["sglang-router"] = _router(machine, [replica["url"] for replica in machine.status("least")["replicas"]])
    for name, url in urls.items():
        kept, busiest = [], []
        for seed in range(ROUNDS):
            chats = converse([url], seed, chats=96, at_once=32)
            kept += [chat[at].pid == chat[at - 1].pid for chat in chats for at in range(1, len(chat))]
            requests = Counter(turn.pid for chat in chats for turn in chat)
            busiest.append(max(requests.values()) / (requests.total() / REPLICAS))
        share, worst = statistics.mean(kept), max(busiest)
        verdict = "met" if share >= 0.97 and worst <= 1.15 else "missed"
        print(f"{name}: {share:.1%} of later turns met their replica; the busiest had {worst:.2f} x the mean at most")
        print(f"  targets 97% and 1.15: {verdict}", flush=True)


def hot_keys(machine: Machine) -> None:
    """The engines have as many places as there are clients, so any imbalance makes a request queue."""
    urls = _stand_ins(machine, batch=8)
    loads = {
        "all chats open alike": {"chats": 64, "opens_alike": True},
        "all prompts unique": {"chats": 384, "turns": 1},
    }
    for title, load in loads.items():
        seconds = {name: [] for name in urls}
        for seed in range(ROUNDS):
            for name, url in urls.items():
                began = time.perf_counter()
                converse([url], seed, at_once=8 * REPLICAS, tokens=(8, 40), pause=0, **load)
                seconds[name].append(time.perf_counter() - began)
        medians = {name: statistics.median(taken) for name, taken in seconds.items()}
        show(f"time for the same work, {title}", medians, "s", "least", round(1 / 0.95, 3))


def cached_turns(machine: Machine) -> None:
    assert ON_GPU, "Two replicas with long prompts need a GPU"
    set_up(machine)
    sets = ["LAUNCH_GPU_SHARE=1", "GPU_MEMORY_UTILIZATION=0.4", "ENFORCE_EAGER=1", "SERVED_MODEL_NAME=chat"]
    machine.launch("vllm", "--replicas", 2, "--no-deep", "--no-verify", *(f"--set={text}" for text in sets))
    status = machine.status("vllm")
    replicas = [replica["url"] for replica in status["replicas"]]
    routes = {"door": [status["url"]], "pinned": replicas}
    load = {"chats": 16, "at_once": 16, "opening": 4000, "tokens": (8, 24), "pause": 0.3}
    converse(replicas, "warm-up", turns=2, **load)
    later = {name: [] for name in routes}
    for number in range(ROUNDS):
        for name, urls in routes.items():
            times = [turn.seconds * 1000 for chat in converse(urls, f"{name}{number}", **load) for turn in chat[1:]]
            later[name] += times
            print(f"{name}: mean {statistics.mean(times):.0f} ms, median {statistics.median(times):.0f}", flush=True)
    print(machine.launch("status").stdout)
    means = {name: statistics.mean(times) for name, times in later.items()}
    show("later turns' mean time to a token", means, "ms", "pinned", 1.15)
