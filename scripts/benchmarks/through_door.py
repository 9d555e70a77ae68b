"""What the door costs a client, against the same engine reached directly."""

import asyncio
import json
import re
import statistics
import time

from door_parts import STREAMING
from harness import Machine
from timing import show

FIRST_TOKENS, STREAMS, TOKENS, ROUNDS = 300, 256, 256, 3
FIRST, STEP = 0.03, 0.025  # 40 tokens a second for each stream
CLIENTS, SECONDS = 8, 4


def _request(body: str) -> bytes:
    return f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


async def stream(link: tuple[asyncio.StreamReader, asyncio.StreamWriter], tokens: int) -> float:
    """The seconds to the first token."""
    reader, writer = link
    body = json.dumps({"prompt": "word " * 1000, "max_tokens": tokens, "stream": True})
    began = time.perf_counter()
    writer.write(_request(body))
    await reader.readuntil(b"data: ")
    first = time.perf_counter() - began
    assert (await reader.readuntil(b"\r\n0\r\n\r\n")).count(b"token") == tokens
    return first


async def first_token_ms(ports: dict[str, int]) -> dict[str, float]:
    links = {name: await asyncio.open_connection("127.0.0.1", port) for name, port in ports.items()}
    turns = [{name: await stream(link, 1) for name, link in links.items()} for _ in range(FIRST_TOKENS)]
    return {name: statistics.median(turn[name] for turn in turns) * 1000 for name in ports}


async def tokens_a_second(port: int) -> float:
    async def client() -> None:
        link = await asyncio.open_connection("127.0.0.1", port)
        for _ in range(2):
            await stream(link, TOKENS)
        link[1].close()

    began = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(STREAMS)))
    return 2 * STREAMS * TOKENS / (time.perf_counter() - began)


def compare(ports: dict[str, int]) -> None:
    first = asyncio.run(first_token_ms(ports))
    show("median time to first token", first, "ms", "direct", round(1 + 2 / first["direct"], 3))
    print(f"  {first['door'] - first['direct']:.2f} ms added; the target is 2 ms")
    rounds = [{name: asyncio.run(tokens_a_second(port)) for name, port in ports.items()} for _ in range(ROUNDS)]
    rates = {name: statistics.median(one[name] for one in rounds) for name in ports}
    costs = {name: 1e6 / rate for name, rate in rates.items()}
    show(f"time for a token at {STREAMS} streams", costs, "µs", "direct", round(1 / 0.97, 3))
    print(f"  {rates['door'] / rates['direct']:.3f} of {rates['direct']:.0f} tokens a second; the target is 0.97")


def door(machine: Machine) -> None:
    lines = (f"LAUNCH_ENGINE_CMD={STREAMING}", f"FAKE_FIRST={FIRST}", f"FAKE_STEP={STEP}", "LAUNCH_HEALTH_INTERVAL=10")
    machine.config("a", "LAUNCH_DOOR=1", *lines)
    machine.launch("a")
    status = machine.status()
    urls = {"door": status["url"], "direct": status["replicas"][0]["url"]}
    compare({name: int(url.rpartition(":")[2]) for name, url in urls.items()})


async def _rate_of_others(port: int, status: int) -> float:
    """Return the requests a second of some clients, while as many others loop on this status."""
    deadline = time.monotonic() + SECONDS

    async def client(body: str, expected: int) -> int:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        count = 0
        while time.monotonic() < deadline:
            writer.write(_request(body))
            head = await reader.readuntil(b"\r\n\r\n")
            await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))
            assert int(head.split()[1]) == expected, head
            count += 1
        writer.close()
        return count

    good, bad = json.dumps({"max_tokens": 1}), json.dumps({"status": status})
    counts = await asyncio.gather(*(client(*kind) for kind in [(good, 200), (bad, status)] * CLIENTS))
    return sum(counts[::2]) / SECONDS


def bad_neighbours(machine: Machine) -> None:
    machine.config("a", "LAUNCH_DOOR=1", f"LAUNCH_ENGINE_CMD={STREAMING}", "LAUNCH_HEALTH_INTERVAL=10")
    machine.launch("a")
    port = int(machine.status()["url"].rpartition(":")[2])
    rounds = [{status: asyncio.run(_rate_of_others(port, status)) for status in (500, 400)} for _ in range(ROUNDS)]
    costs = {f"beside {status}s": 1000 / statistics.median(one[status] for one in rounds) for status in (500, 400)}
    show("time for each request of the other clients", costs, "ms", "beside 400s", round(1 / 0.9, 3))
