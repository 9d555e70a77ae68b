"""Which names and values are secret, and how they are kept out of text."""

import json
import re
from collections.abc import Iterable, Mapping

from launcher.storage import digest

MASK = "<secret>"
NOTIFY = "LAUNCH_NOTIFY"  # Its URLs carry their tokens anywhere, not only as passwords.
ON_EVENT = "LAUNCH_ON_EVENT"
CONTROL_KEY = "LAUNCH_CONTROL_KEY"  # The launcher makes this one up, and nobody else knows it.
_ENDING = (
    r"(?:_(?:KEY|TOKEN|PWD|DSN|COOKIE|AUTH|CREDENTIAL)|(?<!ALLOWED)_HEADERS|(?:DB|SQL|REDIS|SMTP|PROXY|ADMIN)_?PASS"
    r"|SECRET|PASSWORD|PASSWD|PASSPHRASE|APIKEY|API_KEYS|CONNECTION_STRING|WEBHOOK(?:_URL)?)"
)
_SECRET_NAME = re.compile(_ENDING + "$")
# Inside a value only the plainest names count, since JSON has members such as eos_token and cache_key.
_MEMBER = (
    r"(?:password|passwd|passphrase|secret|authorization|(?:api|access|secret|account|private)[_-]?key"
    r"|(?:api|access|auth|session|hf)[_-]?token)"
)
SECRET_MEMBER = re.compile(rf"{_MEMBER}$|^token$", re.IGNORECASE)
_IN_JSON = re.compile(rf'(?:{_MEMBER}|"token)"\s*:\s*(?:"((?:\\.|[^"\\])+)"|(\d+))', re.IGNORECASE)
_IN_PAIRS = re.compile(rf"""(?:{_MEMBER}|[?&](?:token|sig|signature|key))=([^\s;,&"']+)""", re.IGNORECASE)
_SHORTEST_SEARCHED = 6  # Shorter values would match innocent text.
_URL = re.compile(r"\b\w{1,32}://[^\s,]+")
SECRET_OPTION = re.compile(r"--(?:api[-_]key|hf[-_]token)[ =]")
_IN_TEXT = re.compile(rf"((?:{_ENDING}|{NOTIFY}|{ON_EVENT})[ \t]*\+?=|{SECRET_OPTION.pattern}).+")
# rdma://HOST:PORT@BIND only looks like USER:PASSWORD@HOST.
URL_PASSWORD = re.compile(r"(?<=://)(?<!rdma://)[^/\s:@]*:[^/\s@]+(?=@)")


def is_secret(key: str) -> bool:
    if "__" in key:  # The key names a member of a JSON flag.
        return bool(SECRET_MEMBER.search(key.rpartition("__")[2]))
    return key == NOTIFY or (bool(_SECRET_NAME.search(key)) and not key.startswith("FLAG_"))


def embedded(value: str) -> list[str]:
    """Return the secrets inside a URL, JSON, or a list of pairs such as a connection string."""
    members = (text or number for text, number in _IN_JSON.findall(value))
    found = [*URL_PASSWORD.findall(value), *members, *_IN_PAIRS.findall(value)]
    return [text for text in found if text != MASK and not text.startswith("$")]


def parts(values: Mapping[str, str]) -> list[str]:
    """Return these secrets, and the parts of them that a program uses, and so may log, by themselves."""
    found = list(values.values())
    for name, value in values.items():
        found += embedded(value) + [login.partition(":")[2] for login in URL_PASSWORD.findall(value)]
        if name.endswith("API_KEY"):  # Each word is a key.
            found += value.split()
        if name.endswith("_HEADERS"):
            found += [re.split(r"[=: ]|%20", header.strip().rstrip("="))[-1] for header in value.split(",")]
    return found


def in_environment(environ: Mapping[str, str]) -> list[str]:
    """Return what to hide of an environment that programs inherit, whether or not the Plan knows of it."""
    named = parts({name: value for name, value in environ.items() if is_secret(name)})
    return named + [secret for value in environ.values() for secret in embedded(value)]


def searchable(values: Iterable[str]) -> list[str]:
    """Return the texts to search for: longest first, each also as programs quote it.

    A list's URLs count by themselves.
    """
    texts = {text for value in values for text in (value, *_URL.findall(value)) if len(text) >= _SHORTEST_SEARCHED}
    return sorted({spelling for text in texts for spelling in _spellings(text)}, key=len, reverse=True)


def _spellings(text: str) -> set[str]:
    if re.fullmatch(r"[\w.-]+", text, re.ASCII):
        return {text}
    from urllib.parse import quote

    # JSON inside a repr, or a repr inside JSON, is escaped twice.
    escaped = {twice for once in _escapes(text) for twice in (once, *_escapes(once))}
    return {text, *escaped, quote(text, safe="", errors="replace"), text.replace("'", "'\\''")}


def _escapes(text: str) -> set[str]:
    """Python escapes an apostrophe only in a string that holds both kinds of quotes."""
    as_bytes = repr(text.encode(errors="surrogateescape"))[2:-1]
    return {repr(text)[1:-1], repr(f'"{text}')[2:-1], as_bytes, json.dumps(text)[1:-1]}


def redact(text: str, values: Iterable[str]) -> str:
    for value in searchable(values):
        text = text.replace(value, MASK)
    return text


def redact_comments(text: str) -> str:
    """An old key that was commented out is still a key."""
    return re.sub(r"#.*", lambda comment: redact(_IN_TEXT.sub(rf"\1{MASK}", comment[0]), embedded(comment[0])), text)


def digests(values: Mapping[str, str]) -> dict[str, str]:
    """Make digests for comparing a user's secrets with those of a supervisor."""
    return {key: digest(value) for key, value in values.items() if key != CONTROL_KEY}


def joint_digest(values: Mapping[str, str]) -> str:
    return digest(sorted(value for key, value in values.items() if key != CONTROL_KEY))
