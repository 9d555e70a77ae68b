"""systemd's service units."""

import os
import re
from dataclasses import replace
from pathlib import Path

from launcher.config.expansion import split_words
from launcher.importing import deferred, env_files, wrappers
from launcher.importing.command import Command, assignments
from launcher.importing.shell.scanner import unescape

_HOME = deferred.reference("HOME")
_WORD = re.compile(r"""(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\\.|\S)+""")
_QUOTED = re.compile(r""""((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)'|(\\.)""")
_STOOD_IN = "which is not on this machine: the file of that name beside the unit was read in its place"
_READ = ("ExecStart", "Environment", "EnvironmentFile", "WorkingDirectory", "CPUAffinity")


def _words(line: str) -> list[str]:
    def unquoted(word: str) -> str:
        if re.match(r'(--[\w.-]+=)?[\[{]+"', word):  # Bare JSON keeps its quotes.
            return word
        return _QUOTED.sub(lambda found: unescape(found[1] or found[2] or found[3] or ""), word)

    return list(map(unquoted, _WORD.findall(line)))


def _directives(text: str) -> dict[str, list[str]]:
    """Read the directives of the section [Service]. An empty value clears the earlier ones, as a drop-in does it."""
    directives, section = dict[str, list[str]](), ""
    for line in map(str.strip, re.sub(r"\\[ \t]*\n", " ", re.sub(r"(?m)^[ \t]*[#;].*\n?", "", text)).splitlines()):
        key, equals, value = map(str.strip, line.partition("="))
        if line.startswith("["):
            section = line
        elif equals and section == "[Service]":
            directives[key] = [*directives.get(key, []), value] if value else []
    return directives


def _without_specifiers(text: str, unit: Path) -> str:
    prefix, _, instance = unit.stem.partition("@")
    known = {"%": "%", "h": _HOME, "u": deferred.reference("USER"), "n": unit.name, "N": unit.stem, "p": prefix}
    known |= dict.fromkeys("iI", instance)
    return re.sub(r"%([%a-zA-Z])", lambda found: known.get(found[1]) or deferred.unknown(f"systemd's {found[0]}"), text)


def commands(text: str, path: str, origin: Command) -> list[Command]:
    drop_ins = [origin.read(str(file)) or "" for file in sorted(Path(f"{path}.d").glob("*.conf"))]
    directives = _directives(_without_specifiers("\n".join([text, *drop_ins]), Path(path)))
    own = assignments([word for line in directives.get("Environment", []) for word in _words(line)])
    variables = own | dict(origin.variables)  # A --base stands for an EnvironmentFile, which outranks the unit.
    for file in (file.lstrip("-") for file in directives.get("EnvironmentFile", [])):
        if (content := origin.read(found_at := _or_beside(file, origin))) is None:
            origin = origin.noting(f"the variables in {file}: there is no such file here. Put it beside the unit")
        elif found_at != file:
            origin = origin.noting(f"{file}, {_STOOD_IN}")
        variables |= env_files.plain_values(content or "", None)
    if cpus := directives.get("CPUAffinity"):
        origin = origin.setting(LAUNCH_CPUS=",".join(" ".join(cpus).replace(",", " ").split()))
    if "ExecStartPre" in directives:
        origin = origin.noting("ExecStartPre, not run: if the engine needs it, use LAUNCH_BEFORE_START")
    others = [key for key in directives if key not in (*_READ, "ExecStartPre")]
    origin = origin.listing(others, "`launch export systemd` writes a unit, to which you can add them")
    folder = [origin.folder, *directives.get("WorkingDirectory", [])][-1].lstrip("-").replace("~", _HOME)
    lines = [line.lstrip("-+!:") for line in directives.get("ExecStart", [])]
    helpers = frozenset(re.findall(r"\$\{?(\w+)", " ".join(lines)))
    start = replace(origin, variables=variables, folder=folder, helpers=helpers, assigned=variables)
    found = [[word for written in _words(line) for word in _expanded(written, start)] for line in lines]
    return [_with_scripts_beside(replace(start, words=tuple(words)), origin) for words in found]


def _with_scripts_beside(command: Command, origin: Command) -> Command:
    missing = wrappers.missing_script(command)
    if (beside := _or_beside(missing, origin)) == missing:
        return command
    words = tuple(beside if word == missing else word for word in command.words)
    return replace(command, words=words).noting(f"{missing}, {_STOOD_IN}")


def _or_beside(path: str, origin: Command) -> str:
    """In a repository, a unit's files lie beside it and not yet where they are installed."""
    beside = os.path.join(origin.folder, os.path.basename(path))
    return beside if os.path.isfile(beside) and not os.path.isfile(origin.locate(path)) else path


def _expanded(word: str, start: Command) -> list[str]:
    """`$X` alone is split into words, and `${X}` never is."""
    if re.fullmatch(r"\$[A-Za-z_]\w*", word):
        return split_words(start.value_of(word[1:]))
    return [re.sub(r"\$\$|\$\{(\w+)\}", lambda found: start.value_of(found[1]) if found[1] else "$", word)]
