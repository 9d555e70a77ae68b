"""Env files: those that a shell sources, those that Compose reads, and mixtures of the two."""

import io
import os
import re
import shlex
from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from dotenv.parser import parse_stream

from launcher.config import envfile
from launcher.config.expansion import check_length
from launcher.config.values import Home, Part, Quoted, Reference
from launcher.engines.registry import DEFAULT
from launcher.errors import ConfigError, Findings
from launcher.importing import deferred
from launcher.importing.command import Command
from launcher.importing.imported import Imported
from launcher.importing.shell.interpreter import Shell
from launcher.importing.shell.state import Ended, Trace
from launcher.importing.shell.syntax import NotShell

_REFERENCE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)(?:(:?[-+?])((?:[^${}]|\{[^${}]*\})*))?\})")
_DOLLAR = "\ufdd4"  # This stands for a dollar sign that must not be expanded.
_UNQUOTED = re.compile(r"""(?m)^(\w+=)([^\s("'#][^\n"]*?)(?= +#| *$)""")


@dataclass(frozen=True)
class Evaluated:
    changed: dict[str, str]  # The last file changed these.
    everything: dict[str, str]
    trace: Trace  # Only the last file is traced.


def interpolate(text: str, variables: Mapping[str, str]) -> str:
    """Interpolate as Compose does, from the inside out."""

    def value_of(found: re.Match[str]) -> str:
        name, operator, operand = found[1] or found[2], found[3] or "", found[4] or ""
        value = variables.get(name, deferred.reference(name) if name in deferred.ALWAYS_SET else None)
        if value is None or (not value and operator.startswith(":")):
            return {"-": operand, "+": ""}.get(operator[-1:], deferred.reference(name))
        return operand if operator.endswith("+") else value.replace("$", _DOLLAR)

    text = text.replace("$$", _DOLLAR)
    while (expanded := _REFERENCE.sub(value_of, text)) != text:
        check_length(len(expanded))
        text = expanded
    return text.replace(_DOLLAR, "$")


def plain_values(text: str, outer: Mapping[str, str] | None) -> dict[str, str]:
    """Read a file of Compose's, whose references may name the `outer` variables, or with None one of systemd's."""
    values: dict[str, str] = {}
    known = ChainMap(dict(outer or {}), values)
    for binding in parse_stream(io.StringIO(text)):
        if binding.key and binding.value is not None:
            is_literal = outer is None or binding.original.string.partition("=")[2].lstrip().startswith("'")
            values[binding.key] = binding.value if is_literal else interpolate(binding.value, known)
    return values


def evaluate(files: list[tuple[str, str]]) -> Evaluated:
    """Each is a text and its path, and is sourced from its own folder."""
    variables: dict[str, str] = {}
    for text, path in files:
        before, trace = variables, Trace(is_env_file=True)
        shell = Shell.start(Command(variables=before, folder=os.path.dirname(path)), path, (), trace)
        try:
            shell.follow(_for_a_shell(text), path)
        except (Ended, NotShell) as error:
            (refusal := Imported.begin(DEFAULT.name)).hide(before | trace.assigned)
            message = refusal.without_secrets("".join(trace.printed).strip())
            said = f'. It says: "{message}"' if message else ""
            raise ConfigError(f"{Path(path).name} did not evaluate to its end. {error}{said}") from None
        variables = {
            name: deferred.joined(items.values()) if len(items) > 1 else "".join(items.values())
            for name, items in shell.scope.variables.items()
        }
    changed = {name: variables[name] for name in trace.assigned if variables.get(name) not in (None, before.get(name))}
    return Evaluated(changed, variables, trace)


def _for_a_shell(text: str) -> str:
    """What our own reader takes, although a shell would not, is quoted so that the shell agrees."""
    text = _UNQUOTED.sub(_with_accidents_quoted, text)
    pieces, done = [], 0
    for statement in envfile.statements(text, "", Findings(), most_errors=len(text)):
        (start, end), value = statement.span, statement.value
        head = re.search(r"[ \t]*\+?=\Z", text[done:start])
        has_blanks = head and (head[0][0] in " \t" or text[start : start + 1] in (" ", "\t"))
        if head and (has_blanks or value.has_bare_spaces or '"' in value.parts):
            quoted, lines = _quoted(value.parts, value.has_bare_spaces), "\n" * text.count("\n", start, end)
            pieces += [text[done : done + head.start()], head[0].strip(), f'"{quoted}"', lines]
            done = end
    return "".join(pieces) + text[done:]


def _with_accidents_quoted(line: re.Match[str]) -> str:
    """Plain text to Compose, and an accident to a shell: `URL=http://h/?a&b`, `KEY=<yours>`, `NOTE=it's`."""
    value = line[2]
    if value.count("'") == 1 and not re.search(r"\s'|\$[({']", value):
        return f'{line[1]}"{value}"'
    is_shell = re.search(r"\$\(|[`']|; | && | \|\| |\\$", value)
    return f'{line[1]}"{value}"' if re.search("[&|<>()]", value) and not is_shell else line[0]


def _quoted(parts: Iterable[Part], keeps_quotes: bool) -> str:
    """Escape the text for the inside of double quotes."""

    def written(part: Part) -> str:
        match part:
            case Quoted(inner) if keeps_quotes and all(isinstance(piece, str) for piece in inner):
                return written(shlex.quote("".join(map(str, inner))))
            case Quoted(inner):
                return f'\\"{_quoted(inner, False)}\\"' if keeps_quotes else _quoted(inner, False)
            case Home(user):
                return f"~{user}" if user else "${HOME}"
            case Reference(name, operator, operand):
                return f"${{{name}{operator}{_quoted(operand, False)}}}"
            case _:
                return re.sub(r'[\\"$`]', r"\\\g<0>", part)

    return "".join(map(written, parts))
