"""systemd's service units."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from launcher.config.expansion import split_words
from launcher.importing import deferred, env_files
from launcher.importing.command import Command, assignments
from launcher.importing.shell.scanner import unescape

_WORD = re.compile(r"""(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\\.|\S)+""")
_QUOTED = re.compile(r""""((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)'|(\\.)""")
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


def commands(text: str, path: str, origin: Command) -> list[Command]:
    drop_ins = [origin.read(str(file)) or "" for file in sorted(Path(f"{path}.d").glob("*.conf"))]
    name = Path(path).stem
    known = {
        "%": "%",
        "h": deferred.reference("HOME"),
        "u": deferred.reference("USER"),
        "n": Path(path).name,
        "N": name,
    }
    known |= {"p": name.partition("@")[0]} | dict.fromkeys("iI", name.partition("@")[2])
    directives = {
        key: [
            re.sub(
                r"%([%a-zA-Z])", lambda found: known.get(found[1]) or deferred.unknown(f"systemd's {found[0]}"), value
            )
            for value in values
        ]
        for key, values in _directives("\n".join([text, *drop_ins])).items()
    }
    variables = assignments([word for line in directives.get("Environment", []) for word in _words(line)])
    for file in (file.lstrip("-") for file in directives.get("EnvironmentFile", [])):
        if (content := origin.read(_or_beside(file, origin))) is None:
            origin = origin.noting(f"the variables in {file}: there is no such file here. Put it beside the unit")
        variables |= env_files.plain_values(content or "", expands=False)
    if cpus := directives.get("CPUAffinity"):
        origin = origin.setting(LAUNCH_CPUS=",".join(" ".join(cpus).replace(",", " ").split()))
    if "ExecStartPre" in directives:
        origin = origin.noting("ExecStartPre, not run: if the engine needs it, use LAUNCH_BEFORE_START")
    if others := [key for key in directives if key not in (*_READ, "ExecStartPre")]:
        origin = origin.noting(f"{', '.join(others)}: `launch export systemd` writes a unit, to which you can add them")
    folder = [origin.folder, *directives.get("WorkingDirectory", [])][-1].lstrip("-").replace("~", known["h"])
    lines = [line.lstrip("-+!:") for line in directives.get("ExecStart", [])]
    helpers = frozenset(re.findall(r"\$\{?(\w+)", " ".join(lines)))
    start = replace(origin, variables=variables, folder=folder, helpers=helpers, assigned=variables)
    found = [[word for written in _words(line) for word in _expanded(written, variables)] for line in lines]
    return [
        replace(start, words=tuple(_or_beside(word, origin) if word.endswith(".sh") else word for word in words))
        for words in found
    ]


def _or_beside(path: str, origin: Command) -> str:
    """In a repository, a unit's files lie beside it and not yet where they are installed."""
    beside = os.path.join(origin.folder, os.path.basename(path))
    return beside if os.path.isfile(beside) and not os.path.isfile(origin.locate(path)) else path


def _expanded(word: str, variables: Mapping[str, str]) -> list[str]:
    """`$X` alone is split into words, and `${X}` never is."""
    if re.fullmatch(r"\$[A-Za-z_]\w*", word):
        return split_words(variables.get(word[1:], deferred.reference(word[1:])))
    return [
        re.sub(
            r"\$\$|\$\{(\w+)\}",
            lambda found: variables.get(found[1], deferred.reference(found[1])) if found[1] else "$",
            word,
        )
    ]
