"""A rank's command line, read back from its Plan, and the keys that each part of it came from."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from launcher.engines.catalogue import Catalogue, key_of
from launcher.plan.arguments import group_options
from launcher.plan.model import Plan, Program
from launcher.storage import Json

_STARTS_AN_OPTION = re.compile(r"--?[A-Za-z]")


@dataclass(frozen=True)
class Option:
    name: str  # of its flag, however it was spelt
    words: tuple[str, ...]

    @property
    def values(self) -> list[str]:
        return next(group_options(list(self.words)))[1]


@dataclass(frozen=True)
class CommandLine:
    model: str
    options: tuple[Option, ...]
    catalogue: Catalogue

    @classmethod
    def of(cls, plan: Plan, rank: Program, catalogue: Catalogue) -> "CommandLine":
        groups: list[list[str]] = []
        for word in rank.argv[len(plan.command) :]:
            if _STARTS_AN_OPTION.match(word):
                groups.append([])
            if groups:
                groups[-1].append(word)
        options = []
        for words in groups:
            spelling = re.split("[.=]", words[0])[0]
            known = catalogue.option(spelling)
            options.append(Option(known[0].name if known else spelling.lstrip("-"), tuple(words)))
        return cls(plan.model, tuple(options), catalogue)

    def has(self, flag: str) -> bool:
        return any(option.name == flag for option in self.options)

    def values(self, flag: str) -> list[str]:
        return [value for option in self.options if option.name == flag for value in option.values]

    def value(self, flag: str, default: str = "") -> str:
        return next(reversed(self.values(flag)), default)

    def document(self, flag: str) -> Json:
        return json_object(self.value(flag))

    def keys(self, flag: str) -> tuple[str, ...]:
        """Those that may have set a flag, the likeliest first. No flag stands for the model."""
        if not flag:
            return ("MODEL", "MODEL_PATH")
        spellings = [key_of(flag), *(key for key, (found, _) in self.catalogue.keys.items() if found.name == flag)]
        members = [f"{key_of(flag)}__{member.upper()}" for member in _members(self.document(flag))]
        return (*(prefix + key for key in (*spellings, *members) for prefix in ("", "FLAG_")), "EXTRA_ARGS")

    def shown(self, flag: str) -> str:
        """As a setting, to begin a message with."""
        value = " ".join(self.values(flag)) if flag else self.model
        return (key_of(flag) or "MODEL") + (f"={value[:200]}" if value else "")


def json_object(text: str) -> Json:
    with suppress(ValueError):
        if isinstance(found := json.loads(text), dict):
            return found
    return {}


def _members(document: Json) -> Iterator[str]:
    for key, value in document.items():
        yield key
        if isinstance(value, dict):
            yield from (f"{key}__{inner}" for inner in _members(value))


def first_place(keys: tuple[str, ...], where: Callable[[str], str]) -> str:
    return next(filter(None, map(where, keys)), "")
