"""The right-hand side of a statement, parsed as bash would, except where people mean something else."""

import re
from typing import NamedTuple

MAX_NESTING = 32
_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_REFERENCE = re.compile(rf"\$(?:({_NAME})|\{{({_NAME})(\}}|:?[-+?]))")
_PLAIN = re.compile(r"[\w./,%@+-]+", re.ASCII)
_TILDE = re.compile(r"~([A-Za-z_][\w.-]*)?(?=[/:\s};]|\Z)")
_JSON_START = re.compile(r"[\[{][\s\[{]*\"|\[[^\"'\\\]\n]*[,{]\s*\"|[\[{][ \t\[{]*\n")
_BLANKS = re.compile(r"(?:[ \t]|\\\n)+")
_END = re.compile(r"[ \t]*(?:;[ \t]*)?(?:(?<=[ \t;])#[^\n]*)?(?:\n|\Z)")
_ASSIGNMENT = re.compile(rf"(?:export\s+)?{_NAME}\+?=")
_LOOKALIKES = re.compile("[\u2018\u2019\u201c\u201d\u00a0\u200b\ufeff\u2013\u2014]")


class Unsupported(Exception):
    """Something that only a shell could evaluate, or nobody."""


class Home(NamedTuple):
    user: str


class Reference(NamedTuple):
    name: str
    operator: str = ""
    operand: "tuple[Part, ...]" = ()


class Quoted(NamedTuple):
    """Stays one word when the value is split into a command."""

    parts: "tuple[Part, ...]"


Part = str | Home | Reference | Quoted


class Value(NamedTuple):
    parts: tuple[Part, ...]
    has_bare_spaces: bool


class ValueParser:
    def __init__(self, text: str, start: int) -> None:
        self.text, self.at, self._depth = text, start, 0

    def parse(self) -> Value:
        """Read to the end of the statement; `at` is then the start of the next."""
        words: list[list[Part]] = []
        gaps: list[str] = []
        while True:
            gap = self._take(_BLANKS)
            if self._take(_END) is not None:
                break
            leading = words[0][0] if words else ""
            takes_assignments = isinstance(leading, str) and (leading.startswith("-") or leading == "env")
            if gap and len(words) <= 1 and not takes_assignments and _ASSIGNMENT.match(self.text, self.at):
                raise Unsupported("two assignments on one line (put each on its own, or quote the value)")
            gaps.append((gap or "").replace("\\\n", "") if words else "")
            words.append(self._word())
        parts = [part for gap, word in zip(gaps, words, strict=True) for part in (gap, *word)]
        return Value(tuple(parts), has_bare_spaces=len(words) > 1)

    def _take(self, pattern: re.Pattern[str]) -> str | None:
        if not (match := pattern.match(self.text, self.at)):
            return None
        self.at = match.end()
        return match[0]

    def _peek(self) -> str:
        return self.text[self.at : self.at + 1]

    def _next(self) -> str:
        character = self._peek()
        self.at += 1
        return character

    def _word(self) -> list[Part]:
        parts: list[Part] = []
        while self._peek() not in ("", " ", "\t", "\n") and not _END.match(self.text, self.at):
            if self._peek() in ";&|<>()":
                raise Unsupported(f"an unquoted {self._peek()!r} (quote the value if it is text)")
            if _LOOKALIKES.match(self._peek()):
                raise Unsupported(f"a typographic character, U+{ord(self._peek()):04X} (retype or quote it)")
            if (not parts or parts[-1] == "=") and _JSON_START.match(self.text, self.at):
                parts += self._bare_json()
            else:
                parts.append(self._unquoted(may_be_home=not parts or parts[-1] == ":"))
        return parts

    def _unquoted(self, may_be_home: bool) -> Part:
        if plain := self._take(_PLAIN):
            return plain
        if may_be_home and (home := self._take(_TILDE)):
            return Home(home[1:])
        if self._peek() in "$`":
            return self._expansion(quoted=False)
        character = self._next()
        if character == "\\":
            escaped = self._next()
            return "" if escaped == "\n" else Quoted((escaped or "\\",))
        if character == '"':
            return Quoted(self._double_quoted('"'))
        if character == "'":
            if (end := self.text.find("'", self.at)) < 0:
                raise Unsupported("a ' that is never closed")
            literal, self.at = self.text[self.at : end], end + 1
            return Quoted((literal,))
        return character

    def _double_quoted(self, closer: str) -> tuple[Part, ...]:
        """Read up to the closing quote, or to the brace that ends a `${X:-…}` within quotes."""
        parts: list[Part] = []
        while self._peek() != closer:
            if not self._peek():
                raise Unsupported('a " that is never closed')
            if self._peek() in "$`":
                parts.append(self._expansion(quoted=True))
            elif self._peek() == '"':
                self.at += 1
                parts += self._double_quoted('"')
            elif (text := self._take(_PLAIN) or self._next()) == "\\" and self._peek() in '$`"\\\n' + closer:
                parts.append(self._next().replace("\n", ""))
            else:
                parts.append(text)
        self.at += 1
        return tuple(parts)

    def _expansion(self, quoted: bool) -> Part:
        if not (match := _REFERENCE.match(self.text, self.at)):
            opening = self.text[self.at : self.at + 2]
            if opening[0] == "`" or opening == "$(":
                raise Unsupported("a command substitution (reading a config never runs anything)")
            if re.match(r"\$[\d{\[@*#?$!-]", opening) or (not quoted and opening in ("$'", '$"')):
                raise Unsupported(f"this form of {opening}… (write \\$ for a plain dollar sign)")
            return self._next()
        self.at = match.end()
        if match[3] in (None, "}"):
            return Reference(match[1] or match[2])
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise Unsupported(f"more than {MAX_NESTING} nested ${{…}}")
        operand = self._double_quoted("}") if quoted else self._operand()
        self._depth -= 1
        return Reference(match[2], match[3], operand)

    def _operand(self) -> tuple[Part, ...]:
        parts: list[Part] = []
        while self._peek() != "}":
            if self._peek() in ("", "\n"):
                raise Unsupported("a ${ that is not closed on its line")
            if not parts and _JSON_START.match(self.text, self.at):
                raise Unsupported("bare JSON as a default (put it in single quotes)")
            parts.append(self._unquoted(may_be_home=not parts or parts[-1] == ":"))
        self.at += 1
        return tuple(parts)

    def _bare_json(self) -> list[Part]:
        parts: list[Part] = []
        depth, in_string = 0, False
        while depth or not parts:
            if self._peek() in ("", "\n"):
                raise Unsupported("JSON that does not close on its line (put it in single quotes)")
            if self._peek() == "$":
                parts.append(self._expansion(quoted=True))
                continue
            character = self._next()
            if character == "\\":
                escaped = self._next()
                character = {"$": "$", "\n": ""}.get(escaped, "\\" + escaped)
            elif character == '"':
                in_string = not in_string
            elif not in_string:
                depth += (character in "[{") - (character in "]}")
            parts.append(character)
        return parts
