"""Statements, one after another: branches, loops, functions, pipes and redirections."""

import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from launcher.config.envfile import MAX_FILE_BYTES
from launcher.errors import ConfigError
from launcher.importing import deferred
from launcher.importing.command import Command
from launcher.importing.shell import arithmetic, assignments, builtins, conditions, streams, syntax
from launcher.importing.shell.interface import Caller
from launcher.importing.shell.parser import parse
from launcher.importing.shell.state import Ended, LeftLoop, NextPass, Scope, Trace
from launcher.importing.shell.syntax import Block, Node, Statement

_MOST_TRIES = 8  # This ends a loop that starts programs again and again.


class Shell(Caller):
    """Redirections make a new one around the same Scope."""

    @classmethod
    def start(cls, origin: Command, script: str, arguments: Iterable[str], trace: Trace) -> "Shell":
        trace.written |= origin.written
        variables = {name: {"0": value} for name, value in origin.variables.items()}
        scope = Scope(trace, origin.folder, script, list(arguments), origin.environment, variables, set(variables))
        return cls(origin, scope)

    def follow(self, text: str, file: str, first_line: int = 1) -> None:
        outer, self.scope.file = self.scope.file, file
        try:
            self.run(parse(text, file, first_line))
        except RecursionError:
            raise ConfigError(f"{self.scope.where}: functions, files or brackets nest without end.") from None
        except (ValueError, re.error) as error:
            raise ConfigError(f"{self.scope.where}: cannot follow this: {error}.") from None
        finally:
            self.scope.file = outer

    def run(self, statements: Block) -> int:
        for statement in statements:
            self.scope.trace.step()
            self.scope.line = statement.line
            if self.stdout.tell() > MAX_FILE_BYTES:
                raise ValueError("it prints more than the limit of 1 MiB")
            status = self._redirected(statement)
            self.scope.status = int(not status) if statement.is_negated else status
        return self.scope.status if statements else 0

    def _subshell(self, statements: Block) -> int:
        shell = replace(self, scope=self.scope.copy())
        with suppress(Ended):
            shell.run(statements)
        return shell.scope.status

    def _output_of(self, statements: Block) -> str:
        shell, failures = replace(self, stdout=io.StringIO(), is_substitution=True), self.scope.trace.failures
        before = len(failures)
        self.scope.status = shell._subshell(statements)
        output = shell.stdout.getvalue()
        return deferred.unknown(failures[-1]) if len(failures) > before and not output.strip() else output

    def _redirected(self, statement: Statement) -> int:
        shell, target, appends = self, "", False
        for redirection in statement.redirections:
            operator, text = redirection.operator, self.words.text(redirection.word)
            if operator.startswith("<"):
                if operator == "<<<":
                    text += "\n"
                elif not operator.startswith("<<"):
                    text = streams.content(self, text)
                shell = replace(shell, stdin=io.StringIO(text))
            elif redirection.descriptor in ("", "1"):
                shell, appends = replace(shell, stdout=io.StringIO()), operator.endswith(">>")
                target = "" if operator == ">&" else text
        status = shell._command(statement.command)
        if target:
            streams.write(self, target, shell.stdout.getvalue(), appends)
        return status

    def _command(self, node: Node) -> int:
        match node:
            case syntax.Call([], []):  # `$(< file)` has a call without words.
                self.stdout.write(self.stdin.read())
            case syntax.Call():
                return builtins.call(self, node)
            case syntax.Declaration():
                assignments.declare(self.words, node)
            case syntax.Function(name, function):
                self.scope.functions[name] = function
            case syntax.Group(body, is_subshell):
                return self._subshell(body) if is_subshell else self.run(body)
            case syntax.Test():
                return int(not conditions.double_bracket(self.words, node))
            case syntax.Arithmetic(expression):
                return int(not arithmetic.number(self.scope, self.words.text(expression)))
            case syntax.Joined("|", left, right):
                piped = replace(self, stdout=io.StringIO())._output_for_pipe(left)
                return replace(self, stdin=io.StringIO(piped))._subshell([right])
            case syntax.Joined(operator, left, right):
                succeeded = self._test(node, [left], [right])
                return self.run([right]) if succeeded == (operator == "&&") else self.scope.status
            case syntax.If(condition, then, otherwise):
                return self.run(then if self._test(node, condition, [*then, *otherwise]) else otherwise)
            case syntax.Case():
                return self._case(node)
            case syntax.For() | syntax.While():
                with suppress(LeftLoop):
                    for _ in self._items(node) if isinstance(node, syntax.For) else self._passes(node):
                        with suppress(NextPass):
                            self.run(node.body)
        return 0

    def _output_for_pipe(self, statement: Statement) -> str:
        failures = self.scope.trace.failures
        before = len(failures)
        self._subshell([statement])
        return deferred.unknown(failures[-1]) if len(failures) > before else self.stdout.getvalue()

    def _test(self, node: Node, condition: Block, branches: Block) -> bool:
        scope, trace = self.scope, self.scope.trace
        before, where, is_reversed = len(trace.doubts), scope.where, node in trace.reversed_tests
        self.run(condition)
        scope.status = int(not scope.status) if is_reversed else scope.status
        trace.tests.append(node)
        trace.printed.clear()
        if (is_reversed or len(trace.doubts) > before) and not self.is_substitution and _sets_something(branches):
            why = "since no engine starts otherwise" if is_reversed else f"though it depends on {trace.doubts[-1]}"
            taken = "false" if scope.status else "true"
            trace.notes.append(f"the other outcome of the test at {where}: it was taken as {taken}, {why}")
        return not scope.status

    def _case(self, node: syntax.Case) -> int:
        trace, text = self.scope.trace, self.words.text(node.word)
        trace.tests += reversed(node.branches)  # The latest test is reversed first, and the first case is likeliest.
        forced = [branch for branch in node.branches if branch in trace.reversed_tests]
        for branch in forced or node.branches:
            if forced or any(re.fullmatch(self.words.regex(word), deferred.here(text)) for word in branch.patterns):
                if forced or deferred.unknown_in(text):
                    taken, advice = self.words.text(branch.patterns[0]), "A script's arguments go after --"
                    trace.notes.append(f"the other cases at {self.scope.where}: {taken!r} was taken. {advice}")
                return self.run(branch.body)
        return 0

    def _items(self, node: syntax.For) -> Iterator[None]:
        for item in self.words.fields(*node.items):
            self.scope.variables[node.name] = {"0": item}
            yield

    def _passes(self, node: syntax.While) -> Iterator[None]:
        trace, where, tries = self.scope.trace, self.scope.where, 0
        while tries < _MOST_TRIES:
            doubts, unread = len(trace.doubts), (self.stdin.tell(), len(self.scope.arguments))
            goes_on = (self.run(node.condition) == 0) != node.is_until
            if len(trace.doubts) > doubts:  # It waits for something, which is taken to have come.
                if _sets_something(node.body):
                    trace.notes.append(f"the loop at {where}: it was skipped, since it depends on {trace.doubts[-1]}")
                return
            if not goes_on:
                return
            yield
            self.run(node.step)
            tries += len(trace.doubts) > doubts and unread == (self.stdin.tell(), len(self.scope.arguments))


def _sets_something(branches: Block) -> bool:
    return any(
        isinstance(node, syntax.Assignment)
        or (isinstance(node, syntax.Text) and node.value in ("source", ".", "serve", "run", "-m"))
        for node in syntax.walk(branches)
    )
