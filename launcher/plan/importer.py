"""`launch import`: other formats as a plain config."""

import json
import os
import re
import shlex
from dataclasses import dataclass, field
from typing import Any

from launcher.config import secrets
from launcher.config.expansion import split_words
from launcher.engines.catalogue import Catalogue, Flag, key_of
from launcher.engines.kinds import ENGINES
from launcher.errors import ConfigError
from launcher.plan import spellings
from launcher.plan.arguments import group_options

_ASSIGNMENT = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)=(.*)", re.DOTALL)
_SERVER_MODULES = {"vllm.entrypoints.openai.api_server": "vllm", "sglang.launch_server": "sglang"}


@dataclass
class Imported:
    catalogue: Catalogue
    keys: dict[str, str] = field(default_factory=dict)
    builds_on: str = ""
    left_out: list[str] = field(default_factory=list)

    def set(self, key: str, value: str) -> None:
        is_flag = key in self.catalogue.keys and key not in ("API_KEY", "HF_TOKEN")
        if value and ((secrets.is_secret(key) and not is_flag) or secrets.URL_PASSWORD.search(value)):
            self.left_out.append(f"{key} is a secret: put it in a file that only you can read, and LAUNCH_USE that")
        else:
            self.keys[key] = value

    def append(self, key: str, value: str) -> None:
        self.set(key, f"{self.keys.get(key, '')} {value}".strip())

    def add_variable(self, name: str, value: str) -> None:
        """One that is certainly meant for the engine's environment."""
        is_taken = name in self.catalogue.keys or name in (*spellings.COMMON, *spellings.OLD, "VLLM_PORT")
        is_taken = is_taken or name.startswith(("_", "LAUNCH_", "SERVICE_", "SWEEP_", "FLAG_", "ENV_"))
        self.set(f"ENV_{name}" if is_taken and not secrets.is_secret(name) else name, value)

    def add_arguments(self, words: list[str]) -> None:
        for option, values in group_options(words):
            spelling, _, member = option.partition(".")
            flag, negated = self.catalogue.option(spelling) or (None, False)
            if flag is None:
                is_gone = key_of(spelling) in self.catalogue.removed or not option
                (self.left_out.append if is_gone else self._add_extra)(shlex.join(filter(None, (option, *values))))
            elif member:
                self.set(f"{flag.key}__{key_of(member).replace('.', '__')}", " ".join(values))
            else:
                self._add_flag(flag, negated, values)

    def _add_extra(self, text: str) -> None:
        self.append("EXTRA_ARGS", text)

    def _add_flag(self, flag: Flag, negated: bool, values: list[str]) -> None:
        key = "MODEL" if flag.name == "model-path" else flag.key
        used = len(values) if flag.many else 0 if flag.type == "bool" else 1
        if values[used:] and "MODEL" not in self.keys:
            self.set("MODEL", values.pop(used))
        if values[used:]:
            self.left_out.append(f"{shlex.join(values[used:])} after --{flag.name}")
        if flag.type == "bool" or not values:
            self.set(key, "0" if negated else "1" if flag.type == "bool" else "true")
        elif flag.repeats:
            self.append(key, shlex.quote(values[0]))
        else:
            self.set(key, shlex.join(values) if flag.many else values[0])

    def text(self, origin: str) -> str:
        lines = [
            f"# Imported from {' '.join(origin.splitlines())}.",
            *([f"LAUNCH_USE={self.builds_on}"] if self.builds_on else []),
        ]
        return "\n".join(
            [*lines, *(f"{key}={shlex.quote(value) if value else ''}" for key, value in self.keys.items())]
        )


def command_words(text: str) -> list[list[str]]:
    """The commands in a text, as a shell would split them. Nothing is expanded or run."""
    text = re.sub(r"(?m)^\s*#.*$", "", re.sub(r"\\[ \t]*\n", " ", text))
    commands, pending = [], ""
    for line in text.split("\n"):
        try:
            words, pending = split_words(pending + line), ""
        except ValueError:  # a quote that closes on a later line
            pending += line + "\n"
            continue
        ends = (at for at, word in enumerate(words) if re.match(r"#|\d?>|&|\|", word) and f" {word}" in f" {line}")
        commands.append(words[: next(ends, len(words))])
    if pending:
        raise ConfigError("The command line has a quote or a bracket that is never closed.")
    return [words for words in commands if words]


def looks_like_a_command(text: str) -> bool:
    """As opposed to an env file that merely mentions one in a value."""
    try:
        return any(map(find_server, (words for words in command_words(text) if not _is_one_value(words))))
    except ConfigError:
        return False


def _is_one_value(words: list[str]) -> bool:
    return words[0] in ("echo", "export") or (bool(_ASSIGNMENT.fullmatch(words[0])) and words[1:2] == ["serve"])


def find_server(words: list[str]) -> tuple[str, int, int] | None:
    """The engine, and where its command starts and its arguments start."""
    first = next(
        (
            at
            for at, word in enumerate(words)
            if word not in ("env", "exec", "nohup") and not _ASSIGNMENT.fullmatch(word)
        ),
        0,
    )
    for at, word in enumerate(words[first + 1 :], first + 1):
        if word in _SERVER_MODULES:
            return _SERVER_MODULES[word], at, at + 1
        if word == "serve":
            named = os.path.basename(words[at - 1])
            return (named if named in ENGINES else "vllm"), first, at + 1
    return None


def from_command_line(text: str) -> Imported:
    commands = command_words(text)
    servers = [(words, found) for words in commands if (found := find_server(words))]
    if not servers:
        raise ConfigError("Found no `vllm serve …` command.")
    words, (engine, command_at, arguments_at) = servers[0]
    result = Imported(Catalogue(engine), {} if engine == "vllm" else {"LAUNCH_ENGINE": engine})
    command = words[command_at : arguments_at - 1]
    if command and command != [engine]:
        result.set("LAUNCH_ENGINE_CMD", shlex.join(command))
    arguments = words[arguments_at:]
    if arguments and not arguments[0].startswith("-"):
        result.set("MODEL", arguments.pop(0))
    if unexpanded := [word for word in arguments if re.search(r"\$[\w({]", word)]:
        result.left_out.append(f"the meaning of {unexpanded[0]}: it is kept as text")
    result.add_arguments(arguments)
    for other in commands:
        assignments = other[:command_at] if other is words else other[1:] if other[0] == "export" else []
        for match in filter(None, map(_ASSIGNMENT.fullmatch, assignments)):
            result.add_variable(match[1], match[2])
        if other is not words and not assignments:
            result.left_out.append(
                f"the command {os.path.basename(next((w for w in other if '=' not in w), 'before it'))}"
            )
    return result


def from_yaml(text: str, label: str) -> Imported:
    import yaml

    try:
        document: Any = yaml.safe_load(text)
        encoded = {str(name): json.dumps(value, default=str) for name, value in document.items()}
    except yaml.YAMLError as error:
        raise ConfigError(f"{label}: not YAML: {error}") from None
    except (AttributeError, ValueError):
        raise ConfigError(f"{label}: expected a mapping of flags to values.") from None
    result = Imported(Catalogue("vllm"))
    for name, value in ((str(name), value) for name, value in document.items() if value is not None):
        flag = (result.catalogue.option(f"--{name}") or (None,))[0]
        if isinstance(value, bool) and (not flag or flag.type != "bool"):
            result.add_arguments([f"--{name}"] if value else [])
        elif isinstance(value, bool):
            result.set(key_of(name), str(int(value)))
        elif isinstance(value, list) and not (flag and flag.type == "json"):
            items = [item if isinstance(item, str) else json.dumps(item) for item in value]
            result.add_arguments(
                [word for item in items for word in (f"--{name}", item)]
                if flag and flag.repeats
                else [f"--{name}", *items]
            )
        else:
            result.add_arguments([f"--{name}={value if isinstance(value, str) else encoded[name]}"])
    return result
