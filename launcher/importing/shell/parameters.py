"""`$X` and the many forms of `${X…}`."""

import re
import shlex
from typing import TYPE_CHECKING

from launcher.importing import deferred
from launcher.importing.shell import arithmetic
from launcher.importing.shell.state import Ended
from launcher.importing.shell.syntax import Parameter, Word

if TYPE_CHECKING:
    from launcher.importing.shell.words import Words

_OF_ONE_PROCESS = ("$", "!", "RANDOM", "PPID", "BASHPID")
_SEARCH_PATHS = ("LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONPATH")  # they grow from whatever the caller has at the start


def position(words: "Words", name: str, index: Word | None) -> str:
    if index is None or name in words.scope.associative:
        return words.text(index) or "0"
    number = arithmetic.number(words.scope, words.text(index))
    return str(number + len(words.scope.items(name) or {}) if number < 0 else number)


def expand(words: "Words", node: Parameter, quoted: bool) -> list[str] | None:
    """Its items. None where its operand stands in for them."""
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
    return deferred.unknown(f"${name}") if name in _OF_ONE_PROCESS else deferred.reference(name)


def _choose(words: "Words", node: Parameter, name: str, values: list[str], is_list: bool) -> list[str] | None:
    """`${X:-d}` and its kin."""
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
        raise Ended(f"{words.scope.where}: {name} is not set")
    return [_from_outside(name)] if action == "?" else None


def _slice(words: "Words", node: Parameter) -> slice:
    start, length = (arithmetic.number(words.scope, words.text(part)) for part in (node.operand, node.more))
    reaches_the_end = node.more is None or start < 0 <= start + length
    return slice(start, None if reaches_the_end else length if length < 0 else start + length)


def _edit(words: "Words", node: Parameter, value: str) -> str:
    if source := deferred.unknown_in(value) or next((f"${name}" for name in deferred.unset_in(value)), ""):
        return deferred.unknown(source)
    operator, value = node.operator, deferred.here(value)
    if operator == ":":
        return value[_slice(words, node)]
    if operator[0] == "/":
        regex = "^" * (operator == "/#") + words.regex(node.operand) + r"\Z" * (operator == "/%")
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
