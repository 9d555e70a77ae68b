"""A stand-in for vLLM that starts at once and fails as the real one does. Standard library only.

An API server gets its tokens from a core process, which lives in a session of its own and ignores its parent's death.
FAKE_* variables choose its behaviour; so does the JSON file FAKE_KNOBS, which is read again for each request.
"""

import contextlib
import importlib
import itertools
import json
import os
import select
import signal
import socket
import ssl
import subprocess
import sys
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import answers
import core
from core import knob

NOT_FOUND = {"detail": "Not Found"}
TASKS = {
    "generate": "/v1/completions",
    "embed": "/v1/embeddings",
    "rerank": "/v1/rerank",
    "classify": "/classify",
    "reward": "/pooling",
    "speech": "/v1/audio/transcriptions",
}
RESULTS = {
    "embed": {"data": [{"embedding": [0.5]}]},
    "rerank": {"results": [{"relevance_score": 0.5}]},
    "classify": {"data": [{"probs": [0.5]}]},
    "reward": {"data": [{"data": [[0.5]]}]},
    "speech": {"text": ""},
}


def result_of(kind, body):
    """Of three texts, the first two are alike. Of two documents, the second is the relevant one."""
    request, sign = json.loads(body) if body.startswith(b"{") else {}, -1 if knob("weights") else 1
    if kind == "embed" and isinstance(request["input"], list):
        return {"data": [{"embedding": [value]} for value in (0.5, sign, -sign)]}
    if len(request.get("documents", ())) > 1:
        return {"results": [{"index": 1, "relevance_score": sign}, {"index": 0, "relevance_score": 0.5}]}
    return RESULTS[kind]


def option(name, default=None):
    return sys.argv[sys.argv.index(name) + 1] if name in sys.argv else default


def take_gpu_memory(is_asleep=False):
    if "--enable-sleep-mode" in sys.argv and "FAKE_NVML" in os.environ:
        importlib.import_module("pynvml").hold(
            1.3 if is_asleep else 80 * float(option("--gpu-memory-utilization", 0.9))
        )


def proxy_answers():
    host, _, port = os.environ.get("VLLM_DSPARK_REMOTE", "").removeprefix("tcp://").rpartition(":")
    if not host or knob("own_proxy"):
        return True
    with contextlib.suppress(OSError), socket.create_connection((host, int(port)), 0.1) as link:
        link.sendall(b'{"contexts": [[1, 2, 1, 2]], "depth": 1}\n')
        return bool(link.recv(100))
    return False


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body):
        content = body.encode() if isinstance(body, str) else json.dumps(body).encode()
        if self.command == "POST" and status != 401:
            answers.count_reply(self.path, status)
        with contextlib.suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    def refusal(self):
        """vLLM's own check comes after the middleware, and covers only /v1."""
        if knob("ignores_key") or self.path == "/facts":
            return None
        headers = {name.lower(): value for name, value in self.headers.items()}
        if "--middleware" in sys.argv:
            headers = importlib.import_module("middleware").passed(self.command, self.path, headers)
        if isinstance(headers, int):
            return headers
        key = os.environ.get("VLLM_API_KEY")
        return 401 if key and self.path.startswith("/v1") and headers.get("authorization") != f"Bearer {key}" else None

    def do_GET(self):
        server = self.server
        if status := self.refusal():
            return self.reply(status, {"error": "Unauthorized"})
        if self.path == "/facts":
            facts = {"argv": sys.argv[1:], "env": dict(os.environ), "cpus": sorted(os.sched_getaffinity(0))}
            facts |= {"core": server.core.pid, "counters": server.counters, "listening_at": server.listening_at}
            return self.reply(200, facts | {"requests": server.requests, "longest_prompt": server.longest_prompt})
        server.note(self.path)
        if self.path in ("/is_sleeping", "/is_paused"):
            if not os.environ.get("VLLM_SERVER_DEV_MODE"):
                return self.reply(404, NOT_FOUND)
            return self.reply(200, {self.path[1:]: not server.awake.is_set()})
        if self.path == "/version" and "vllm" in os.path.basename(sys.argv[0]):
            return self.reply(200, {"version": importlib.import_module("importlib.metadata").version("vllm")})
        if self.path.partition("?")[0] == "/v1/models":
            served = option("--served-model-name", sys.argv[2])
            adapters = [{"id": name, "parent": served} for name in server.adapters]
            return self.reply(
                200, {"data": [{"id": served, "parent": None, "max_model_len": answers.context()}, *adapters]}
            )
        if self.path == "/health" and server.core.returncode is not None:
            return self.reply(503, "")
        if knob("drips"):
            return self.drip()
        return self.reply(200, self.metrics())

    def drip(self):
        with contextlib.suppress(OSError):
            self.wfile.write(b"HTTP/1.1 200 OK\r\n" + b"\r\n" * (knob("drips") == "body"))
            while True:
                self.wfile.write(b"#")
                time.sleep(0.05)

    def metrics(self):
        if knob("no_metrics") or "--disable-log-stats" in sys.argv:
            return "python_info 1.0\n"
        lines, sleeps = [], self.server.has_slept
        for rank, counters in enumerate(self.server.ranks):
            shown = {**counters, **json.loads(knob("gauges", "{}"))}
            shown.pop(knob("lacks_metric"), None)
            lines += [f'vllm:{name}{{engine="{rank}"}} {value}\n' for name, value in shown.items()]
            for state, value in {"awake": not sleeps, "weights_offloaded": sleeps}.items():
                lines.append(f'vllm:engine_sleep_state{{engine="{rank}",sleep_state="{state}"}} {value:d}\n')
        return "".join(lines) + answers.metrics()

    def do_POST(self):
        server, path = self.server, self.path.partition("?")[0]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.note(path)
        if status := self.refusal():
            return self.reply(status, {"error": "Unauthorized"})
        if path == "/allocate":
            server.ballast = b"x" * json.loads(body)["size"]
            return self.reply(200, {})
        if path == "/v1/load_lora_adapter":
            server.adapters.append(json.loads(body)["lora_name"])
            return self.reply(200, "Success")
        if path in ("/sleep", "/pause", "/wake_up", "/resume") and os.environ.get("VLLM_SERVER_DEV_MODE"):
            return self.change_sleep(path)
        kind = "embed" if knob("embeds") else knob("kind", "generate")
        if path != TASKS.get(kind) and (kind, path) != ("generate", answers.CHAT):
            # Up to 0.17 at least, this error comes as a success.
            unsupported = {"error": {"message": "The model does not support this API", "code": 400}}
            return self.reply(*((200, unsupported) if knob("old_errors") else (404, NOT_FOUND)))
        if knob("status") or server.is_stopping:
            return self.reply(int(knob("status", 500)), {"error": "broken"})
        if kind != "generate":
            self.generate(1, 0)
            return self.reply(200, json.dumps(result_of(kind, body)).replace("0.5", "null" if knob("nan") else "0.5"))
        while (found := answers.answer(self.path, json.loads(body), server.adapters)) == answers.HANGS:
            server.count(generation_tokens_total=knob("chat") == "crawls")
            time.sleep(0.05)
        return self.reply(*found) if found else self.complete(json.loads(body))

    def change_sleep(self, path):
        """Only /sleep and /wake_up move the gauge."""
        if knob("fails_to") == path:
            return self.reply(500, {"error": "broken"})
        while knob("hangs_at") == path:
            time.sleep(0.05)
        take_gpu_memory(is_asleep=path == "/sleep")
        self.server.has_slept = {"/sleep": True, "/wake_up": False}.get(path, self.server.has_slept)
        if path in ("/sleep", "/pause"):
            self.server.awake.clear()
        else:
            self.server.awake.set()
        return self.reply(200, {})

    def complete(self, request):
        server, began = self.server, time.monotonic()
        rank = 0 if knob("ignores_rank") else int(self.headers.get("X-data-parallel-rank", 0))
        rank = request.get("rank", rank)
        server.longest_prompt = max(server.longest_prompt, len(str(request.get("prompt", "")).split()))
        if knob("probes_wait") and request["max_tokens"] == 1:
            time.sleep(float(knob("probes_wait")))
        server.count(rank, num_requests_running=1)
        server.awake.wait()
        while str(rank) == str(knob("frozen_rank")):
            time.sleep(0.05)
        pause = request.get("pause", 0)
        words = self.generate(min(request["max_tokens"], int(knob("most_tokens", 10**6))), pause, rank)
        gaps = max(len(words) - 1, 0)
        server.count(rank, request_success_total=1, prompt_tokens_total=1, time_to_first_token_seconds_count=1)
        server.count(rank, time_to_first_token_seconds_sum=request.get("ttft", time.monotonic() - began))
        server.count(rank, inter_token_latency_seconds_sum=gaps * pause, inter_token_latency_seconds_count=gaps)
        choice = {"text": " ".join(words)}
        is_spoilt = knob("garbage_after_sleep") and server.requests["/wake_up"]
        if ids := "0" if is_spoilt else knob("token_ids"):  # repeated to the length of the answer
            ids = (str(ids).split() * len(words))[: len(words)]
            choice = {"text": "".join("!" if one == "0" else f" w{one}" for one in ids)}
            choice |= {"token_ids": list(map(int, ids))} if request.get("return_token_ids") else {}
        if "prompt_logprobs" in request and knob("logprob"):
            token = {"7": {"logprob": float(knob("logprob")), "rank": 1}}
            choice["prompt_logprobs"] = [None, *[token] * len(request["prompt"].split())]
        answers.count("vllm:request_generation_tokens_sum", len(words))
        answers.count("vllm:e2e_request_latency_seconds_sum", time.monotonic() - began)
        used = {"prompt_tokens": len(str(request.get("prompt", "")).split()), "completion_tokens": len(words)}
        self.reply(200, {"choices": [choice], "usage": used})
        server.count(rank, num_requests_running=-1)

    def generate(self, count, pause, rank=0):
        server, words = self.server, []
        drafts = option("--speculative-config") and count > 1 and not knob("no_drafts") and proxy_answers()
        for number in range(count):
            time.sleep(pause)
            with server.core_lock:
                print(file=server.core.stdin, flush=True)
                words.append(server.core.stdout.readline().strip())
            server.count(rank, generation_tokens_total=1)
            if drafts and number % 2:
                accepted = int(not knob("rejects_drafts"))
                server.count(rank, spec_decode_num_drafts_total=1, spec_decode_num_draft_tokens_total=5)
                server.count(rank, spec_decode_num_accepted_tokens_total=accepted)
        if line := knob("log_line"):
            print(line, flush=True)
        return words


class Server(ThreadingHTTPServer):
    request_queue_size = 128
    is_stopping = has_slept = False
    longest_prompt = 0
    core_lock, counter_lock = threading.Lock(), threading.Lock()

    def __init__(self, address):
        super().__init__(address, Handler)
        totals = ("generation_tokens", "request_success", "spec_decode_num_drafts")
        totals += ("spec_decode_num_draft_tokens", "spec_decode_num_accepted_tokens")
        names = [f"{name}_total" for name in totals] + ["num_requests_running", "num_requests_waiting"]
        names += [
            f"{name}_seconds_{part}"
            for name in ("time_to_first_token", "inter_token_latency")
            for part in ("sum", "count")
        ]
        self.ranks = [Counter(dict.fromkeys(names, 0)) for _ in range(int(knob("ranks", 1)))]
        self.counters, self.requests, self.awake = self.ranks[0], Counter(), threading.Event()
        self.awake.set()
        self.adapters = [module.partition("=")[0] for module in option("--lora-modules", "").split()]

    def count(self, rank=0, **changes):
        with self.counter_lock:
            self.ranks[rank].update(changes)

    def note(self, path):
        with self.counter_lock:
            self.requests[path] += 1


def ends(worker, timeout=None):
    """Whether it has ended within this time. Its output closes as it does."""
    poll = select.poll()
    poll.register(worker.stdout, select.POLLHUP)
    if not poll.poll(timeout and timeout * 1000):
        return False
    time.sleep(float(knob("reaps_after", 0)))
    worker.wait()
    return True


def serve():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # as vLLM does while it starts
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    env = {} if knob("bare_core") else None
    options = ["--stubborn"] if knob("stubborn_core") else []
    worker = subprocess.Popen([sys.executable, knob("core", core.__file__), *options, "core"], env=env, **pipes)
    script = knob("script")  # a real start's log, in the place of ours
    print(script or f"core {worker.pid}\nResolved architecture: StandIn\n{knob('says', '')}", flush=True)
    if ends(worker, float(knob("delay", 0))):
        sys.exit("RuntimeError: Engine core initialization failed. See root cause above.")
    if failure := knob("fails"):
        sys.exit(failure)
    take_gpu_memory()
    print("" if script else "GPU KV cache size: 12,345 tokens", flush=True)
    if "--config" in sys.argv:  # vLLM logs its arguments with repr
        with open(option("--config")) as file:
            print(f"non-default args: {json.load(file)!r}", flush=True)
    if "--headless" in sys.argv:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        sys.exit(worker.wait())
    server = Server((option("--host"), int(option("--port"))))
    server.core, server.listening_at = worker, time.time()
    if certificate := option("--ssl-certfile"):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, option("--ssl-keyfile"))
        server.socket = context.wrap_socket(server.socket, server_side=True)

    def shut_down(*_):
        server.is_stopping, deadline = True, time.monotonic() + float(option("--shutdown-timeout", 0))
        while server.counters["num_requests_running"] and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(float(knob("tears_down", 0)))
        os._exit(0)

    signal.signal(signal.SIGTERM, shut_down)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    ends(worker)
    time.sleep(float(knob("outlives_core", 0)))
    os._exit(0)  # vLLM also exits 0 when its core dies


def bench():
    """For SWEEP_BENCH_CMD. The engine's FAKE_SPEED is the throughput that it reports."""
    import urllib.request

    url, requests = os.environ["LAUNCH_URL"], int(os.environ["SWEEP_CONCURRENCY"])
    send = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    facts = json.load(send(f"{url}/facts"))
    engine, flags = facts["env"], dict(itertools.pairwise(facts["argv"]))
    with open(os.environ["FAKE_BENCH_LOG"], "a") as log:
        print(json.dumps({key: value for key, value in os.environ.items() if key.startswith("SWEEP_")}), file=log)
    time.sleep(float(knob("bench_sleeps", engine.get("FAKE_BENCH_SLEEPS", 0))))
    body = {"max_tokens": int(os.environ["SWEEP_OUTPUT_TOKENS"]), "pause": float(engine.get("FAKE_PAUSE", 0))}
    body, began = json.dumps(body).encode(), time.monotonic()
    for _ in range(requests + int(engine.get("FAKE_FOREIGN", 0))):
        tokens = json.load(send(f"{url}/v1/completions", body))["usage"]["completion_tokens"]
    speed = float(knob("speed_" + engine.get("FAKE_WORD", ""), engine.get("FAKE_SPEED", 100)))
    speed *= 1 + int(os.environ["SWEEP_SEED"]) % 100 / 1000  # the round's drift, the same for all arms
    if engine.get("FAKE_BATCHES"):
        speed *= min(requests, int(flags["--max-num-seqs"])) ** 0.5
    if (kernel := knob("bench_compiles")) and not os.path.exists(kernel):
        os.makedirs(kernel)
        speed /= 3
    failed = int(engine.get("FAKE_FAILED", 0))
    result = {"completed": requests, "failed": failed, "output_throughput": speed, "mean_tpot_ms": 1000 / speed}
    result["median_ttft_ms"] = float(engine.get("FAKE_TTFT", 50))
    result |= {"p99_ttft_ms": 1000 * requests / speed, "duration": time.monotonic() - began}
    with open(os.environ["SWEEP_RESULT"], "w") as file:
        json.dump(result | {"total_output_tokens": requests * tokens}, file)


if __name__ == "__main__":
    {"serve": serve, "bench": bench}[sys.argv[1]]()
