"""A parked process's line to whoever made it. When that closes, the process ends."""

from __future__ import annotations

import json
import os
import select
import socket
from contextlib import suppress
from typing import Any

SOCKET = "link.sock"
READY, GO, GOING, GIVES_UP = "ready", "go", "going", "gives up"
MOST_BYTES, _MOST_FILES = 2**16, 253


class Link:
    def __init__(self, line: socket.socket) -> None:
        self._line = line

    @classmethod
    def to_supervisor(cls, folder: str) -> Link:
        line, handle = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET), os.open(folder, os.O_PATH)
        line.connect(f"/proc/self/fd/{handle}/{SOCKET}")  # A socket's path may have only 107 bytes.
        os.close(handle)
        return cls(line)

    def fileno(self) -> int:
        return self._line.fileno()

    def send(self, what: str, files: list[int] | None = None, **facts: Any) -> None:
        with suppress(OSError):  # The other side has gone, which the next `receive` shows.
            socket.send_fds(self._line, [json.dumps({"is": what, **facts}).encode()], files or [])

    def has_news(self, patience: float = 0) -> bool:
        poll = select.poll()
        poll.register(self._line, select.POLLIN)
        return bool(poll.poll(patience * 1000))

    def receive(self) -> dict[str, Any]:
        with suppress(OSError, ValueError):
            try:
                text, files, _, _ = socket.recv_fds(self._line, MOST_BYTES, _MOST_FILES)
            except ConnectionResetError:
                # The peer left a message of ours unread, and its own last one is still to come.
                return self.receive()
            return {"files": files, **json.loads(text)}
        return {"is": GIVES_UP, "why": "one of its processes has ended"}

    def close(self) -> None:
        self._line.close()
