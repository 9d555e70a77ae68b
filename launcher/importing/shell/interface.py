"""What builtins and programs may use of the shell that runs them."""

import io
from collections.abc import Iterable
from typing import Protocol

from launcher.importing.command import Command
from launcher.importing.shell.state import Scope
from launcher.importing.shell.syntax import Block
from launcher.importing.shell.words import Words


class Caller(Protocol):
    @property
    def scope(self) -> Scope: ...

    @property
    def stdin(self) -> io.StringIO: ...

    @property
    def stdout(self) -> io.StringIO: ...

    @property
    def is_substitution(self) -> bool: ...

    @property
    def words(self) -> Words: ...

    def command(self, words: Iterable[str] = ()) -> Command: ...

    def follow(self, text: str, file: str, first_line: int = 1) -> None: ...

    def run(self, statements: Block) -> int: ...
