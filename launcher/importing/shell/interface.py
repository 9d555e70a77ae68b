"""What builtins and programs may use of the shell that runs them."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from launcher.importing.command import Command
from launcher.importing.shell.state import Scope
from launcher.importing.shell.syntax import Block
from launcher.importing.shell.words import Words


@dataclass(frozen=True)
class Caller(ABC):
    origin: Command  # This command started the shell.
    scope: Scope
    stdin: io.StringIO = field(default_factory=io.StringIO)
    stdout: io.StringIO = field(default_factory=io.StringIO)
    is_substitution: bool = False

    @property
    def words(self) -> Words:
        return Words(self.scope, self._output_of)

    def command(self, words: Iterable[str] = ()) -> Command:
        """Return the command as it would be started from here."""
        scope = self.scope
        return replace(
            self.origin, words=tuple(words), variables=scope.environ(), folder=scope.folder,
            environment=scope.environment, removed=(*self.origin.removed, *scope.removed),
            stdin=self.stdin.getvalue(), written=dict(scope.trace.written),
        )  # fmt: skip

    @abstractmethod
    def follow(self, text: str, file: str, first_line: int = 1) -> None: ...

    @abstractmethod
    def run(self, statements: Block) -> int: ...

    @abstractmethod
    def _output_of(self, statements: Block) -> str: ...
