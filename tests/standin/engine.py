"""A stand-in for vLLM that starts at once and fails as the real one does. Standard library only.

An API server gets its tokens from a core process, which lives in a session of its own and ignores its parent's death.
FAKE_* variables choose its behaviour; so does the JSON file FAKE_KNOBS, which is read again for each request.
"""

import contextlib
import importlib
import json
import os
import signal
import socket
import ssl
import subprocess
import sys
import threading
import time
import urllib.request
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def knob(name, default=None):
    with contextlib.suppress(OSError, KeyError, ValueError), open(os.environ["FAKE_KNOBS"]) as file:
        return json.load(file)[name]
    return os.environ.get(f"FAKE_{name.upper()}", default)


def option(name, default=None):
    return sys.argv[sys.argv.index(name) + 1] if name in sys.argv else default


def core():
    try:
        word = importlib.import_module("vllm.words").WORD
    except ImportError:
        word = knob("word", "token")
    for _ in sys.stdin:
        print(word, flush=True)
    time.sleep(600)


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
        with contextlib.suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    def do_GET(self):
        if self.path == "/facts":
            facts = {"argv": sys.argv[1:], "env": dict(os.environ), "cpus": sorted(os.sched_getaffinity(0))}
            return self.reply(
                200,
                facts
                | {
                    "core": self.server.core.pid,
                    "counters": self.server.counters,
                    "listening_at": self.server.listening_at,
                },
            )
        counters = {} if knob("no_metrics") else self.server.counters.copy()
        counters.pop(knob("lacks_metric"), None)
        return self.reply(200, "".join(f'vllm:{name}{{engine="0"}} {value}\n' for name, value in counters.items()))

    def do_POST(self):
        request, key = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), os.environ.get("VLLM_API_KEY")
        if key and self.headers.get("Authorization") != f"Bearer {key}":
            return self.reply(401, {"error": "Unauthorized"})
        if knob("embeds"):
            return self.reply(*((200, {"data": [{"embedding": [0.5]}]}) if "embed" in self.path else (404, {})))
        if knob("status") or self.server.is_stopping:
            return self.reply(int(knob("status", 500)), {"error": "broken"})
        if knob("probes_wait") and request["max_tokens"] == 1:
            time.sleep(float(knob("probes_wait")))
        self.server.count(num_requests_running=1)
        words = self.generate(min(request["max_tokens"], int(knob("most_tokens", 10**6))), request.get("pause", 0))
        self.server.count(request_success_total=1, prompt_tokens_total=1)
        self.reply(200, {"choices": [{"text": " ".join(words)}], "usage": {"completion_tokens": len(words)}})
        return self.server.count(num_requests_running=-1)

    def generate(self, count, pause):
        server, words = self.server, []
        drafts = option("--speculative-config") and count > 1 and not knob("no_drafts") and proxy_answers()
        for number in range(count):
            time.sleep(pause)
            with server.core_lock:
                print(file=server.core.stdin, flush=True)
                words.append(server.core.stdout.readline().strip())
            server.count(generation_tokens_total=1)
            if drafts and number % 2:
                accepted = int(not knob("rejects_drafts"))
                server.count(spec_decode_num_drafts_total=1, spec_decode_num_draft_tokens_total=5)
                server.count(spec_decode_num_accepted_tokens_total=accepted)
        if line := knob("log_line"):
            print(line, flush=True)
        return words


class Server(ThreadingHTTPServer):
    request_queue_size = 128
    is_stopping = False
    core_lock, counter_lock = threading.Lock(), threading.Lock()

    def __init__(self, address):
        super().__init__(address, Handler)
        totals = ("generation_tokens", "request_success", "spec_decode_num_drafts")
        totals += ("spec_decode_num_draft_tokens", "spec_decode_num_accepted_tokens")
        self.counters = Counter({f"{name}_total": 0 for name in totals}, num_requests_running=0, num_requests_waiting=0)

    def count(self, **changes):
        with self.counter_lock:
            self.counters.update(changes)


def serve():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # as vLLM does while it starts
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    env = {} if knob("bare_core") else None
    worker = subprocess.Popen([sys.executable, knob("core", __file__), "core"], env=env, **pipes)
    print(f"core {worker.pid}\nResolved architecture: StandIn\n{knob('says', '')}", flush=True)
    time.sleep(float(knob("delay", 0)))
    if failure := knob("fails"):
        sys.exit(failure)
    print("GPU KV cache size: 12,345 tokens", flush=True)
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
        os._exit(0)

    signal.signal(signal.SIGTERM, shut_down)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    worker.wait()
    os._exit(0)  # vLLM also exits 0 when its core dies


def bench():
    """For SWEEP_BENCH_CMD. The engine's FAKE_SPEED is the throughput that it reports."""
    url, requests = os.environ["LAUNCH_URL"], int(os.environ["SWEEP_CONCURRENCY"])
    send = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    engine = json.load(send(f"{url}/facts"))["env"]
    with open(os.environ["FAKE_BENCH_LOG"], "a") as log:
        print(json.dumps({key: value for key, value in os.environ.items() if key.startswith("SWEEP_")}), file=log)
    time.sleep(float(knob("bench_sleeps", engine.get("FAKE_BENCH_SLEEPS", 0))))
    for _ in range(requests + int(engine.get("FAKE_FOREIGN", 0))):
        send(f"{url}/v1/completions", json.dumps({"max_tokens": int(os.environ["SWEEP_OUTPUT_TOKENS"])}).encode())
    speed = float(knob("speed_" + engine.get("FAKE_WORD", ""), engine.get("FAKE_SPEED", 100)))
    speed *= 1 + int(os.environ["SWEEP_SEED"]) % 100 / 1000  # the round's drift, the same for all arms
    failed = int(engine.get("FAKE_FAILED", 0))
    result = {"completed": requests, "failed": failed, "output_throughput": speed, "mean_tpot_ms": 1000 / speed}
    with open(os.environ["SWEEP_RESULT"], "w") as file:
        json.dump(result | {"total_output_tokens": requests * int(os.environ["SWEEP_OUTPUT_TOKENS"])}, file)


if __name__ == "__main__":
    {"serve": serve, "core": core, "bench": bench}[sys.argv[1]]()
