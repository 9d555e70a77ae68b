"""`[ … ]` and `[[ … ]]`. Tests of files look at this machine."""

import os
import re
from collections.abc import Callable

from launcher.importing import deferred
from launcher.importing.shell.arithmetic import OPERATIONS
from launcher.importing.shell.state import Scope
from launcher.importing.shell.syntax import Test
from launcher.importing.shell.words import Words

_NUMERIC = {"-eq": "==", "-ne": "!=", "-lt": "<", "-le": "<=", "-gt": ">", "-ge": ">="}
_OF_FILES: dict[str, Callable[[str], bool]] = {"-d": os.path.isdir, "-f": os.path.isfile, "-L": os.path.islink}


def _known(scope: Scope, text: str) -> str:
    if source := deferred.unknown_in(text):
        scope.trace.doubts.append(source)
    return deferred.here(text)


def _unary(scope: Scope, operator: str, operand: str) -> bool:
    text = _known(scope, operand)
    if operator in ("-z", "-n"):
        return bool(text) == (operator == "-n")
    if operator in ("-v", "-t", "-o"):
        return text in scope.variables
    path = deferred.here(deferred.absolute(scope.folder, text))
    scope.trace.doubts.append(f"the file {deferred.shown(operand)}")
    return bool(text) and (path in scope.trace.written or _OF_FILES.get(operator, os.path.exists)(path))


def _binary(scope: Scope, left: str, operator: str, right: str) -> bool:
    left, right = _known(scope, left), _known(scope, right)
    if operator in _NUMERIC:
        are_numbers = all(re.fullmatch(r"\s*-?[0-9]{1,20}\s*", side) for side in (left, right))
        return are_numbers and bool(OPERATIONS[_NUMERIC[operator]](int(left), int(right)))
    return {"!=": left != right, "<": left < right, ">": left > right}.get(operator, left == right)


def single_bracket(scope: Scope, words: list[str]) -> bool:
    for joint, combine in (("-o", any), ("-a", all)):
        if len(words) > 3 and joint in words[1:]:
            at = words.index(joint, 1)
            return combine(single_bracket(scope, side) for side in (words[:at], words[at + 1 :]))
    match words:
        case ["!", *rest] if rest and (len(rest) != 2 or rest[0] not in ("=", "==", "!=")):
            return not single_bracket(scope, rest)
        case ["(", *rest, ")"]:
            return single_bracket(scope, rest)
        case [left, operator, right]:
            return _binary(scope, left, operator, right)
        case [operator, operand]:
            return _unary(scope, operator, operand)
    return bool(_known(scope, "".join(words)))


def double_bracket(words: Words, test: Test) -> bool:
    scope, left = words.scope, words.text(test.left)
    if test.right is None:
        return _unary(scope, test.operator, left)
    if test.operator in ("=", "==", "!="):
        return bool(re.fullmatch(words.regex(test.right), _known(scope, left))) != (test.operator == "!=")
    if test.operator == "=~":
        found = re.search(words.regex(test.right, is_glob=False), _known(scope, left))
        groups = [found[0], *found.groups("")] if found else []
        scope.variables["BASH_REMATCH"] = {str(at): group for at, group in enumerate(groups)}
        return bool(found)
    return _binary(scope, left, test.operator, words.text(test.right))
