"""The words of a script: quotes, `$…` and here-documents. The statements around them are parser.py's."""

import bisect
import re
from abc import ABC, abstractmethod
from typing import Self

from launcher.importing.shell.syntax import (
    Arithmetic,
    Block,
    DoubleQuoted,
    Node,
    NotShell,
    Parameter,
    Substitution,
    Text,
)

WORD_END = " \t\n;&|<>()"
_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\", "'": "'", '"': '"'}


def unescape(text: str) -> str:
    return re.sub(r"\\(.)", lambda found: _ESCAPES.get(found[1], found[0]), text)


class Scanner(ABC):
    def __init__(self, text: str, label: str, first_line: int = 1) -> None:
        self._text, self._label, self._first_line, self._at = text, label, first_line, 0
        self._breaks = [found.start() for found in re.finditer("\n", text)]
        # The text of these here-documents begins at the next line.
        self._documents: list[tuple[list[Node], str, bool, bool]] = []

    @abstractmethod
    def block(self, *ends: str) -> Block: ...

    @property
    def _line(self) -> int:
        return self._first_line + bisect.bisect_left(self._breaks, self._at)

    def _error(self, problem: str, line: int = 0) -> NotShell:
        return NotShell(f"{self._label}:{line or self._line}: {problem}")

    def _inner(self, text: str) -> Self:
        return type(self)(text, self._label, self._line)

    def _sees(self, pattern: str) -> re.Match[str] | None:
        return re.compile(pattern, re.DOTALL).match(self._text, self._at)

    def _take(self, pattern: str) -> re.Match[str] | None:
        if found := self._sees(pattern):
            self._at = found.end()
        return found

    def _skip(self, lines: bool = False) -> None:
        self._take(r"(?:[ \t]|\\\n|\\\Z)*(?:#[^\n]*)?")
        while lines and self._take("\n"):
            while self._documents:
                self._read_document(*self._documents.pop(0))
            self._skip()

    def _read_document(self, parts: list[Node], delimiter: str, is_literal: bool, strips_tabs: bool) -> None:
        tabs = r"\t*" if strips_tabs else ""
        found = self._take(rf"(.*?)(?:(?<=\n){tabs}{re.escape(delimiter)}(?:\n|(?=\))|\Z)|\Z)")
        text = re.sub(rf"(?m)^{tabs}", "", found[1] if found else "")
        parts += [Text(text, True)] if is_literal else self._inner(text)._quoted("")

    def _word(self, ends: str = WORD_END) -> list[Node]:
        parts: list[Node] = []
        if ends == WORD_END and self._take(r"[<>]\("):
            parts.append(Substitution(self.block(r"\)"), is_file=True))
            self._close(")", "<(")
        while self._at < len(self._text) and self._text[self._at] not in ends:
            if found := self._take(r"\\(.?)|'([^']*)'"):
                parts += [] if found[1] == "\n" else [Text(found[1] or found[2] or "", True)]
            elif found := self._take(r"\$'((?:\\.|[^'\\])*)'"):
                parts.append(Text(unescape(found[1]), True))
            elif self._sees("'"):
                raise self._error("a ' is never closed")
            elif self._take(r'\$?"'):
                parts.append(self._double_quoted())
            elif found := self._take(rf"""[^\\'"$`{re.escape(ends)}]+"""):
                parts.append(Text(found[0]))
            else:
                parts.append(self._expansion(is_quoted=False))
        return parts

    def _close(self, closer: str, opener: str, line: int = 0) -> None:
        if not self._take(re.escape(closer)):
            raise self._error(f"a {opener} is never closed", line)

    def _double_quoted(self) -> DoubleQuoted:
        line, parts = self._line, self._quoted('"')
        self._close('"', '"', line)
        return DoubleQuoted(parts)

    def _quoted(self, end: str) -> list[Node]:
        """Scan what is in double quotes, the word of a `${X:-…}` in them, or with no `end` a here-document."""
        parts: list[Node] = []
        special = '"}' if end == "}" else end
        while self._at < len(self._text) and self._text[self._at] != end:
            if found := self._take(rf"\\\n|\\([$`\\{special}])|([^$`\\{special}]+|\\)"):
                parts.append(Text(found[1] or found[2] or "", True))
            elif self._take('"'):
                parts.append(self._double_quoted())
            else:
                parts.append(self._expansion(is_quoted=True))
        return parts

    def _expansion(self, is_quoted: bool) -> Node:
        line = self._line
        if found := self._take(r"`((?:\\.|[^`\\])*)`"):
            return Substitution(self._inner(re.sub(r"\\([$`\\])", r"\1", found[1])).block())
        if self._take(r"\$\(\("):
            return Arithmetic(self._arithmetic())
        if self._take(r"\$\("):
            body = self.block(r"\)")
            self._close(")", "$(", line)
            return Substitution(body)
        if found := self._take(rf"\$({_NAME}|[0-9@*#?$!-])"):
            return Parameter(found[1])
        if found := self._take(rf"\$\{{([#!]?)({_NAME}|[0-9]+|[@*#?$!-])"):
            parameter = self._parameter(found[2], found[1], is_quoted)
            self._close("}", "${", line)
            return parameter
        if self._take(r"\$(?!\{)"):
            return Text("$", is_quoted)
        raise self._error("a ` is never closed" if self._sees("`") else "a ${ names no variable")

    def _index(self) -> list[Node] | None:
        if not self._take(r"\["):
            return None
        index = self._word("]")
        self._close("]", "[")
        return index

    def _parameter(self, name: str, sign: str, is_quoted: bool) -> Parameter:
        index, found = self._index(), self._take(r":?[-=+?]|##?|%%?|/[/#%]?|\^\^?|,,?|[:@*]")
        if not found:
            return Parameter(name, sign, index)
        if found[0][-1] in "-=+?":
            return Parameter(name, sign, index, found[0], self._quoted("}") if is_quoted else self._word("}"))
        separator = found[0][0] if found[0][0] in "/:" else "}"
        operand = self._word(separator + "}")
        more = self._word("}") if separator != "}" and self._take(separator) else None
        return Parameter(name, sign, index, found[0], operand, more)

    def _balanced(self, ends: str) -> list[Node]:
        """Scan a word in which brackets may stand, as in a sum or a regular expression."""
        parts = self._word(ends + "()")
        while self._take(r"\("):
            parts += [Text("("), *self._balanced(""), Text(")")]
            self._close(")", "(")
            parts += self._word(ends + "()")
        return parts

    def _arithmetic(self) -> list[Node]:
        parts = self._balanced("")
        self._close("))", "((")
        return parts
