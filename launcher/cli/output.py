"""Results go to stdout; progress and warnings go to stderr, plain where that is no terminal."""

import os
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from launcher import storage, units

_COLOURS = {
    **dict.fromkeys(("ready", "better", "passed"), 32),
    **dict.fromkeys(("degraded", "starting", "restarting"), 33),
    **dict.fromkeys(("failed", "worse", "lost", "unreachable", "NO"), 31),
}
_HEARTBEAT = 60


def say(*lines: object) -> None:
    with suppress(OSError):  # A closed terminal must not cut a rollback short.
        for line in lines:
            print(line, file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    print(storage.to_json(value, indent=2))


def print_result(value: Any, text: str, as_json: bool) -> None:
    print(storage.to_json(value, indent=2) if as_json else text, flush=True)


def print_lines(lines: Iterable[str]) -> None:
    """A log's bytes pass as they are, whatever their encoding."""
    sys.stdout.buffer.writelines(map(os.fsencode, lines))
    sys.stdout.flush()


def coloured(word: str) -> str:
    is_wanted = word in _COLOURS and sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    return f"\x1b[{_COLOURS[word]}m{word}\x1b[0m" if is_wanted else word


def shortened(text: str, width: int = 100) -> str:
    """Return one line that ends on a whole word, and shows that there is more."""
    line = " ".join(text.split())
    return line if len(line) <= width else f"{line[: width - 1].rsplit(' ', 1)[0]} …"


def listed(items: Sequence[str], most: int = 3) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Lay out a table that is never wrapped or cut, so that ids and paths can be copied."""
    cells = [list(header), *(["" if cell is None else " ".join(str(cell).split("\n")) for cell in row] for row in rows)]
    cells = [row for row in cells if row]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    padded = (
        [coloured(cell) + " " * (width - len(cell)) for cell, width in zip(row, widths, strict=True)] for row in cells
    )
    return "\n".join("  ".join(row).rstrip() for row in padded)


class Progress:
    """A run's phase and the elapsed time: one line that is redrawn on a terminal, else a line for each phase."""

    def __init__(self) -> None:
        self._is_live = sys.stderr.isatty()
        self._began = self._told_at = time.monotonic()
        self._told = ""

    def clear(self) -> None:
        self._draw("")

    def __call__(self, name: str, state: str, phase: str) -> None:
        now = time.monotonic()
        if not (phase or self._is_live):
            return
        text = f"{name}: {phase or state}"
        line = f"[{units.span(now - self._began):>5}] {text}"
        if self._is_live:
            self._draw(line)
        elif text != self._told or now - self._told_at > _HEARTBEAT:
            say(line)
            self._told, self._told_at = text, now

    def _draw(self, line: str) -> None:
        if self._is_live:
            with suppress(OSError):
                print(
                    f"\r\x1b[K{line[: (os.get_terminal_size(2).columns or 80) - 1]}",
                    end="",
                    file=sys.stderr,
                    flush=True,
                )
