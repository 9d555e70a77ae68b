"""A program's log file. The program writes straight to it, so that it outlives the supervisor.

`scrub` and `cap` take as long as the file is large, and are for a thread. The rest reads a bounded amount.
"""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from launcher import storage, units
from launcher.config import secrets

_CHUNK = 2**20  # No more is read for lines at once, since only the newest of a flood count.
_LONGEST_LINE = 2**16
_SEARCHED_FOR_LINE_START = 2**12


class Log:
    def __init__(self, path: Path, hidden: Iterable[str] = ()) -> None:
        self.path, self._older = path, path.with_name(f"{path.name}.1")
        self._hidden = [os.fsencode(value) for value in secrets.searchable(hidden)]
        self.start = 0  # The lines of the present start begin here.
        self._start_in_older: int | None = None  # This is set once a cap has moved those lines.
        self._read_to = self._scrubbed_to = 0
        self._unread = b""  # This is half a line, or what a cap took out of the file.
        self._tending, self._truncating = threading.RLock(), threading.Lock()

    def size(self) -> int:
        return _size(self.path)

    def append(self, text: str) -> None:
        with suppress(OSError), open(storage.open_append(self.path), "a", errors="replace") as file:
            file.write(text)

    def begin(self, offset: int | None = None) -> None:
        """Mark a new start, or take up one that began at this offset."""
        if offset is None:
            self.append(f"--- started {units.timestamp()} ---\n")
        self.start = self._read_to = self.size() if offset is None else min(offset, self.size())
        self._start_in_older, self._unread = None, b""

    def new_lines(self) -> list[str]:
        """Return complete lines since the last call. A secret among them is overwritten in the file."""
        if not self._truncating.acquire(blocking=False):
            return []
        try:
            text = self._take_unread()
            end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
            self._unread = text[end:][-_LONGEST_LINE:]
        finally:
            self._truncating.release()
        return [line[-_LONGEST_LINE:] for line in text[:end].decode(errors="replace").splitlines()]

    def _take_unread(self) -> bytes:
        if (size := self.size()) < self._read_to:  # Somebody else has emptied it.
            self.start = self._read_to = 0
        fresh = self._read(self.path, max(self._read_to, size - _CHUNK), size, overwrites=True)
        self._read_to = size
        return (self._unread + fresh)[-_CHUNK:]

    def tail(self, most: int = 2**18) -> str:
        """Return the end of what the present start has logged."""
        size = self.size()
        text = self._read(self.path, max(self.start, size - most), size)
        if (start := self._start_in_older) is not None:
            size = _size(self._older)
            text = self._read(self._older, max(start, size - most + len(text)), size) + text
        return text.decode(errors="replace")

    def scrub(self) -> int:
        """Overwrite the secrets that have been logged. Returns how much of the file is clean."""
        with self._tending:
            size = self.size()
            if self._hidden:
                for begin, end in _chunks(self._scrubbed_to if self._scrubbed_to <= size else 0, size):
                    self._read(self.path, begin, end, overwrites=True)
            self._scrubbed_to = size
            return size

    def cap(self, limit: int) -> None:
        """Keep the newest half in NAME.1. Copied and truncated, since the program holds the file open."""
        with self._tending:
            if not limit or (size := self.size()) <= (half := limit // 2):
                return
            first = size - half
            first += self._read(self.path, first, first + min(_SEARCHED_FOR_LINE_START, half // 2)).find(b"\n") + 1
            self._keep((self._read(self.path, *chunk) for chunk in _chunks(first, size)), anew=True)
            with self._truncating, suppress(OSError):
                self._unread = self._take_unread()
                latest = self.size()  # The program has gone on writing during the copy.
                rest = self._read(self.path, max(size, latest - min(_CHUNK, half)), latest)
                os.truncate(self.path, 0)
                self._keep([rest])
                self._start_in_older = max(0, self.start - first)
                self.start = self._read_to = self._scrubbed_to = 0

    def _keep(self, chunks: Iterable[bytes], anew: bool = False) -> None:
        with suppress(OSError):  # On a full disk, the truncation still has to happen.
            if anew:
                self._older.unlink(missing_ok=True)
            with open(storage.open_append(self._older), "ab") as file:
                file.writelines(chunks)

    def _read(self, path: Path, begin: int, end: int, overwrites: bool = False) -> bytes:
        """Read without secrets. It looks past both ends, where one may be cut in two."""
        if end <= begin:
            return b""
        margin = max(map(len, self._hidden), default=0)
        first, clean = max(0, begin - margin), b""
        with suppress(OSError):
            with path.open("rb", buffering=0) as file:
                raw = clean = os.pread(file.fileno(), end + margin - first, first)
            for value in self._hidden:
                clean = clean.replace(value, b"*" * len(value))
            if overwrites and clean != raw:
                with path.open("r+b", buffering=0) as file:
                    os.pwrite(file.fileno(), clean, first)
        return clean[begin - first : end - first]


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


def _chunks(begin: int, end: int) -> Iterator[tuple[int, int]]:
    return ((at, min(end, at + _CHUNK)) for at in range(begin, end, _CHUNK))
