"""Tells a file's form from its content, and hands it to that form's reader."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.config import yaml_text
from launcher.config.envfile import decode_text, read_bytes
from launcher.engines.registry import DEFAULT, ENGINES, VARIABLE_PREFIXES
from launcher.errors import ConfigError
from launcher.importing import (
    compose_files,
    documents,
    env_files,
    keys,
    kubernetes,
    recipes,
    scripts,
    systemd,
    wrappers,
)
from launcher.importing.command import Command
from launcher.importing.conversion import begin
from launcher.importing.imported import Imported
from launcher.importing.request import KNOWN_FORMS, Request, chosen, no_engine, servers_of
from launcher.importing.shell.state import Trace
from launcher.importing.shell.syntax import NotShell
from launcher.plan import synonyms

# Tried in order, on the text without its comments.
_REFUSED = {
    r"\A\s*(ARG .*\s+)*FROM \S+": "a Dockerfile or a Modelfile. Import the command that runs it",
    r"\{\{-? *(\.Values|\.Release|include )": "a Helm template. Import the output of `helm template`",
    r"(?m)\A\s*^(import \w[\w., ]*$|from [\w.]+ import |\"\"\")": "a Python program. Import the command that it runs",
    r"\A\s*<[?!a-zA-Z]": "XML or HTML",
    r"(?m)^\[Container\]$": "a Quadlet. Import the unit that `systemctl cat` prints for it",
    r"\A\s*\[\[?[\w.:\"-]+\]\]?\s*\n": "an INI or TOML file. Import the command in it",
}
_NO_BREAK_SPACE = "\u00a0"  # Text that is copied from a web page often has these.
_YAML = re.compile(r"""\s*(---|%YAML|\{\s*"|(- +)?["']?[\w.-]+["']? *:(\s|$))""")


def read(path: Path) -> str:
    return decode_text(read_bytes(path), str(path))


def import_text(text: str, request: Request) -> Imported:
    if not text.strip():
        raise ConfigError(f"{request.path.name} is empty.")
    try:
        result = _import(_unfenced(text).replace(_NO_BREAK_SPACE, " "), request)
    except ValueError as error:
        raise ConfigError(f"{request.path.name}: {error}.") from None
    if _NO_BREAK_SPACE in text:
        result.remarks.append("No-break spaces (U+00A0) were taken as plain ones.")
    if (engine := result.keys.get("LAUNCH_ENGINE", DEFAULT.name).lower()) != (request.engine or engine):
        raise ConfigError(f"{request.path.name} starts {engine}, so --engine {request.engine} cannot apply.")
    if unread := [key for key in result.keys if _is_unread(key, result)]:
        result.remarks.append(
            f"Nothing is known to read {', '.join(unread)}. Kept as variables: remove what is not one."
        )
    return result


def _unfenced(text: str) -> str:
    """Keep, of Markdown, only its code."""
    blocks = re.findall(r"(?ms)^```\w*\n(.*?)^```", text)
    return "\n".join(blocks) if blocks and not text.startswith("#!") else text


def _is_unread(key: str, result: Imported) -> bool:
    if not result.is_plainly_a_variable(key):
        return False
    is_the_engines = key.startswith(VARIABLE_PREFIXES)
    return (
        key not in result.catalogue.variables
        if is_the_engines and not result.builds_on
        else not synonyms.is_read(key, result.catalogue)
    )


def _import(text: str, request: Request) -> Imported:
    label, statements = request.path.name, re.sub(r"(?m)^[ \t]*#.*", "", text)
    if (
        re.search(r"(?m)^\[Service\]\s*$", text)
        and re.match(r"(\s*;.*\n)*\s*\[", statements)
        and "[Container]" not in text
    ):
        return chosen(
            servers_of(systemd.commands(text, str(request.path.absolute()), _origin(request)), request), request
        )
    is_shell = text.startswith("#!") and "sh" in text.partition("\n")[0]
    for pattern, name in _REFUSED.items():
        if not is_shell and re.search(pattern, statements):
            raise ConfigError(f"{label} looks like {name}. {KNOWN_FORMS}")
    if not is_shell and (_YAML.match(statements) or request.path.suffix in (".yaml", ".yml")):
        return _from_yaml(yaml_text.load(text, label), request)
    return _from_shell(text, request)


def _origin(request: Request) -> Command:
    """Return the command's origin, with the variables of --base."""
    if not request.base:
        return request.origin
    return replace(
        request.origin, variables=env_files.evaluate([(read(request.base), str(request.base.absolute()))]).everything
    )


def _from_yaml(found: list[Any], request: Request) -> Imported:
    first, origin = found[0], _origin(request)
    if any(documents.at(document, "apiVersion") and documents.at(document, "kind") for document in found):
        commands = kubernetes.commands(found, origin)
    elif isinstance(documents.at(first, "services"), dict):
        commands = compose_files.commands(first, origin, origin.variables)
    elif recipes.is_llama_swap(first):
        commands = list(recipes.llama_swap(first, origin))
    elif not (commands := list(recipes.recipes(found, origin))):
        if documents.at(first, "model") and documents.at(first, "defaults"):
            return _from_defaults(first, request)
        results = map(begin, [request.engine] if request.engine else ENGINES)
        result = max(results, key=lambda result: documents.flag_share(result, first))
        if len(found) > 1 or documents.flag_share(result, first) < 0.5:
            names = ", ".join(list(documents.mapping(first))[:5]) or "none"
            raise ConfigError(
                f"{request.path.name} is YAML or JSON of an unknown form (its keys: {names}). {KNOWN_FORMS}"
            )
        documents.add_flags(result, first, request.path.name)
        return result
    return chosen(servers_of(commands, request), request)


def _from_defaults(recipe: Any, request: Request) -> Imported:
    """Import a recipe whose launcher writes the command."""
    values, variables, others = recipes.loose_values(recipe)
    result = begin(
        request.engine or keys.engine_of(values | {"LAUNCH_ENGINE": documents.text_of(recipe.get("runtime"))})
    )
    keys.add_keys(result, values, values, frozenset())
    for name, value in variables.items():
        result.add_variable(name, value)
    result.left_out += others
    return result


def _as_typed(text: str) -> str:
    """Return the text without what comes along when a command is copied from a page or a terminal."""
    text = re.sub(r"(?m)\\[ \t]+$", r"\\", re.sub(r"(?m)^\$ ", "", text))
    return re.sub(r"(?<=[ =])<[A-Za-z][\w -]*\w>(?=\s|$)", r"'\g<0>'", text)


def _from_shell(text: str, request: Request) -> Imported:
    """Return a script if it starts an engine, and otherwise an env file."""
    path, trace, origin = str(request.path.absolute()), Trace(), _origin(request)
    is_script = (text.startswith("#!") and ".env" not in request.path.name) or request.path.suffix in (".sh", ".bash")
    try:
        scripts.trace_of(origin, _as_typed(text), path, request.arguments, trace)
        found = scripts.follow(
            origin, _as_typed(text), path, request.arguments, lambda command: wrappers.servers(command, request.engine)
        )
    except NotShell as error:
        if not re.search(r"(?m)^\s*(export )?\w+ *\+?=", text) or re.search(r"(?m)^[^#=]*\b(serve|docker run) ", text):
            raise ConfigError(f"{error}. That is no shell text. {KNOWN_FORMS}") from None
        found = []
    if found and (is_script or trace.started or not trace.assigned):
        return chosen(found, request)
    for written, content in trace.written.items():  # An installer may write the real file from a here-document.
        if written.endswith((".service", ".yaml", ".yml")) and trace.started:
            return _import(content, replace(request, path=Path(written)))
    result = None if is_script and any(map(_may_start_something, trace.started)) else _from_env_file(text, request)
    if result is None:
        raise ConfigError(no_engine(request, scripts.not_run(trace.started)))
    return result


def _may_start_something(command: Command) -> bool:
    return command.program not in ("mkdir", "ulimit", "umask")


def _from_env_file(text: str, request: Request) -> Imported | None:
    files = [(read(request.base), str(request.base.absolute()))] if request.base else []
    evaluated = env_files.evaluate([*files, (text, str(request.path.absolute()))])
    trace = evaluated.trace
    if not trace.assigned:
        return None
    if request.service or request.arguments:
        raise ConfigError(f"{request.path.name} is an env file, which has no services and takes no arguments.")
    result = begin(request.engine or keys.engine_of(evaluated.everything))
    result.hide(evaluated.everything)
    keys.add_keys(result, evaluated.changed, evaluated.everything, frozenset(trace.read))
    result.left_out += [*trace.notes, *scripts.not_run(trace.started)]
    return result
