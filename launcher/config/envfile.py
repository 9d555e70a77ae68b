"""An env file as a list of statements."""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from dotenv.parser import Position, Reader, parse_binding

from launcher.config.values import Unsupported, Value, ValueParser
from launcher.errors import ConfigError, Findings

MAX_FILE_BYTES = 2**20
_MOST_ERRORS = 20
_REFUSED = {
    r"\x00": "a NUL byte, which no value can hold. Save the file as UTF-8.",
    r"(?<![^\S\n])[^\S\n]{1001}": "past the limit of 1,000 blanks in a row.",  # dotenv takes quadratic time on them.
}
_HEAD = re.compile(r"(?:export[ \t]+)?([A-Za-z_][A-Za-z0-9_]*)[ \t]*(\+?)=")


class Statement(NamedTuple):
    key: str
    value: Value
    appends: bool
    line: int
    span: tuple[int, int]  # Redaction needs to know where the value is in the text.


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    if len(raw) > MAX_FILE_BYTES:
        raise ConfigError(f"{path}: larger than the limit of 1 MiB a file")
    return raw


def decode_text(raw: bytes, label: str) -> str:
    try:
        text = io.TextIOWrapper(io.BytesIO(raw), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{label}:{line}: not UTF-8 text. Save the file as UTF-8.") from None
    for pattern, problem in _REFUSED.items():
        if found := re.search(pattern, text):
            line = text.count("\n", 0, found.start()) + 1
            raise ConfigError(f"{label}:{line}: {problem}")
    return text


def read_text(path: Path) -> str:
    return decode_text(read_bytes(path), str(path))


def statements(text: str, label: str, findings: Findings, most_errors: int = _MOST_ERRORS) -> Iterator[Statement]:
    """python-dotenv finds each statement. Where one ends is decided by bash's quoting, not dotenv's."""
    reader = Reader(io.StringIO(text))
    errors, line, counted = 0, 1, 0
    while reader.has_next() and errors < most_errors:
        start = reader.position.chars
        binding = parse_binding(reader)
        start += len(binding.original.string) - len(binding.original.string.lstrip())
        if binding.key is None and not binding.error:
            continue
        line, counted = line + text.count("\n", counted, start), start
        try:
            statement, end = _statement(text, start, line)
            yield statement
        except Unsupported as problem:
            errors += 1
            findings.error(
                f"{label}:{line}", f"cannot read {problem}. For a file that needs a shell, use `launch import`."
            )
            end = text.find("\n", start) + 1 or len(text)
        reader.position = Position(end, line)


def _statement(text: str, start: int, line: int) -> tuple[Statement, int]:
    if not (head := _HEAD.match(text, start)):
        raise Unsupported("this line: it is not KEY=VALUE, with a key of letters, digits and _")
    parser = ValueParser(text, head.end())
    value = parser.parse()
    if head[2] and text[head.end() : head.end() + 1] in (" ", "\t"):  # `ARGS += more` means a new word.
        value = Value((" ", *value.parts), has_bare_spaces=True)
    end = min(parser.at, len(text))
    return Statement(head[1], value, bool(head[2]), line, (head.end(), end)), end


def summary(path: Path) -> str:
    """Return the comment that a file opens with."""
    first = read_bytes(path).decode("utf-8-sig", "replace").lstrip().partition("\n")[0]
    return first.lstrip("#").strip() if first.startswith("#") else ""
