"""Quantities as people write them. Parsers raise ValueError with the form they expect."""

import re
import time
from datetime import datetime

_SECONDS = {"ms": 0.001, "": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_MOST_IN_A_RANGE = 65536


def boolean(text: str) -> bool:
    if text.lower() in ("1", "true", "yes", "on"):
        return True
    if text.lower() in ("0", "false", "no", "off"):
        return False
    raise ValueError("expected 1/0, true/false, yes/no or on/off")


def count(text: str, least: int = 0) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text) or int(text) < least:
        raise ValueError(f"expected a whole number from {least}")
    return int(text)


def positive(text: str) -> int:
    return count(text, least=1)


def seconds(text: str) -> float:
    if not (match := re.fullmatch(r"(\d{1,9}(?:\.\d*)?|\.\d+) ?(ms|[smhd]?)", text)):
        raise ValueError("expected seconds, or a time such as 90s, 10m or 1h")
    return float(match[1]) * _SECONDS[match[2]]


def size(text: str) -> int:
    """As vLLM reads them, 6G is binary and 6g decimal; 6GiB is binary and 6GB decimal."""
    if not (match := re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgt])(i?b|i)?)?", text, re.IGNORECASE)):
        raise ValueError("expected a number or a size such as 32K or 6GiB")
    number, prefix, suffix = match.groups("")
    if not prefix:
        return count(number)
    base = 1024 if "i" in suffix.lower() or (prefix.isupper() and not suffix) else 1000
    return int(float(number) * base ** ("kmgt".index(prefix.lower()) + 1))


def indices(text: str) -> list[int]:
    """Read `5-9,15` as a list, in the order given."""
    found: list[int] = []
    for part in re.split(r"[,\s]+", text.strip()):
        match = re.fullmatch(r"(\d+)(?:-(\d+))?", part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < _MOST_IN_A_RANGE:
            raise ValueError("expected numbers and rising ranges, such as 0,2 or 4-7")
        found += range(int(match[1]), int(match[2] or match[1]) + 1)
    if len(set(found)) < len(found):
        raise ValueError("a number is given twice")
    return found


def gib(amount: float) -> str:
    return f"{amount / 2**30:.1f} GiB"


def span(duration: float) -> str:
    minutes, rest = divmod(int(duration), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def timestamp() -> str:
    return datetime.now().astimezone().isoformat(timespec="milliseconds")


def age(stamp: str) -> float:
    return time.time() - datetime.fromisoformat(stamp).timestamp()


def clock(stamp: str) -> str:
    """Return a stored time in this machine's zone, with its date unless it is today."""
    moment = datetime.fromisoformat(stamp).astimezone()
    return moment.strftime("%H:%M:%S" if moment.date() == datetime.now().date() else "%Y-%m-%d %H:%M")


def ranges(numbers: tuple[int, ...]) -> str:
    """This is the reverse of `indices`."""
    starts = [number for number in numbers if number - 1 not in numbers]
    ends = [number for number in numbers if number + 1 not in numbers]
    return ",".join(f"{start}-{end}" if end > start else str(start) for start, end in zip(starts, ends, strict=True))
