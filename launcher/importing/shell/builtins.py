"""One simple command: a function, something that only changes the shell, or a program, which is recorded."""

import os
import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from launcher.importing import deferred
from launcher.importing.shell import arithmetic, assignments, conditions, programs, streams
from launcher.importing.shell.interface import Caller
from launcher.importing.shell.state import Ended, Items, LeftLoop, NextPass, Returned
from launcher.importing.shell.syntax import Call

_ENDINGS = {"exit": Ended, "return": Returned, "break": LeftLoop, "continue": NextPass}
_LOGIN_FILES = re.compile(r"/\.(bashrc|bash_profile|profile|zshrc)$|^/etc/(profile|bash)")


def call(shell: Caller, node: Call) -> int:
    scope, prefixes = shell.scope, node.assignments
    words = shell.words.fields(*node.words)
    if words[1:] and deferred.is_unset(words[0]) and words[1][:1] != "-" and words[1] != "serve":
        del words[0]  # An unset prefix is skipped, as in `$SUDO docker run`.
    before, exported = {prefix.name: scope.variables.get(prefix.name) for prefix in prefixes}, scope.exported
    scope.status = scope.status if words else 0
    for prefix in prefixes:
        assignments.assign(shell.words, prefix)
    if not words:
        return scope.status
    own = before.keys() - exported
    exported |= own
    try:
        return _function(shell, words) if words[0] in scope.functions else _builtin(shell, words)
    finally:
        exported -= own
        _restore(shell, before)


def _restore(shell: Caller, values: dict[str, Items | None]) -> None:
    for name, items in values.items():
        shell.scope.variables.pop(name, None)
        if items is not None:
            shell.scope.variables[name] = items


def _function(shell: Caller, words: list[str]) -> int:
    scope = shell.scope
    outer, scope.arguments = scope.arguments, words[1:]
    scope.shadowed.append({})
    with suppress(Returned):
        shell.run([scope.functions[words[0]]])
    _restore(shell, scope.shadowed.pop())
    scope.arguments = outer
    return scope.status


def _builtin(shell: Caller, words: list[str]) -> int:
    scope = shell.scope
    match words:
        case [] | [":" | "true" | "shopt" | "deactivate", *_]:
            pass
        case ["false", *_]:
            return 1
        case ["let", *_, expression]:
            return int(not arithmetic.number(scope, expression))
        case [name, *rest] if name in _ENDINGS:
            scope.status = int(rest[0]) if rest and rest[0].isdecimal() else scope.status
            raise _ENDINGS[name](f"{scope.where}: {name}")
        case ["[", *operands, "]"] | ["test", *operands]:
            return int(not conditions.single_bracket(scope, operands))
        case ["command", "-v" | "-V", *_, name] | ["which" | "type" | "hash", *_, name]:
            scope.trace.doubts.append(f"whether {name} is installed")
            shell.stdout.write(f"{name}\n")
        case ["command" | "builtin", *rest]:
            return _builtin(shell, rest)
        case ["exec", *rest]:
            if rest:
                programs.start(shell, words)
                raise Ended(f"{scope.where}: exec")
        case ["eval", *rest]:
            shell.follow(" ".join(rest), scope.file, scope.line)
            return scope.status
        case ["popd", *_]:
            *earlier, scope.folder = scope.earlier_folders or [scope.folder]
            scope.earlier_folders = tuple(earlier)
        case ["cd" | "pushd", *rest]:
            scope.earlier_folders += (scope.folder,) if words[0] == "pushd" else ()
            scope.folder = deferred.absolute(scope.folder, rest[-1] if rest else deferred.reference("HOME"))
        case ["pwd", *_]:
            shell.stdout.write(f"{scope.folder}\n")
        case ["shift", *rest]:
            scope.arguments = scope.arguments[int(rest[0]) if rest else 1 :]
        case ["unset", *names]:
            _restore(shell, dict.fromkeys(names))
            scope.removed += tuple(names)
        case ["conda" | "mamba" | "micromamba", "activate", name] | ["source", "activate", name]:
            scope.environment = programs.conda_environment(shell.command(), name, scope.trace.notes)
        case ["source" | ".", path, *rest]:
            return _source(shell, path, rest)
        case ["cat", *paths] if not any(path.startswith("-") for path in paths):
            return streams.cat(shell, paths)
        case ["tee", *rest] | ["sudo", "tee", *rest]:
            text = shell.stdin.read()
            shell.stdout.write(text)
            for path in (word for word in rest if not word.startswith("-")):
                streams.write(shell, path, text, appends="-a" in rest)
        case ["xargs"] | ["xargs", "-r" | "echo"]:
            shell.stdout.write(" ".join(shlex.split(shell.stdin.read())) + "\n")
        case [name, *rest] if name in _WITH_OPTIONS:
            return _WITH_OPTIONS[name](shell, rest) or 0
        case _:
            return programs.start(shell, words)
    return 0


def _source(shell: Caller, path: str, arguments: list[str]) -> int:
    scope, path = shell.scope, deferred.absolute(shell.scope.folder, path)
    if path.endswith("/bin/activate") and not arguments:
        scope.environment = str(Path(path).parents[1])
    elif path.endswith(("/bin/activate", "/etc/profile.d/conda.sh")):
        scope.assign("CONDA_ROOT", re.sub(r"/(bin|etc/profile\.d)/[^/]+$", "", path))
        scope.exported.add("CONDA_ROOT")
        return _builtin(shell, ["conda", "activate", *arguments]) if arguments else 0
    elif _LOGIN_FILES.search(path):
        scope.trace.notes.append(f"what {os.path.basename(path)} sets ({scope.where}): add what the engine needs")
    elif (text := shell.command().read(path)) is not None:
        with suppress(Returned):
            shell.follow(text, deferred.here(path))
        return scope.status
    elif scope.trace.is_env_file:
        raise Ended(f"{scope.where}: there is no file {deferred.shown(path)}")
    else:
        scope.trace.notes.append(f"what {deferred.shown(path)} sets ({scope.where}): there is no such file here")
    return 0


def _set(shell: Caller, words: list[str]) -> None:
    for at, word in enumerate(words):
        if word == "--" or not (word.startswith(("-", "+")) or (at and words[at - 1].endswith("o"))):
            shell.scope.arguments = words[at + (word == "--") :]
            return
        if word == "allexport" or re.fullmatch(r"[-+]\w*a\w*", word):
            shell.scope.exports_all = (words[at - 1] if word == "allexport" else word).startswith("-")


def _getopts(shell: Caller, words: list[str]) -> int:
    scope, (letters, name) = shell.scope, words[:2]
    at = int(scope.get("OPTIND"))
    option, value = [*scope.arguments[at - 1 :], "", ""][:2]
    if not re.match(r"-\w", option):
        return 1
    takes_value = f"{option[1]}:" in letters
    found = {name: option[1], "OPTARG": option[2:] or value, "OPTIND": str(at + 1 + (takes_value and not option[2:]))}
    scope.variables |= {variable: {"0": text} for variable, text in found.items()}
    return 0


_WITH_OPTIONS: dict[str, Callable[[Caller, list[str]], int | None]] = {
    "echo": streams.echo, "printf": streams.printf, "read": streams.read, "mapfile": streams.mapfile,
    "readarray": streams.mapfile, "set": _set, "getopts": _getopts,
}  # fmt: skip
