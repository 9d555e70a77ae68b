"""Which names are secret, and how their values are kept out of text."""

import re
from collections.abc import Iterable, Mapping

MASK = "<secret>"
NOTIFY = "LAUNCH_NOTIFY"  # its URLs carry their tokens anywhere, not only as passwords
_SUFFIXES = ("_KEY", "_TOKEN", "_SECRET", "_PASSWORD")
_SHORTEST_SEARCHED = 6  # shorter values would match innocent text
_URL = re.compile(r"\w+://[^\s,]+")
SECRET_OPTION = re.compile(r"--(?:api[-_]key|hf[-_]token)[ =]")
_IN_TEXT = re.compile(rf"(\b[A-Z0-9_]*(?:{'|'.join((*_SUFFIXES, NOTIFY))})[ \t]*\+?=|{SECRET_OPTION.pattern}).+")
# rdma://HOST:PORT@BIND only looks like USER:PASSWORD@HOST.
URL_PASSWORD = re.compile(r"(?<=://)(?<!rdma://)[^/\s:@]*:[^/\s@]+(?=@)")


def is_secret(key: str) -> bool:
    return key == NOTIFY or (key.endswith(_SUFFIXES) and not key.startswith("FLAG_"))


def in_environment(environ: Mapping[str, str]) -> list[str]:
    """What to hide of an environment that programs inherit, whether or not the Plan knows of it."""
    named = [value for name, value in environ.items() if is_secret(name)]
    return named + [password for value in environ.values() for password in URL_PASSWORD.findall(value)]


def searchable(values: Iterable[str]) -> list[str]:
    """Longest first. Each URL of a list counts by itself, since it is used, and so logged, by itself."""
    texts = {text for value in values for text in (value, *_URL.findall(value))}
    return sorted((text for text in texts if len(text) >= _SHORTEST_SEARCHED), key=len, reverse=True)


def redact(text: str, values: Iterable[str]) -> str:
    for value in searchable(values):
        text = text.replace(value, MASK)
    return text


def redact_comments(text: str) -> str:
    """An old key that was commented out is still a key."""
    return re.sub(r"#.*", lambda comment: _IN_TEXT.sub(rf"\1{MASK}", comment[0]), text)
