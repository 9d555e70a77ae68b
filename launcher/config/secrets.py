"""Which names are secret, and how their values are kept out of text."""

import re
from collections.abc import Iterable

MASK = "<secret>"
_SUFFIXES = ("_KEY", "_TOKEN", "_SECRET", "_PASSWORD")
_SHORTEST_SEARCHED = 6  # shorter values would match innocent text
SECRET_OPTION = re.compile(r"--(?:api[-_]key|hf[-_]token)[ =]")
_IN_TEXT = re.compile(rf"(\b[A-Z0-9_]*(?:{'|'.join(_SUFFIXES)})[ \t]*\+?=|{SECRET_OPTION.pattern}).+")
URL_PASSWORD = re.compile(r"(?<=://)[^/\s:@]*:[^/\s@]+(?=@)")


def is_secret(key: str) -> bool:
    return key.endswith(_SUFFIXES) and not key.startswith("FLAG_")


def searchable(values: Iterable[str]) -> list[str]:
    return sorted({value for value in values if len(value) >= _SHORTEST_SEARCHED}, key=len, reverse=True)


def redact(text: str, values: Iterable[str]) -> str:
    for value in searchable(values):
        text = text.replace(value, MASK)
    return text


def redact_comments(text: str) -> str:
    """An old key that was commented out is still a key."""
    return re.sub(r"#.*", lambda comment: _IN_TEXT.sub(rf"\1{MASK}", comment[0]), text)
