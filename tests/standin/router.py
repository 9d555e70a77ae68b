"""A stand-in for vllm-router with --vllm-pd-disaggregation. Standard library only.

As the real one does, it asks prefill for one token and then decode for all, answers 500 for an engine that it cannot
reach, checks no key, sends its own to the engines, and finishes its requests after SIGTERM.
"""

import argparse
import contextlib
import itertools
import json
import os
import signal
import threading
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

parser = argparse.ArgumentParser()
parser.add_argument("--host")
parser.add_argument("--port", type=int)
parser.add_argument("--retry-max-retries", type=int, default=1)
for role in ("prefill", "decode"):
    parser.add_argument(f"--{role}", action="append")
options = parser.parse_known_args()[0]
turns = {role: itertools.cycle(getattr(options, role)) for role in ("prefill", "decode")}
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def forward(role, path, body):
    headers = {"Authorization": f"Bearer {os.environ.get('OPENAI_API_KEY')}"}
    for _ in range(options.retry_max_retries):
        try:
            with opener.open(urllib.request.Request(next(turns[role]) + path, body, headers)) as reply:
                return reply.status, reply.read()
        except urllib.error.HTTPError as error:
            return error.code, error.read()
        except OSError:
            continue
    return 500, f"{role} request failed".encode()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body):
        with contextlib.suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def do_GET(self):
        self.reply(*((200, b"OK") if self.path == "/liveness" else forward("decode", self.path, None)))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        first = request | {"max_tokens": 1, "pause": request.get("prefill_pause", 0)}
        status, body = forward("prefill", self.path, json.dumps(first).encode())
        self.reply(*(forward("decode", self.path, json.dumps(request).encode()) if status == 200 else (status, body)))


server = ThreadingHTTPServer((options.host, options.port), Handler)
server.daemon_threads = False
signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=server.shutdown).start())
with server:
    server.serve_forever(0.02)
