"""Choosing a log's lines: by their time, and without those that only our own probes cause."""

import re
import time
from collections import deque
from collections.abc import Iterable
from datetime import datetime, tzinfo

from launcher.engines.diagnosis import undecorated
from launcher.engines.interface import Engine
from launcher.engines.registry import is_routine

# vLLM's "INFO 12-24 18:00:00", SGLang's "[2026-12-24 18:00:00]" and our own "--- started 2026-12-24T18:00:00".
_STAMP = re.compile(r"(?<![\d-])(?:(\d{4})-)?(\d\d)-(\d\d)[ T](\d\d):(\d\d):(\d\d)")
_PROCESS = re.compile(r" pid=\d+\)|\[rank\d+\]")
_TRACEBACK = "Traceback (most recent call last):"
_RAISED = re.compile(r"(?:\| )?[\w.]*(?:Error|Exception|Exit|Interrupt)(?::|$)")
_AFTER_AN_ERROR = 6
_STAMP_WITHIN = 80  # A time stamp after this many characters is part of the message.


def logged_at(line: str, zone: tzinfo | None = None) -> float | None:
    """Return the line's time in `zone`, or else this machine's, as our own lines are.

    A line without a year is of the last twelve months.
    """
    if not (found := _STAMP.search(line, 0, _STAMP_WITHIN)):
        return None
    tomorrow = datetime.fromtimestamp(time.time() + 86400)
    month, day, hour, minute, second = map(int, found.groups()[1:])
    year = int(found[1] or tomorrow.year - ((month, day) > (tomorrow.month, tomorrow.day)))
    try:
        return datetime(year, month, day, hour, minute, second, tzinfo=None if line[:4] == "--- " else zone).timestamp()
    except ValueError:
        return None


def choose(
    lines: Iterable[str],
    last: int | None = None,
    since: float = 0,
    with_routine: bool = False,
    zone: tzinfo | None = None,
) -> deque[str]:
    """A line without a time is dropped only if a later line is still too old."""
    kept: deque[str] = deque(maxlen=last)
    for line in lines:
        if since and (moment := logged_at(line, zone)) is not None and moment < int(since):
            kept.clear()
        elif with_routine or not is_routine(line):
            kept.append(line)
    return kept


def each_traceback_once(lines: Iterable[str]) -> list[str]:
    """Every rank logs the same traceback, their lines interleave, and a server logs it again for each request."""
    lines = list(lines)
    unfinished: dict[str, list[int]] = {}  # Each process maps to the positions of its traceback's lines so far.
    seen: set[tuple[str, ...]] = set()
    repeated: set[int] = set()
    for at, line in enumerate(lines):
        process, text = "".join(_PROCESS.findall(line)), undecorated(line)
        if text.endswith(_TRACEBACK):
            unfinished[process] = [at]
        elif process in unfinished:
            unfinished[process].append(at)
            if _RAISED.match(text):
                positions = unfinished.pop(process)
                if (whole := tuple(undecorated(lines[position]) for position in positions)) in seen:
                    repeated.update(positions)
                seen.add(whole)
    return [line for at, line in enumerate(lines) if at not in repeated]


def telling(engine: Engine, lines: list[str], most: int) -> list[str]:
    """Return the lines that lead up to the first error, since later ones are its echoes. Without one, the last."""
    found = engine.diagnose("\n".join(lines))
    at = next((at for at, line in enumerate(lines) if found.is_error and found.cause in line), len(lines))
    return lines[: at + _AFTER_AN_ERROR][-most:]
