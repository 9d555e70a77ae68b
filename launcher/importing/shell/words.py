"""From a word to its text: braces, splitting, and `$X` with the many forms of `${X…}`."""

import glob
import re
import shlex
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from launcher.config.expansion import check_length
from launcher.importing import deferred
from launcher.importing.shell import arithmetic, syntax
from launcher.importing.shell.state import Ended, Scope
from launcher.importing.shell.syntax import Block, Node, Parameter, Text, Word

_JSON_OPENING = re.compile(r"(--?[\w.-]+=)?[\[{]+")
_BRACES = re.compile(r"\{(?:([0-9]{1,9})\.\.([0-9]{1,9})|([^{},]*(?:,[^{},]*)+))\}")
_MOST_OF_A_RANGE = 100  # A longer one counts the tries of a wait.
_CLASSES = {"space": r"\s", "blank": r" \t", "digit": r"\d", "alpha": "a-zA-Z", "alnum": r"a-zA-Z\d"}
_OF_ONE_START = ("$", "!", "RANDOM", "PPID", "BASHPID", "HOSTNAME")
_SEARCH_PATHS = ("LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONPATH")  # They grow from whatever the caller has at the start.


class _Piece(NamedTuple):
    text: str
    # Only what was expanded is split, and a gap parts an array's items.
    kind: Literal["quoted", "bare", "expanded", "gap"]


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
                tilde = r"(?<![^:])~(?=/|$)" if is_first else r"(?<=:)~(?=/)"
                yield _Piece(re.sub(tilde, lambda _: home, value), "bare")
            case syntax.DoubleQuoted(parts):
                yield from self._pieces(parts, True) if parts else [_Piece("", "quoted")]
            case syntax.Parameter() if (items := expand(self, part, quoted)) is not None:
                for at, item in enumerate(items):
                    if at:
                        yield _Piece(" ", "gap")
                    yield _Piece(item, kind)
            case syntax.Parameter(operand=operand):  # The word of `${X:-word}` has quotes of its own, which count.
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
    """Expand the first `{a,b}` or `{1..9}`."""
    for at, part in enumerate(word):
        if isinstance(part, Text) and not part.is_quoted and (found := _BRACES.search(part.value)):
            items = found[3].split(",") if found[3] else range(int(found[1]), int(found[2]) + 1)[:_MOST_OF_A_RANGE]
            before, after = part.value[: found.start()], part.value[found.end() :]
            return [[*word[:at], Text(f"{before}{item}{after}"), *word[at + 1 :]] for item in items]
    return [word]


def position(words: Words, name: str, index: Word | None) -> str:
    if index is None or name in words.scope.associative:
        return words.text(index) or "0"
    number = arithmetic.number(words.scope, words.text(index))
    return str(number + len(words.scope.items(name) or {}) if number < 0 else number)


def expand(words: Words, node: Parameter, quoted: bool) -> list[str] | None:
    """Return its items. None where its operand stands in for them."""
    scope, name = words.scope, node.name
    subscript = name if node.index is None else words.text(node.index)
    is_list = subscript in ("@", "*")
    if node.sign == "!" and node.operator in ("@", "*") and not node.operand:
        return sorted(other for other in scope.variables if other.startswith(name))
    if node.sign == "!" and not is_list:
        name = scope.get(name)
    items = scope.items(name) or {}
    if is_list:
        values = list(items if node.sign == "!" else items.values())
    else:
        values = [items[at] for at in [position(words, name, node.index)] if at in items]
    if not values and name in deferred.ALWAYS_SET:
        values = [deferred.reference(name)]
    if node.sign == "#":
        return [str(len(values) if is_list else len("".join(values)))]
    if node.operator[-1:] in ("-", "=", "+", "?"):
        return _choose(words, node, name, values, is_list)
    if not values and not is_list:
        values = [""] if node.index or name in scope.variables else [_from_outside(name)]
    if node.operator == ":" and is_list:
        values = ([scope.script, *values] if node.index is None else values)[_slice(words, node)]
    elif node.operator:
        values = [_edit(words, node, value) for value in values]
    return [scope.get("IFS")[:1].join(values)] if subscript == "*" and quoted else values


def _from_outside(name: str) -> str:
    return deferred.unknown(f"${name}") if name in _OF_ONE_START else deferred.reference(name)


def _choose(words: Words, node: Parameter, name: str, values: list[str], is_list: bool) -> list[str] | None:
    """Expand `${X:-d}` and its kin."""
    action = node.operator[-1]
    if not values and name in _SEARCH_PATHS and (action == "+" or not node.operand):
        return [deferred.reference(name, node.operator + words.text(node.operand) if action == "+" else "-")]
    is_empty = not any(values) or all(map(deferred.is_unset, values))
    is_missing = not values or (is_empty and node.operator.startswith(":"))
    if action == "+":
        return None if not is_missing else [] if is_list else [""]
    if not is_missing:
        return values
    if action == "=":
        words.scope.assign(name, value := words.text(node.operand))
        return [value]
    if action == "?" and words.scope.trace.is_env_file:
        words.scope.trace.printed.clear()
        words.scope.trace.printed.append(words.text(node.operand))
        raise Ended(f"{words.scope.where}: {name} is not set")
    return [_from_outside(name)] if action == "?" else None


def _slice(words: Words, node: Parameter) -> slice:
    start, length = (arithmetic.number(words.scope, words.text(part)) for part in (node.operand, node.more))
    reaches_the_end = node.more is None or start < 0 <= start + length
    return slice(start, None if reaches_the_end else length if length < 0 else start + length)


def _edit(words: Words, node: Parameter, value: str) -> str:
    if source := deferred.unknown_in(value) or next((f"${name}" for name in deferred.unset_in(value)), ""):
        return deferred.unknown(source)
    operator, value = node.operator, deferred.here(value)
    if operator == ":":
        return value[_slice(words, node)]
    if operator[0] == "/":
        regex = {"/#": "^{}", "/%": r"{}\Z"}.get(operator, "{}").format(words.regex(node.operand))
        return re.sub(regex, lambda _: words.text(node.more), value, count=int(operator != "//")) if regex else value
    if operator[0] in "#%":
        pattern, cuts = re.compile(words.regex(node.operand)), range(len(value) + 1)
        for cut in reversed(cuts) if operator in ("##", "%") else cuts:
            if pattern.fullmatch(value[:cut] if operator[0] == "#" else value[cut:]):
                return value[cut:] if operator[0] == "#" else value[:cut]
        return value
    if operator[0] in "^,":
        changed = value.upper() if operator[0] == "^" else value.lower()
        return changed if len(operator) == 2 else changed[:1] + value[1:]
    return shlex.quote(value) if words.text(node.operand) == "Q" else deferred.unknown(f"${{{node.name}@…}}")
