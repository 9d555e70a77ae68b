"""A stand-in for vLLM's HTTP side: keep-alive, streams, and tokens at a model's pace. Standard library only.

FAKE_WORD is the token. FAKE_FIRST and FAKE_STEP are the seconds to the first token and between tokens. FAKE_DELAY and
FAKE_FAILS slow or fail the start. As in vLLM, a stream's headers go out before its first token, a client that leaves
cancels its generation, and SIGTERM lets requests finish for --shutdown-timeout, while new ones get 500.

SIGUSR1 plays the death of the core: requests get a 500 or an error event, /health gets 503, and the exit comes later.
A request may carry `first` (its own FAKE_FIRST), `status` (the reply's), `fails_at` (the token in whose place an error
event comes) or `kills` (the process dies of it; with "core", only its core). /become changes the `model`, and its
`clients` is the status that everybody but the launcher gets. With FAKE_BATCH, only that many requests run at once,
and a chat is answered as a completion is. A prompt is cached once its start has been seen.
"""

import asyncio
import importlib
import json
import os
import signal
import ssl
import sys
import time
from urllib.parse import unquote

import answers

FIRST, BATCH = float(os.environ.get("FAKE_FIRST", 0.02)), int(os.environ.get("FAKE_BATCH", 0))
model = {"word": os.environ.get("FAKE_WORD", "token"), "step": float(os.environ.get("FAKE_STEP", 0.02)), "clients": 0}
batch, cache, stopping = asyncio.Semaphore(BATCH or 10**6), set(), asyncio.Event()
KEY = os.environ.get("VLLM_API_KEY")
counters = dict.fromkeys(("num_requests_running", "num_requests_waiting", "generation_tokens_total"), 0)
facts = {"pid": os.getpid(), "argv": sys.argv[1:], "received": 0, "cancelled": 0, "is_dead": False}


def option(name, default=None):
    return sys.argv[sys.argv.index(name) + 1] if name in sys.argv else default


class Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.buffer, self.task = transport, bytearray(), None

    def connection_lost(self, _):
        if self.task and self.task.cancel():
            facts["cancelled"] += 1

    def data_received(self, data):
        self.buffer += data
        if (end := self.buffer.find(b"\r\n\r\n")) < 0:
            return
        start, *lines = self.buffer[:end].decode().split("\r\n")
        headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
        if len(self.buffer) >= (size := end + 4 + int(headers.get("content-length", 0))):
            body, self.buffer = self.buffer[end + 4 : size], self.buffer[size:]
            self.method, self.target = start.split()[:2]
            path = unquote(self.target.partition("?")[0])
            self.task = asyncio.create_task(self.answer(path, headers, body))
            if headers.get("connection") == "close":
                self.task.add_done_callback(lambda _: self.transport.close())

    def reply(self, status, body):
        content = (body if isinstance(body, str) else json.dumps(body)).encode()
        if self.method == "POST" and status != 401:
            answers.count_reply(self.target, status)
        head = f"HTTP/1.1 {status} X\r\nContent-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n"
        self.transport.write(head.encode() + content)

    def event(self, data, end=""):
        text = f"data: {data}\n\n"
        self.transport.write(f"{len(text):x}\r\n{text}\r\n{end}".encode())

    async def answer(self, path, headers, body):
        is_clients = not self.target.endswith("?launch-probe")
        is_paced = BATCH and is_clients
        if "--middleware" in sys.argv and path != "/facts":
            headers = importlib.import_module("middleware").passed("POST", path, headers)
        if isinstance(headers, int):
            self.reply(headers, {"error": "Unauthorized"})
        elif path.startswith("/v1") and KEY and headers.get("authorization") != f"Bearer {KEY}":
            self.reply(401, {"error": "Unauthorized"})
        elif path == "/health":
            self.reply(503 if facts["is_dead"] else 200, "")
        elif path == "/metrics":
            lines = [f'vllm:{name}{{engine="0"}} {value}\n' for name, value in counters.items()]
            self.reply(200, "".join(lines) + answers.metrics())
        elif path == "/become":
            self.reply(200, model.update(json.loads(body)))
        elif model["clients"] and is_clients and path.endswith("/completions"):
            self.reply(model["clients"], {"error": {"message": "broken for clients"}})
        elif (
            path.endswith("/completions") and not is_paced and (found := answers.answer(self.target, json.loads(body)))
        ):
            self.reply(*found)
        elif path in ("/v1/completions", "/invocations", answers.CHAT):
            facts["received"] += is_clients
            counters["num_requests_running"] += 1
            try:
                async with batch:
                    await self.complete(json.loads(body))
            finally:
                counters["num_requests_running"] -= 1
        else:
            self.reply(200 if path == "/facts" else 404, facts | counters)

    async def complete(self, request):
        words = str(request.get("prompt", "")).split()
        answers.count("vllm:prefix_cache_queries_total", len(words), engine=0)
        answers.count("vllm:prefix_cache_hits_total", len(words) * (tuple(words[:16]) in cache), engine=0)
        cache.add(tuple(words[:16]))
        if facts["is_dead"] or stopping.is_set() or "status" in request:
            return self.reply(request.get("status", 500), {"error": {"message": "EngineDeadError"}})
        count, is_stream = request.get("max_tokens", 16), request.get("stream")
        if is_stream:
            answers.count_reply(self.target, 200)
            self.transport.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n")
            self.transport.write(b"Transfer-Encoding: chunked\r\n\r\n")
        due, token = (
            time.monotonic() + request.get("first", FIRST),
            json.dumps({"choices": [{"text": model["word"]}], "pid": os.getpid()}),
        )
        for number in range(count):
            await asyncio.sleep(due + number * model["step"] - time.monotonic())
            if request.get("kills") == "core":
                lose_core()
            elif request.get("kills"):
                os._exit(1)
            if is_stream and (facts["is_dead"] or number == request.get("fails_at")):
                self.event('{"error": {"message": "The server had an error"}}')
                break
            if facts["is_dead"]:
                return self.reply(500, {"error": {"message": "EngineDeadError"}})
            counters["generation_tokens_total"] += 1
            if is_stream:
                self.event(token)
        if is_stream:
            return self.event("[DONE]", "0\r\n\r\n")
        usage = {"completion_tokens": count, "prompt_tokens": str(request.get("prompt", "")).count(" ") + 1}
        return self.reply(
            200, {"choices": [{"text": " ".join([model["word"]] * count)}], "usage": usage, "pid": os.getpid()}
        )


def lose_core():
    facts["is_dead"] = True
    asyncio.get_running_loop().call_later(1, os._exit, 0)


async def serve():
    await asyncio.sleep(float(os.environ.get("FAKE_DELAY", 0)))
    if failure := os.environ.get("FAKE_FAILS"):
        sys.exit(failure)
    loop, context = asyncio.get_running_loop(), None
    if certificate := option("--ssl-certfile"):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, option("--ssl-keyfile"))

    loop.add_signal_handler(signal.SIGUSR1, lose_core)
    loop.add_signal_handler(signal.SIGTERM, stopping.set)
    await loop.create_server(Connection, option("--host"), int(option("--port")), ssl=context, backlog=2048)
    await stopping.wait()
    deadline = time.monotonic() + float(option("--shutdown-timeout", 0))
    while counters["num_requests_running"] and time.monotonic() < deadline:
        await asyncio.sleep(0.01)
    os._exit(0)


if __name__ == "__main__":
    asyncio.run(serve())
