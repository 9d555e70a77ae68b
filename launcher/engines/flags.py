"""An engine's flags as values. A Plan keeps them so, and nothing has to read a command line back."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from launcher.engines.catalogue import Catalogue
from launcher.storage import Json

_OPTION = re.compile(r"--?[A-Za-z]")
_LEVEL = re.compile(r"-O\d?")


@dataclass(frozen=True)
class Option:
    """One flag as it is given."""

    name: str  # This is the catalogue's name, however the flag was spelt.
    words: tuple[str, ...]
    values: tuple[str, ...] = ()
    member: str = ""  # The member of `--a.b` is `b`.
    is_negated: bool = False

    @classmethod
    def of(cls, name: str, *values: str) -> "Option":
        return cls(name, (f"--{name}", *values), values)

    @property
    def spelling(self) -> str:
        """The option as it was written, without a value. `-O3` holds its value, so it gets its long name."""
        written = self.words[0].partition("=")[0]
        return f"--{self.name}" if _LEVEL.fullmatch(written) else written

    def mapped(self, change: Callable[[str], str]) -> "Option":
        """Change each value, and keep the spelling."""
        if (values := tuple(map(change, self.values))) == self.values:
            return self
        words = (f"{self.spelling}={values[0]}", *values[1:]) if "=" in self.words[0] else (self.spelling, *values)
        return replace(self, words=words, values=values)


@dataclass(frozen=True)
class Flags:
    """A rank's flags, in the order of its command line."""

    options: tuple[Option, ...] = ()

    @classmethod
    def parse(cls, words: Iterable[str], catalogue: Catalogue | None = None) -> "Flags":
        """Read the words that a user has written, from the first option on."""
        return cls(tuple(_option(group, catalogue) for group in _groups(words)))

    @property
    def words(self) -> tuple[str, ...]:
        return tuple(word for option in self.options for word in option.words)

    def has(self, name: str) -> bool:
        """Return whether the flag is given, and not turned off again."""
        given = [option for option in self.options if option.name == name]
        return bool(given) and not given[-1].is_negated

    def values(self, name: str) -> list[str]:
        return [
            value for option in self.options if option.name == name and not option.member for value in option.values
        ]

    def value(self, name: str, default: str = "") -> str:
        return next(reversed(self.values(name)), default)

    def number(self, name: str, default: int = 1) -> int:
        return int(self.value(name) or default)

    def document(self, name: str) -> Json:
        """Return a JSON flag's object, with the members that are given one by one."""
        members = (option for option in self.options if option.name == name and option.member)
        return json_object(self.value(name)) | {option.member: " ".join(option.values) for option in members}

    def plus(self, *options: Option) -> "Flags":
        return Flags((*self.options, *options))

    def without(self, *names: str) -> "Flags":
        return Flags(tuple(option for option in self.options if option.name not in names))

    def replacing(self, new: Option) -> "Flags":
        return Flags(tuple(new if option.name == new.name else option for option in self.options))

    def mapped(self, change: Callable[[str], str], name: str | None = None) -> "Flags":
        """Change the values of one flag, or of all."""
        return Flags(tuple(option.mapped(change) if name in (None, option.name) else option for option in self.options))


def json_object(text: str) -> Json:
    """Anything but an object gives an empty one. A port that is chosen at the start may stand as a bare number."""
    for attempt in (text, re.sub(r"\$\{\w+\}", "0", text)):
        with suppress(ValueError, RecursionError):
            if isinstance(found := json.loads(attempt), dict):
                return found
    return {}


def is_option(word: str) -> bool:
    return bool(_OPTION.match(word))


def _groups(words: Iterable[str]) -> Iterator[list[str]]:
    group: list[str] = []
    for word in words:
        if is_option(word):
            if group:
                yield group
            group = [word]
        elif group:
            group.append(word)
    if group:
        yield group


def _option(words: list[str], catalogue: Catalogue | None) -> Option:
    spelling, equals, attached = words[0].partition("=")
    values = (attached, *words[1:]) if equals else tuple(words[1:])
    spelling, _, member = spelling.partition(".")
    if _LEVEL.fullmatch(spelling) and not member:
        spelling, values = "--optimization-level", (spelling[2:], *values) if spelling[2:] else values
    known = catalogue.option(spelling) if catalogue else None
    name, is_negated = (known[0].name, known[1]) if known else (spelling.removeprefix("--").replace("_", "-"), False)
    return Option(name, tuple(words), values, member.replace("-", "_"), is_negated)
