"""A program's log file. The program writes straight to it, so that it outlives the supervisor."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from launcher import storage, units
from launcher.config import secrets

_CHUNK = 2**22


class Log:
    def __init__(self, path: Path, hidden: Iterable[str] = ()) -> None:
        self.path = path
        self._hidden = [os.fsencode(value) for value in secrets.searchable(hidden)]
        self.start = self._read_to = 0  # where the present start's lines begin

    def size(self) -> int:
        try:
            return self.path.stat().st_size
        except OSError:
            return 0

    def append(self, text: str) -> None:
        with suppress(OSError), open(storage.open_append(self.path), "a", errors="replace") as file:
            file.write(text)

    def begin(self, offset: int | None = None) -> None:
        """Mark a new start, or take up one that began at this offset."""
        if offset is None:
            self.new_lines()
            self.append(f"--- started {units.timestamp()} ---\n")
        self.start = self._read_to = self.size() if offset is None else min(offset, self.size())

    def new_lines(self) -> list[str]:
        """Complete lines since the last call. A secret that the program logged is overwritten in the file."""
        lines: list[str] = []
        if (size := self.size()) < self._read_to:
            self.start = self._read_to = 0
        with suppress(OSError):
            while size > self._read_to and (chunk := self._next_chunk()):
                lines += chunk.decode(errors="replace").splitlines()
        return lines

    def _next_chunk(self) -> bytes:
        with self.path.open("r+b") as file:
            chunk = clean = os.pread(file.fileno(), _CHUNK, self._read_to)
            for value in self._hidden:
                clean = clean.replace(value, b"*" * len(value))
            if clean != chunk:
                os.pwrite(file.fileno(), clean, self._read_to)
        end = max(clean.rfind(b"\n"), clean.rfind(b"\r")) + 1 or (_CHUNK if len(clean) == _CHUNK else 0)
        self._read_to += end
        return clean[:end]

    def tail(self, most: int = 2**18) -> str:
        self.new_lines()
        with suppress(OSError), self.path.open("rb") as file:
            return os.pread(file.fileno(), most, max(self.start, self.size() - most)).decode(errors="replace")
        return ""

    def cap(self, limit: int) -> None:
        """Keep the newest half in NAME.1. Copied and truncated, since the program holds the file open."""
        if not limit or (size := self.size()) <= limit // 2:
            return
        older = self.path.with_name(f"{self.path.name}.1")
        with suppress(OSError):
            older.unlink(missing_ok=True)
            with self.path.open("rb") as source, open(storage.open_append(older), "ab") as target:
                source.seek(size - limit // 2)
                source.readline()
                shutil.copyfileobj(source, target)
        with suppress(OSError):
            os.truncate(self.path, 0)
            self.start = self._read_to = 0
