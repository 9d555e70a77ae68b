"""`$((…))` and `((…))`, once their `$` has been expanded."""

import operator
import re
from collections.abc import Callable

from launcher.importing import deferred
from launcher.importing.shell.state import Scope

_BITS = 64
# From the loosest to the tightest.
_LEVELS: list[dict[str, Callable[[int, int], int]]] = [
    {"||": lambda a, b: bool(a or b)},
    {"&&": lambda a, b: bool(a and b)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"<<": lambda a, b: a << b % _BITS, ">>": lambda a, b: a >> b % _BITS},
    {"+": operator.add, "-": operator.sub},
    {
        "*": operator.mul,
        "/": lambda a, b: abs(a) // abs(b) * (-1 if a * b < 0 else 1),  # Division rounds towards zero, as in C.
        "%": lambda a, b: abs(a) % abs(b) * (-1 if a < 0 else 1),
    },
    {"**": lambda a, b: pow(a, abs(b), 2**_BITS)},
]
OPERATIONS = {symbol: operation for level in _LEVELS for symbol, operation in level.items()}
_TOKEN = re.compile(r"[\w#]+|\+\+|--|\*\*|<<|>>|&&|\|\||[-+*/%<>=!]=|\S")


def text(scope: Scope, expression: str) -> str:
    tokens = [*_TOKEN.findall(deferred.here(expression)), ""]
    try:
        result = _expression(scope, tokens) if tokens[0] else 0
        if tokens == [""] and not deferred.unset_in(expression):
            return str(result)
    except (ValueError, IndexError, ZeroDivisionError):
        pass
    values = (scope.get(name) for name in re.findall(r"[A-Za-z_]\w*", expression))
    source = deferred.unknown_in(expression + "".join(values)) or f"the arithmetic at {scope.where}"
    scope.trace.doubts.append(source)
    return deferred.unknown(source)


def number(scope: Scope, expression: str) -> int:
    """Return the number, or zero for what is not known."""
    return 0 if deferred.unknown_in(found := text(scope, expression)) else int(found)


def _expression(scope: Scope, tokens: list[str]) -> int:
    """Take its tokens off the front."""
    if tokens[0].isidentifier() and re.fullmatch(r"[-+*/%]?=", tokens[1]):
        name, symbol, value = tokens.pop(0), tokens.pop(0), _expression(scope, tokens)
        return _store(scope, name, value if symbol == "=" else OPERATIONS[symbol[0]](_variable(scope, name), value))
    value = _binary(scope, tokens, 0)
    if tokens[0] == "?":
        _, if_true, _, if_false = tokens.pop(0), _expression(scope, tokens), tokens.pop(0), _expression(scope, tokens)
        return if_true if value else if_false
    return value


def _binary(scope: Scope, tokens: list[str], level: int) -> int:
    if level == len(_LEVELS):
        return _operand(scope, tokens)
    value = _binary(scope, tokens, level + 1)
    while tokens[0] in _LEVELS[level]:
        value = OPERATIONS[tokens.pop(0)](value, _binary(scope, tokens, level + 1))
        value = (value + 2 ** (_BITS - 1)) % 2**_BITS - 2 ** (_BITS - 1)
    return value


def _operand(scope: Scope, tokens: list[str]) -> int:
    token, steps = tokens.pop(0), {"++": 1, "--": -1}
    if token == "(":
        value, _ = _expression(scope, tokens), tokens.pop(0)
    elif token in steps:
        value = _store(scope, tokens[0], _variable(scope, tokens.pop(0)) + steps[token])
    elif token in ("-", "+", "!"):
        value = _operand(scope, tokens)
        value = {"-": -value, "+": value, "!": int(not value)}[token]
    elif token.isidentifier():
        value = _variable(scope, token)
        if tokens[0] in steps:
            _store(scope, token, value + steps[tokens.pop(0)])
        elif scope.items(token) is None:  # A shell takes 0, but the real caller, such as Slurm, would have set it.
            raise ValueError(token)
    else:
        value = int(token.removeprefix("10#"))
    return value


def _variable(scope: Scope, name: str) -> int:
    return int(scope.get(name) or 0)


def _store(scope: Scope, name: str, value: int) -> int:
    scope.assign(name, str(value))
    return value
