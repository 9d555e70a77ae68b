"""From a word of a script to its text, its fields or its pattern."""

import glob
import re
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from launcher.config.expansion import check_length
from launcher.importing import deferred
from launcher.importing.shell import arithmetic, parameters, syntax
from launcher.importing.shell.state import Scope
from launcher.importing.shell.syntax import Block, Node, Text, Word

_JSON_OPENING = re.compile(r"(--?[\w.-]+=)?[\[{]+")
_BRACES = re.compile(r"\{(?:([0-9]{1,9})\.\.([0-9]{1,9})|([^{},]*(?:,[^{},]*)+))\}")
_MOST_OF_A_RANGE = 100  # a longer one counts the tries of a wait
_CLASSES = {"space": r"\s", "blank": r" \t", "digit": r"\d", "alpha": "a-zA-Z", "alnum": r"a-zA-Z\d"}


class _Piece(NamedTuple):
    text: str
    kind: Literal["quoted", "bare", "expanded", "gap"]  # only what was expanded is split; a gap parts an array's items


class Words:
    def __init__(self, scope: Scope, output_of: Callable[[Block], str]) -> None:
        self.scope, self._output_of = scope, output_of

    def text(self, word: Word | None) -> str:
        return "".join(piece.text for piece in self._pieces(word or (), False))

    def regex(self, word: Word, is_glob: bool = True) -> str:
        def wildcard(found: re.Match[str]) -> str:
            if len(found[0]) > 1:
                return found[0].replace("[!", "[^")
            return {"*": "(?s:.*)", "?": "."}.get(found[0]) or re.escape(found[0])

        def translated(text: str) -> str:
            regex = re.sub(r"\[(?:\[:\w+:\]|[^\]])+\]|.", wildcard, text) if is_glob else text
            return re.sub(r"\[:(\w+):\]", lambda found: _CLASSES.get(found[1], r"\w"), regex)

        pieces = ((deferred.here(text), kind) for text, kind in self._pieces(word, False))
        return "".join(re.escape(text) if kind == "quoted" else translated(text) for text, kind in pieces)

    def fields(self, *words: Word) -> list[str]:
        pieces = (list(self._pieces(variant, False)) for word in words for variant in _with_braces_expanded(word))
        return [field for some in pieces for field in self._split(some)]

    def _split(self, pieces: list[_Piece]) -> Iterator[str]:
        fields: list[str | None] = [None]
        for text, kind in pieces:
            separators = {"expanded": self.scope.get("IFS"), "gap": text}.get(kind)
            for at, part in enumerate(re.split(f"[{re.escape(separators)}]", text) if separators else [text]):
                if at:
                    fields.append(None)
                if part or kind == "quoted":
                    fields[-1] = (fields[-1] or "") + part
        has_wildcard = any("*" in text for text, kind in pieces if kind != "quoted")
        for field in (field for field in fields if field is not None):
            is_pattern = has_wildcard and "/" in field
            matches = glob.glob(deferred.here(field), root_dir=deferred.here(self.scope.folder)) if is_pattern else []
            yield from sorted(matches) or [field]

    def _pieces(self, word: Word, quoted: bool) -> Iterator[_Piece]:
        # Bash would strip the quotes from bare JSON. Nobody who pastes some means that.
        first, length = word[0] if word[2:] else None, 0
        is_json = isinstance(first, Text) and not first.is_quoted and _JSON_OPENING.fullmatch(first.value)
        for at, part in enumerate(word):
            quote = [_Piece('"', "quoted")] if is_json and isinstance(part, syntax.DoubleQuoted) else []
            for piece in (*quote, *self._part(part, quoted, is_first=not at), *quote):
                length += len(piece.text)
                check_length(length)
                yield piece

    def _part(self, part: Node, quoted: bool, is_first: bool) -> Iterator[_Piece]:
        kind: Literal["quoted", "expanded"] = "quoted" if quoted else "expanded"
        match part:
            case Text(value, is_quoted=True):
                yield _Piece(value, "quoted")
            case Text(value):
                home = self.scope.variables.get("HOME", {}).get("0") or deferred.reference("HOME")
                yield _Piece(
                    re.sub(r"(?<![^:])~(?=/|$)" if is_first else r"(?<=:)~(?=/)", lambda _: home, value), "bare"
                )
            case syntax.DoubleQuoted(parts):
                yield from self._pieces(parts, True) if parts else [_Piece("", "quoted")]
            case syntax.Parameter() if (items := parameters.expand(self, part, quoted)) is not None:
                for at, item in enumerate(items):
                    if at:
                        yield _Piece(" ", "gap")
                    yield _Piece(item, kind)
            case syntax.Parameter(operand=operand):  # the word of `${X:-word}`, whose own quotes count
                yield from (_Piece(text, kind if own == "bare" else own) for text, own in self._pieces(operand, quoted))
                yield _Piece("", kind)
            case syntax.Substitution(body, is_file=True):
                self.scope.trace.written[path := f"/dev/fd/{id(part)}"] = self._output_of(body)
                yield _Piece(path, "quoted")
            case syntax.Substitution(body):
                yield _Piece(self._output_of(body).rstrip("\n"), kind)
            case syntax.Arithmetic(expression):
                yield _Piece(arithmetic.text(self.scope, self.text(expression)), kind)


def _with_braces_expanded(word: Word) -> list[Word]:
    """The first `{a,b}` or `{1..9}`."""
    for at, part in enumerate(word):
        if isinstance(part, Text) and not part.is_quoted and (found := _BRACES.search(part.value)):
            items = found[3].split(",") if found[3] else range(int(found[1]), int(found[2]) + 1)[:_MOST_OF_A_RANGE]
            before, after = part.value[: found.start()], part.value[found.end() :]
            return [[*word[:at], Text(f"{before}{item}{after}"), *word[at + 1 :]] for item in items]
    return [word]
