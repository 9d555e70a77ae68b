"""A run's events, as JSON lines."""

import json
import os
from collections import deque
from contextlib import suppress
from typing import Any

from launcher import storage, units
from launcher.records.runs import Run

_MOST_WAITING = 10_000


class Journal:
    """Events wait in memory until `flush`, which another thread may call."""

    def __init__(self, run: Run) -> None:
        self._path = run.dir / "events.jsonl"
        self._waiting: deque[dict[str, Any]] = deque(maxlen=_MOST_WAITING)

    def add(self, event: str, **facts: Any) -> None:
        self._waiting.append({"event": event, "at": units.timestamp(), **facts})

    def flush(self) -> None:
        if not self._waiting:
            return
        with suppress(OSError), open(storage.open_append(self._path), "a") as file:  # a full disk: try again later
            if self._ends_mid_line():
                file.write("\n")
            while self._waiting:
                print(json.dumps(self._waiting[0], default=repr), file=file, flush=True)
                self._waiting.popleft()

    def _ends_mid_line(self) -> bool:
        with self._path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            return size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
