"""What a shell holds while it follows a script, and what is learnt on the way."""

import os
import time
from collections import deque
from dataclasses import dataclass, field, replace

from launcher.config.expansion import check_length
from launcher.importing.command import Command
from launcher.importing.shell.syntax import Node, Statement

Items = dict[str, str]  # An array has items by index, and a plain variable has the one item "0".
TIME_LIMIT = 60
_MOST_STEPS, _MOST_PRINTS = 30_000, 20


class Ended(Exception):
    """`exit`, or something else that ends a shell. Its argument says where."""


class Returned(Ended):
    pass


class LeftLoop(Ended):
    pass


class NextPass(LeftLoop):
    pass


@dataclass
class Trace:
    """One pass over a script, shared with its subshells."""

    reversed_tests: frozenset[Node] = frozenset()  # These tests are taken the other way, to get past a guard.
    is_env_file: bool = False
    started: list[Command] = field(default_factory=list)
    asked: list[Command] = field(default_factory=list)  # These commands stand within `$(…)`.
    written: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    assigned: dict[str, str] = field(default_factory=dict)  # Every variable that was set is here, in order.
    read: set[str] = field(default_factory=set)
    tests: list[Node] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # The tests so far depended on these facts outside the script.
    failures: list[str] = field(default_factory=list)  # These programs were asked for output, and gave none.
    # This was printed since the last test, such as the complaint of a guard.
    printed: deque[str] = field(default_factory=lambda: deque(maxlen=_MOST_PRINTS))
    deadline: float = field(default_factory=lambda: time.monotonic() + TIME_LIMIT)
    steps: int = 0

    def step(self) -> None:
        self.steps += 1
        if self.steps > _MOST_STEPS or time.monotonic() > self.deadline:
            raise ValueError(f"it goes past the limit of {_MOST_STEPS:,} steps or {TIME_LIMIT} s")


@dataclass
class Scope:
    """What a subshell gets a copy of."""

    trace: Trace
    folder: str
    script: str  # This is $0.
    arguments: list[str]
    environment: str = ""
    variables: dict[str, Items] = field(default_factory=dict)
    exported: set[str] = field(default_factory=set)
    associative: set[str] = field(default_factory=set)
    functions: dict[str, Statement] = field(default_factory=dict)
    # Each function in progress keeps the values that its `local` hides.
    shadowed: list[dict[str, Items | None]] = field(default_factory=list)
    removed: tuple[str, ...] = ()  # `unset` also takes a variable of the caller's away.
    earlier_folders: tuple[str, ...] = ()  # `pushd` keeps these.
    exports_all: bool = False
    file: str = ""  # This file is being read.
    line: int = 0
    status: int = 0

    @property
    def where(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"

    def copy(self) -> "Scope":
        return replace(
            self, variables=dict(self.variables), exported=set(self.exported), functions=dict(self.functions),
            shadowed=[{}],
        )  # fmt: skip

    def items(self, name: str) -> Items | None:
        if name in ("@", "*"):
            return {str(at): word for at, word in enumerate(self.arguments)}
        if name.isdigit():
            given = [self.script, *self.arguments]
            return {"0": given[int(name)]} if int(name) < len(given) else None
        if name in self.variables:
            self.trace.read.add(name)
            return self.variables[name]
        own = {
            "#": len(self.arguments), "?": self.status, "-": "hB", "PWD": self.folder, "BASH_SOURCE": self.file,
            "BASH_VERSION": "5.2", "UID": os.getuid(), "EUID": os.getuid(),
            "OSTYPE": "linux-gnu", "SECONDS": 0, "OPTIND": 1, "IFS": " \t\n",
        }  # fmt: skip
        return {"0": str(own[name])} if name in own else None

    def get(self, name: str) -> str:
        return (self.items(name) or {}).get("0", "")

    def assign(self, name: str, value: str | Items) -> None:
        items = {"0": value} if isinstance(value, str) else value
        check_length(sum(len(item) + 1 for item in items.values()) - 1)
        self.variables[name] = items
        self.trace.assigned[name] = items.get("0", "")
        if self.exports_all:
            self.exported.add(name)

    def environ(self) -> dict[str, str]:
        # The caller exports these, so an assignment to one reaches programs without `export`.
        exported = {*self.exported, "PATH", "HOME"}
        return {name: items.get("0", "") for name, items in self.variables.items() if name in exported}
