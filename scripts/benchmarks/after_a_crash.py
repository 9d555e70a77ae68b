"""From SIGKILL to the first token with a standby, beside a bare `vllm serve` of the same settings.

On the CPU with the demo's engine. On a GPU with GPU_TEST_VLLM, GPU_TEST_MODEL and GPU_TEST_SETTINGS, as for
`scripts/test --gpu`. BENCH_ROUNDS is 3 by default.
"""

import json
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from statistics import median

import httpx
import psutil
from harness import Machine, free_port, until
from timing import show, timed

ON_GPU = "GPU_TEST_VLLM" in os.environ
ROUNDS = int(os.environ.get("BENCH_ROUNDS", "3"))
PROMPTS = ("w5 w6 w7 w8", "The capital of France is", "w900 w31 w4000 one two three")
PATIENCE, CLIENTS = 900, 8
_http = httpx.Client(trust_env=False, timeout=PATIENCE)


def _complete(url, prompt="w5", tokens=1):
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    return _http.post(f"{url}/v1/completions", json=body).raise_for_status().json()["choices"][0]["text"]


def wait_for_token(url):
    def answers():
        try:
            return _complete(url) is not None
        except httpx.HTTPError:
            return False

    until(answers, PATIENCE)


def _greedy(url):
    return [_complete(url, prompt, 24) for prompt in PROMPTS]


def set_up(machine):
    machine.launch("init", machine.root)
    lines = ["LAUNCH_USE=sites/demo", f"PORT={free_port()}"]
    if ON_GPU:
        machine.env = dict(os.environ) | {name: value for name, value in machine.env.items() if "LAUNCH_" in name}
        machine.env["TEST_MACHINE"] = str(machine.folder)
        lines += ["LAUNCH_ENGINE_CMD={GPU_TEST_VLLM}\n_MODEL={GPU_TEST_MODEL}".format(**os.environ), "LAUNCH_GPUS=0"]
        lines += ["LAUNCH_UNSET=ENFORCE_EAGER KV_CACHE_MEMORY_BYTES MAX_NUM_SEQS OMP_NUM_THREADS"]
        lines += ["GPU_MEMORY_UTILIZATION=0.88", os.environ.get("GPU_TEST_SETTINGS", "")]
    with (machine.root / "configs/site.env").open("a") as site:
        site.write("\n".join([*lines, ""]))


def _bare(machine, settings, kernels):
    """Seconds from its start to a token, and its greedy outputs. It has no crash to clean up after."""
    shown = machine.json("show", "vllm", *settings)
    url, began = f"http://127.0.0.1:{shown['argv'][shown['argv'].index('--port') + 1]}", time.perf_counter()
    env = machine.env | shown["env"] | kernels
    with open(machine.folder / "bare.log", "a") as log:
        engine = subprocess.Popen(shown["argv"], env=env, stdout=log, stderr=log, start_new_session=True)
    try:
        wait_for_token(url)
        seconds, outputs, began = time.perf_counter() - began, _greedy(url), time.perf_counter()
        engine.terminate()
        engine.wait(PATIENCE)
        print(f"bare: {seconds:.1f} s to a token, {time.perf_counter() - began:.1f} s to stop", flush=True)
    finally:
        machine.power_cut()
    return seconds, outputs


def _wait_for_standby(machine, name, kind):
    def is_ready():
        time.sleep(1)
        status = machine.status(name)
        assert status["state"] != "failed" and not status["warnings"].get("standby"), status
        return status["state"] == "ready" and status["standby"]["state"] == "ready" and status

    status = until(is_ready, PATIENCE)
    assert status["standby"]["kind"] == kind
    return status


def _kill(machine, name, victim):
    server = psutil.Process(machine.pid(name=name))
    core = next(child for child in server.children() if child.name().startswith("VLLM::Engine"))
    began = time.perf_counter()
    (server if victim == "server" else core).send_signal(signal.SIGKILL)
    return began


def _crash(machine, name, kind, victim="server"):
    """Behind the door, clients that ask just after the kill must all be answered."""
    status = _wait_for_standby(machine, name, kind)
    url, began = status["url"], _kill(machine, name, victim)
    if status.get("door"):
        with ThreadPoolExecutor(CLIENTS) as clients:
            answered = list(clients.map(lambda _: (_complete(url), time.perf_counter())[1], range(CLIENTS)))
        seconds = min(answered) - began
    else:
        wait_for_token(url)
        seconds = time.perf_counter() - began
    outputs, after = _greedy(url), machine.reaches("ready", name, PATIENCE, restarts=status["restarts"] + 1)
    print(f"{kind}, {victim} killed: {seconds:.2f} s; {json.dumps([status['standby'], after['downtime']])}", flush=True)
    return seconds, outputs


def _compare(machine, name, kind, target, *settings):
    """Of a run that is up. Crashes and bare starts take turns, so that a drift in speed meets both."""
    ours, theirs = [], []
    seen = psutil.Process(machine.pid(name=name)).environ()
    kernels = {key: seen[key] for key in seen if key == "TRITON_CACHE_DIR"}  # or the peer would build its own
    for number in range(ROUNDS):
        if number:
            machine.launch(name)
        ours.append(_crash(machine, name, kind, ("server", "core")[number % 2]))
        print(f"launch stop: {timed(machine.launch, 'stop'):.1f} s", flush=True)
        theirs.append(_bare(machine, settings, kernels))
    assert all(outputs == theirs[0][1] for _, outputs in ours), (ours, theirs)
    seconds = {kind: median(seconds for seconds, _ in ours), "vllm serve": median(seconds for seconds, _ in theirs)}
    show("SIGKILL to first token, with equal greedy outputs", seconds, "s", "vllm serve", target)


def imported(machine: Machine) -> None:
    set_up(machine)
    machine.launch(name := "vllm-standby")
    _compare(machine, name, "imported", 0.6 if ON_GPU else 0.45)


def asleep(machine: Machine) -> None:
    assert ON_GPU, "vLLM sleeps only on a GPU"
    set_up(machine)
    machine.launch(name := "vllm-failover")
    _compare(machine, name, "asleep", 0.05, "--set", "ENABLE_SLEEP_MODE=1")  # or it would compile anew


def _stream(url):
    """Return when its first token came, or None if the stream has failed."""
    body = {"prompt": "w5", "max_tokens": 4, "ignore_eos": True, "stream": True}
    with suppress(httpx.HTTPError), _http.stream("POST", f"{url}/v1/completions", json=body) as reply:
        events = [(time.perf_counter(), line) for line in reply.iter_lines() if line]
        if all("choices" in line for _, line in events[:-1]) and "[DONE]" in events[-1][1]:
            return events[0][0]
    return None


def in_a_row(machine: Machine) -> None:
    """Each engine leaves room for another, so that a new sleeper is made while it serves."""
    assert ON_GPU, "vLLM sleeps only on a GPU"
    set_up(machine)
    sets = ("--set=GPU_MEMORY_UTILIZATION=0.4", "--set=ENFORCE_EAGER=1")
    machine.launch(name := "vllm-failover", "--no-deep", "--no-verify", *sets)
    seconds, failed, cold = [], 0, machine.json("runs", name)["start_seconds"]
    for number in range(int(os.environ.get("BENCH_ROUNDS", "5"))):
        status, victim = _wait_for_standby(machine, name, "asleep"), ("server", "core")[number % 2]
        began = _kill(machine, name, victim)
        with ThreadPoolExecutor(CLIENTS) as clients:
            firsts = list(clients.map(_stream, [status["url"]] * CLIENTS))
        failed += firsts.count(None)
        seconds.append((min(filter(None, firsts), default=None) or _stream(status["url"])) - began)
        after = machine.reaches("ready", name, PATIENCE, restarts=number + 1)
        print(f"{victim} killed: {seconds[-1]:.2f} s, {firsts.count(None)} failed; {after['downtime']}", flush=True)
    measure = f"SIGKILL to first token, {failed} of {CLIENTS * len(seconds)} streams failed"
    show(measure, {"asleep": median(seconds), "its own start": cold}, "s", "its own start", round(1.5 / cold, 4))
