"""The builtins that read and write text. A file that is written stays in memory."""

import itertools
import re
import shlex

from launcher.config.expansion import check_length
from launcher.importing import deferred
from launcher.importing.shell.interface import Caller
from launcher.importing.shell.scanner import unescape


def write(shell: Caller, path: str, text: str, appends: bool) -> None:
    """Write it in memory, where the rest of the script can find it."""
    written = shell.scope.trace.written
    path = shell.command().locate(path) or deferred.absolute(shell.scope.folder, path)
    if not path.startswith("/dev/"):
        written[path] = (written.get(path, "") if appends else "") + text
        check_length(len(written[path]))


def content(shell: Caller, path: str) -> str:
    text = "" if path == "/dev/null" else shell.command().read(path)
    return deferred.unknown(f"the file {deferred.shown(path)}") if text is None else text


def cat(shell: Caller, paths: list[str]) -> int:
    text = "".join(content(shell, path) for path in paths) if paths else shell.stdin.read()
    if paths and (source := deferred.unknown_in(text)):
        shell.scope.trace.failures.append(source)
        return 1
    _print(shell, text)
    return 0


def echo(shell: Caller, words: list[str]) -> None:
    options = list(itertools.takewhile(lambda word: re.fullmatch("-[neE]+", word), words))
    text, letters = " ".join(words[len(options) :]), "".join(options)
    _print(shell, (unescape(text) if "e" in letters else text) + ("" if "n" in letters else "\n"))


def _print(shell: Caller, text: str) -> None:
    shell.stdout.write(text)
    if not shell.is_substitution:
        shell.scope.trace.printed.append(text)


def printf(shell: Caller, words: list[str]) -> None:
    target, words = (words[1], words[2:]) if words[2:] and words[0] == "-v" else ("", words)
    template, *values = (words[1:] if words[:1] == ["--"] else words) or [""]

    def filled(found: re.Match[str]) -> str:
        value = "%" if found[2] == "%" else values.pop(0) if values else ""
        if found[2] in "df" and re.fullmatch(r"-?[0-9]{1,20}(\.[0-9]+)?", value):
            return f"%{found[1]}{found[2]}" % (float(value) if "." in value else int(value))
        return shlex.quote(value) if found[2] == "q" else value

    text, left = "", None
    while left is None or 0 < len(values) < left:  # The template is used again while it takes values.
        left = len(values)
        text += re.sub(r"%(-?[0-9]{0,3}(?:\.[0-9]{1,2})?)([a-z%])", filled, unescape(template))
    if target:
        shell.scope.assign(target, text)
    else:
        _print(shell, text)


def read(shell: Caller, words: list[str]) -> int:
    options = {word[-1]: at for at, word in enumerate(words) if word.startswith("-")}
    operands = {options[letter] + 1 for letter in "dnNptu" if letter in options}
    names = [word for at, word in enumerate(words) if word.isidentifier() and at not in operands] or ["REPLY"]
    line = shell.stdin.read() if "d" in options else shell.stdin.readline()
    separators = shell.scope.get("IFS")
    text = line.rstrip("\n").strip("".join(filter(str.isspace, separators)))
    limit = 0 if "a" in options else len(names) - 1
    is_split = separators and text and (limit or "a" in options)
    fields = re.split(f"[{re.escape(separators)}]+", text, maxsplit=limit) if is_split else [text]
    if "a" in options:
        shell.scope.assign(names[0], {str(at): field for at, field in enumerate(fields) if text})
    else:
        for name, field in itertools.zip_longest(names, fields, fillvalue=""):
            shell.scope.variables[name] = {"0": field}
    return int(not line)


def mapfile(shell: Caller, words: list[str]) -> None:
    lines = shell.stdin.read().splitlines()
    shell.scope.assign(words[-1] if words else "MAPFILE", {str(at): line for at, line in enumerate(lines)})
