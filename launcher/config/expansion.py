"""From a parsed value to its text."""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator

from launcher.config.values import Home, Part, Quoted, Reference

MAX_VALUE_BYTES = 128 * 1024
# These expand to themselves, and are filled in when a run starts.
LATE = ("LAUNCH_RUN_DIR", "LAUNCH_URL", "LAUNCH_PYTHON", "LAUNCH_PORT", "LAUNCH_SPARE_PORT", "LAUNCH_DEVICE")
_LATE = re.compile(r"\$\{(" + "|".join(LATE) + r"|LAUNCH_PORT_\w+)\}")  # Each engine of a role has ports of its own.
_JSON_OPENING = re.compile(r"[\[{][\s\[{]*\"|\[[^\"'\\\]]*[,{]\s*\"")
_JSON_TOKEN = re.compile(r'"(?:\\.|[^"\\])*"|[\[\]{}]')
_SHELL_PIECE = re.compile(r"""\s+|'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^\s'"\\=]+|.""", re.DOTALL)


class Expander:
    """`lookup` gives a variable's text, or None where it is unset. Failures are ValueErrors."""

    def __init__(self, lookup: Callable[[str], str | None], keep_words: bool = False) -> None:
        self._lookup, self._keep_words = lookup, keep_words
        self.unset: list[str] = []

    def expand(self, parts: Iterable[Part]) -> str:
        pieces, length = [], 0
        for part in parts:
            pieces.append(self._part(part))
            length += len(pieces[-1].encode(errors="replace"))
            check_length(length)
        return "".join(pieces)

    def _part(self, part: Part) -> str:
        match part:
            case Quoted(parts):
                return shlex.quote(self.expand(parts)) if self._keep_words else self.expand(parts)
            case Home(user):
                return (not user and self._lookup("HOME")) or os.path.expanduser("~" + user)
            case Reference():
                return self._reference(part)
            case _:
                return part

    def _reference(self, reference: Reference) -> str:
        name, operator = reference.name, reference.operator
        value = f"${{{name}}}" if name in LATE else self._lookup(name)
        missing = value is None or (not value and operator.startswith(":"))
        if operator.endswith("+"):
            return "" if missing else self.expand(reference.operand)
        if not missing:
            return value or ""
        if operator.endswith("?"):
            raise ValueError(f"{name} is not set: {self.expand(reference.operand) or 'it is required'}")
        if not operator:
            self.unset.append(name)
        return self.expand(reference.operand)


def check_length(length: int) -> None:
    if length > MAX_VALUE_BYTES:
        raise ValueError("the value is longer than the limit of 128 KiB")


def fill(text: str, values: dict[str, str]) -> str:
    return _LATE.sub(lambda match: values.get(match[1], match[0]), text)


def split_words(text: str) -> list[str]:
    """Split as a shell does, but bare JSON keeps its quotes and stays whole."""
    return shlex.split("".join(_with_json_quoted(text)))


def _with_json_quoted(text: str) -> Iterator[str]:
    at = 0
    while piece := _SHELL_PIECE.match(text, at):
        if (at == 0 or text[at - 1] in " \t\n=") and _JSON_OPENING.match(text, at):
            end = _json_end(text, at)
            yield shlex.quote(text[at:end])
        else:
            end = piece.end()
            yield "" if piece[0] == "\\\n" else piece[0]
        at = end


def _json_end(text: str, start: int) -> int:
    depth = 0
    for token in _JSON_TOKEN.finditer(text, start):
        depth += (token[0] in "[{") - (token[0] in "]}")
        if depth == 0:
            return token.end()
    raise ValueError("JSON that is never closed")
