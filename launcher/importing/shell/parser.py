"""Bash's grammar, as far as start scripts use it.

tree-sitter-bash is made for highlighting, and misreads some common words without an error. Here that would be a wrong
config.
"""

import functools
from collections.abc import Callable

from launcher.importing.shell import syntax
from launcher.importing.shell.scanner import Scanner
from launcher.importing.shell.syntax import Arithmetic, Assignment, Block, Node, Redirection, Statement, Text, Word

_ALONE = r"(?=[\s;&|<>()]|\Z)"  # One of these must follow a keyword.
_CLOSERS = rf"(then|elif|else|fi|do|done|esac|\}}){_ALONE}"
_DECLARATIONS = rf"(export|local|declare|typeset|readonly){_ALONE}"


@functools.cache
def parse(text: str, label: str, first_line: int = 1) -> Block:
    """The cache keeps each node's identity from one pass over a script to the next."""
    return _Parser(text, label, first_line).block()


class _Parser(Scanner):
    def block(self, *ends: str) -> Block:
        statements: list[Statement] = []
        while True:
            self._skip(lines=True)
            if self._sees("|".join((r"\Z", *ends))):
                return statements
            statements.append(self._chain(r"&&|\|\|", self._pipeline))
            if not (self._take(r";(?![;&])|&") or self._sees("|".join((r"\n|\Z", *ends)))):
                raise self._error(f"a {self._text[self._at]!r} is out of place")

    def _keyword(self, word: str) -> bool:
        self._skip(lines=True)
        return bool(self._take(word + _ALONE))

    def _until(self, keyword: str, opener: str) -> Block:
        line, body = self._line, self.block(_CLOSERS)
        if not self._keyword(keyword):
            raise self._error(f"this {opener} lacks its {keyword}", line)
        return body

    def _chain(self, operators: str, operand: Callable[[], Statement]) -> Statement:
        left = operand()
        self._skip()
        while found := self._take(operators):
            self._skip(lines=True)
            left = Statement(syntax.Joined(found[0].replace("|&", "|"), left, operand()), left.line)
            self._skip()
        return left

    def _pipeline(self) -> Statement:
        self._take(r"time[ \t]+(-p[ \t]+)?")
        is_negated = self._keyword("!")
        statement = self._chain(r"\|&|\|(?!\|)", self._statement)
        return Statement(syntax.Group([statement]), statement.line, is_negated=True) if is_negated else statement

    def _statement(self) -> Statement:
        self._skip(lines=True)
        line, redirections = self._line, list[Redirection]()
        command = self._compound() or self._simple(redirections)
        while self._redirection(redirections):
            pass
        return Statement(command, line, redirections)

    def _compound(self) -> Node | None:
        if found := self._take(r"function[ \t]+([^\s(]+)(?:[ \t]*\(\))?|([\w:.-]+)[ \t]*\([ \t]*\)"):
            return syntax.Function(found[1] or found[2], self._statement())
        if self._take(r"\(\("):
            return Arithmetic(self._arithmetic())
        if self._take(r"\("):
            line, body = self._line, self.block(r"\)")
            self._close(")", "(", line)
            return syntax.Group(body, is_subshell=True)
        if not (found := self._take(rf"(\{{|\[\[|if|while|until|for|case){_ALONE}")):
            return None
        match found[0]:
            case "{":
                return syntax.Group(self._until("}", "{"))
            case "[[":
                return self._tests("]]", "[[")
            case "while" | "until":
                return syntax.While(self._until("do", found[0]), self._until("done", "do"), found[0] == "until")
        return {"if": self._if, "for": self._for, "case": self._case}[found[0]]()

    def _if(self) -> Node:
        line, condition, then = self._line, self._until("then", "if"), self.block(_CLOSERS)
        if self._keyword("elif"):
            line = self._line
            return syntax.If(condition, then, [Statement(self._if(), line)])
        otherwise = self.block(_CLOSERS) if self._keyword("else") else []
        if not self._keyword("fi"):
            raise self._error("this if lacks its fi", line)
        return syntax.If(condition, then, otherwise)

    def _for(self) -> Node:
        line = self._line
        if found := self._take(r"\s*\(\(([^;]*);([^;]*);(.*?)\)\)[ \t]*;?"):
            start, test, step = (
                Statement(Arithmetic(self._inner(part.strip() or "1")._quoted("")), line) for part in found.groups()
            )
            self._until("do", "for")
            return syntax.Group([start, Statement(syntax.While([test], self._until("done", "do"), step=[step]), line)])
        if not (found := self._take(r"\s*(\w+)")):
            raise self._error("this for names no variable")
        items = self._words() if self._keyword("in") else [[syntax.DoubleQuoted([syntax.Parameter("@")])]]
        self._take(";")
        self._until("do", "for")
        return syntax.For(found[1], items, self._until("done", "do"))

    def _words(self) -> list[Word]:
        self._skip()
        words: list[Word] = []
        while word := self._word():
            words.append(word)
            self._skip()
        return words

    def _case(self) -> Node:
        self._skip()
        line, word, branches = self._line, self._word(), []
        has_in = self._keyword("in")
        while not self._keyword("esac"):
            self._take(r"\(")
            patterns = self._words()
            while self._take(r"\|"):
                patterns += self._words()
            if not (has_in and self._take(r"\)")):
                raise self._error("this case lacks its in, a ) or its esac", line)
            branches.append(syntax.Branch(patterns, self.block(r";;|;&", _CLOSERS)))
            self._take(r";;&?|;&")
        return syntax.Case(word, branches)

    def _tests(self, closer: str, opener: str) -> Node:
        tests = self._chain(r"\|\|", lambda: self._chain("&&", self._test))
        self._skip(lines=True)
        self._close(closer, opener)
        return syntax.Group([tests])

    def _test(self) -> Statement:
        if self._keyword("!"):
            return Statement(syntax.Group([self._test()]), self._line, is_negated=True)
        if self._take(r"\("):
            return Statement(self._tests(")", "("), self._line)
        unary, left = self._take(r"(-[a-zA-Z])[ \t]+(?![=!]=|= )"), self._word()
        self._skip()
        if unary or not (binary := self._take(r"(=~|[=!]?=|[<>]|-[a-z]{2})[ \t]+")):
            return Statement(syntax.Test(unary[1] if unary else "-n", left), self._line)
        return Statement(syntax.Test(binary[1], left, self._balanced(" \t\n")), self._line)

    def _simple(self, redirections: list[Redirection]) -> Node:
        if found := self._sees(_CLOSERS):
            raise self._error(f"a {found[0]} is out of place")
        start, assignments, words = self._at, list[Assignment](), list[Word]()
        declaration, arguments = self._take(_DECLARATIONS), list[Assignment | Word]()
        while True:
            if self._redirection(redirections):
                continue
            if (declaration or not words) and (assignment := self._assignment()):
                assignments.append(assignment)
                arguments.append(assignment)
            elif word := self._word():
                words.append(word)
                arguments.append(word)
            elif self._at == start:
                raise self._error("a command is missing")
            else:
                return syntax.Declaration(declaration[0], arguments) if declaration else syntax.Call(assignments, words)

    def _assignment(self) -> Assignment | None:
        if not (found := self._take(r"[A-Za-z_][A-Za-z0-9_]*(?=(?:\[[^=\n]*?\])?\+?=)")):
            return None
        index, appends = self._index(), bool(self._take(r"\+"))
        self._take("=")
        if not self._take(r"\("):
            return Assignment(found[0], index, appends, self._word())
        line, items = self._line, list[tuple[Word | None, Word]]()
        while True:
            self._skip(lines=True)
            if self._sees(r"\[[^\]\n]+\]="):
                position = self._index()
                self._take("=")
                items.append((position, self._word()))
            elif word := self._word():
                items.append((None, word))
            else:
                self._close(")", "(", line)
                return Assignment(found[0], index, appends, items=items)

    def _redirection(self, redirections: list[Redirection]) -> bool:
        self._skip()
        if not (found := self._take(r"([0-9]*|\{\w+\})(<<<|<<-?|&>>?|>>|>\||[<>]&|<>|[<>](?!\())")):
            return False
        self._skip()
        if not (word := self._word()):
            raise self._error(f"a {found[2]} names no file")
        is_document = found[2] in ("<<", "<<-")
        redirections.append(Redirection(found[1], found[2], [] if is_document else word))
        if is_document:
            texts = [part for part in syntax.walk(word) if isinstance(part, Text)]
            delimiter, is_literal = "".join(text.value for text in texts), any(text.is_quoted for text in texts)
            self._documents.append((redirections[-1].word, delimiter, is_literal, found[2] == "<<-"))
        return True
