"""A run's events, as JSON lines."""

import os
from contextlib import suppress
from typing import Any

from launcher import storage, units
from launcher.records.runs import Run


class Journal:
    """Events wait in memory until `flush`, since importing structlog would hold up the engine's start."""

    def __init__(self, run: Run) -> None:
        self._path = run.dir / "events.jsonl"
        self._waiting: list[dict[str, Any]] = []

    def add(self, event: str, **facts: Any) -> None:
        self._waiting.append({"event": event, "at": units.timestamp(), **facts})

    def flush(self) -> None:
        import structlog

        if not self._waiting:
            return
        with suppress(OSError), open(storage.open_append(self._path), "a") as file:  # a full disk: try again later
            if self._ends_mid_line():
                file.write("\n")
            log = structlog.wrap_logger(structlog.ReturnLogger(), [structlog.processors.JSONRenderer()])
            while self._waiting:
                print(log.info(**self._waiting[0]), file=file, flush=True)
                del self._waiting[0]

    def _ends_mid_line(self) -> bool:
        with self._path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            return size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
