"""The tree of a script. Nodes are compared by identity, so that two tests with the same text stay apart."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import dataclass_transform

from launcher.errors import ConfigError


class NotShell(ConfigError):
    pass


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
class Node:
    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False)(cls)


Word = Sequence[Node]  # The nodes are Text, DoubleQuoted, Parameter, Substitution and Arithmetic.


class Text(Node):
    value: str
    is_quoted: bool = False


class DoubleQuoted(Node):
    parts: Word


class Parameter(Node):
    """`${` sign name `[`index`]` operator operand, and after a second `/` or `:` more."""

    name: str
    sign: str = ""
    index: Word | None = None
    operator: str = ""
    operand: Word = ()
    more: Word | None = None


class Substitution(Node):
    body: "Block"
    is_file: bool = False  # It is true for `<(…)`.


class Arithmetic(Node):
    """Within a word its value, and as a command its truth."""

    expression: Word


class Assignment(Node):
    name: str
    index: Word | None
    appends: bool
    value: Word = ()
    items: Sequence[tuple[Word | None, Word]] | None = None  # An array has items, each perhaps with its index.


class Redirection(Node):
    descriptor: str
    operator: str
    word: list[Node] = field(default_factory=list)  # A here-document's arrives once its line has been read.


class Statement(Node):
    command: Node
    line: int
    redirections: Sequence[Redirection] = ()
    is_negated: bool = False


Block = Sequence[Statement]


class Call(Node):
    assignments: Sequence[Assignment]
    words: Sequence[Word]


class Declaration(Node):
    """`export`, `local` and their kin, whose assignments are not split into words."""

    keyword: str
    arguments: Sequence[Assignment | Word]


class Function(Node):
    name: str
    body: Statement


class Group(Node):
    body: Block
    is_subshell: bool = False


class Test(Node):
    """One comparison within `[[ … ]]`."""

    operator: str
    left: Word
    right: Word | None = None


class Joined(Node):
    operator: str  # It is one of &&, || and |.
    left: Statement
    right: Statement


class If(Node):
    condition: Block
    then: Block
    otherwise: Block


class Branch(Node):
    patterns: Sequence[Word]
    body: Block


class Case(Node):
    word: Word
    branches: Sequence[Branch]


class For(Node):
    name: str
    items: Sequence[Word]
    body: Block


class While(Node):
    condition: Block
    body: Block
    is_until: bool = False
    step: Block = ()  # This is the third part of `for ((…))`.


def walk(tree: object) -> Iterator[Node]:
    if isinstance(tree, Node):
        yield tree
        yield from walk(list(vars(tree).values()))
    elif isinstance(tree, list | tuple):
        for branch in tree:
            yield from walk(branch)
