"""What became of requests at a door. Its files outlast it, for the account of an incident."""

import json
import math
import os
import time
from contextlib import suppress
from dataclasses import asdict, astuple, dataclass
from pathlib import Path

from launcher import storage
from launcher.errors import Damaged

_LARGEST_FILE = 2**22


@dataclass(frozen=True)
class Requests:
    waited: int = 0
    waited_seconds: float = 0  # This is the sum over all requests.
    longest_wait: float = 0
    failed: int = 0

    def __add__(self, other: "Requests") -> "Requests":
        return Requests(
            self.waited + other.waited,
            round(self.waited_seconds + other.waited_seconds, 3),
            round(max(self.longest_wait, other.longest_wait), 3),
            self.failed + other.failed,
        )

    def __bool__(self) -> bool:
        return any(astuple(self))


def log_path(port: int) -> Path:
    return storage.state_dir() / "doors" / f"{port}.log"


def events_path(port: int) -> Path:
    return storage.state_dir() / "doors" / f"{port}.jsonl"


def add(port: int, requests: Requests) -> None:
    with suppress(OSError), open(storage.open_append(events_path(port)), "a") as file:
        print(json.dumps({"at": round(time.time(), 3), **asdict(requests)}), file=file)


def between(port: int, start: float, end: float = math.inf) -> Requests:
    """Sum the requests by the door's samples, which are a second apart at most."""
    total = Requests()
    with suppress(OSError):
        for sample in storage.read_lines(events_path(port), 2 * _LARGEST_FILE):
            with suppress(KeyError, TypeError, Damaged):
                if start <= sample["at"] <= end:
                    total += storage.decode(Requests, sample)
    return total


def cap(port: int) -> None:
    """Keep the newer half of a file that has grown too large, in place, since HAProxy holds the log open."""
    for path in (log_path(port), events_path(port)):
        with suppress(OSError):
            if path.stat().st_size > _LARGEST_FILE:
                with path.open("rb") as file:
                    file.seek(-_LARGEST_FILE // 2, os.SEEK_END)
                    newer = file.read()
                path.write_bytes(newer.partition(b"\n")[2])
