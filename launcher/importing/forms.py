"""Tells a file's form from its content, and hands it to that form's reader."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.config import yaml_text
from launcher.config.envfile import read_text
from launcher.config.expansion import split_words
from launcher.engines.catalogue import Catalogue
from launcher.engines.registry import DEFAULT, ENGINES, VARIABLE_PREFIXES
from launcher.errors import ConfigError
from launcher.host.containers import mount_points
from launcher.importing import compose_files, documents, env_files, keys, kubernetes, recipes, scripts, systemd
from launcher.importing.command import Command
from launcher.importing.imported import Imported
from launcher.importing.readers import TEMPLATE, where_the_rest_is
from launcher.importing.request import KNOWN_FORMS, Request, chosen, no_engine, servers_of
from launcher.importing.shell.state import Trace
from launcher.importing.shell.syntax import NotShell
from launcher.plan import synonyms

# Tried in order, on the text without its comments.
_REFUSED = {
    r"\A\s*(ARG .*\s+)*FROM \S+": "a Dockerfile or a Modelfile. Import the command that runs it",
    r"\{\{-? *(\.Values|\.Release|include )": "a Helm template. Import the output of `helm template`",
    r"(?m)\A\s*^(import \w[\w., ]*$|from [\w.]+ import |\"\"\")": "a Python program. Import the command that it runs",
    r"(?m)^[ -]*repository:(.*\n){1,4} *tag:": "a Helm chart's values. Import the output of `helm template`",
    r"\A\s*<[?!a-zA-Z]": "XML or HTML",
    r"(?m)^\[Container\]$": "a Quadlet. Import the unit that `systemctl cat` prints for it",
    r"\A\s*\[\[?[\w.:\"-]+\]\]?\s*\n": "an INI or TOML file. Import the command in it",
}
_NO_BREAK_SPACE = "\u00a0"  # Text that is copied from a web page often has these.
# A unit may follow a stray line, but not a here-document's opening or a quote.
_UNIT = re.compile(r"""(;.*\n|(?!;)[^<"'|\n]*\n)*?[ \t]*\[(Unit|Service)\]\s""")
_YAML = re.compile(r"""\s*(---|%YAML|\{\s*"|(- +)?["']?[\w.-]+["']? *:(\s|$))""")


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
    unread = [key for key in result.keys if result.is_plainly_a_variable(key) and not _is_read(key, result)]
    strangers = (key for key in unread if not key.startswith(VARIABLE_PREFIXES))
    if result.keys.keys() <= {"LAUNCH_ENGINE", *strangers} and not result.builds_on:
        raise ConfigError("\n".join([f"Found no setting of an engine in {request.path.name}.", *result.account()]))
    if names := ", ".join(unread):
        result.remarks.append(f"Nothing is known to read {names}. Kept as variables: remove what is not one.")
    result.remarks += _on_a_missing_mount(result)
    return result


def _unfenced(text: str) -> str:
    """Keep, of Markdown, only its code."""
    blocks = re.findall(r"(?ms)^```\w*\n(.*?)^```", text)
    return "\n".join(blocks) if blocks and not text.startswith("#!") else text


def _is_read(key: str, result: Imported) -> bool:
    if key.startswith(VARIABLE_PREFIXES) and not result.builds_on:
        return key in result.catalogue.variables
    return synonyms.is_read(key, result.catalogue)


def _on_a_missing_mount(result: Imported) -> Iterator[str]:
    model = Path(result.keys.get("MODEL", ""))
    if "LAUNCH_IMAGE" in result.keys and model.is_absolute() and not os.path.exists(model):
        points = mount_points(split_words(result.keys.get("LAUNCH_CONTAINER_ARGS", "")))
        if not any(map(model.is_relative_to, points)):
            yield f"The model's mount is missing. Add -v FOLDER:{model} to LAUNCH_CONTAINER_ARGS, or set MODEL=FOLDER."


def _import(text: str, request: Request) -> Imported:
    label, statements = request.path.name, re.sub(r"(?m)^[ \t]*#.*", "", text)
    if "[Service]" in text and "[Container]" not in text and _UNIT.match(statements):
        commands = systemd.commands(text, str(request.path.absolute()), _origin(request))
        return chosen(servers_of(commands, request), request)
    is_shell = text.startswith("#!") and "sh" in text.partition("\n")[0]
    for pattern, name in _REFUSED.items():
        if not is_shell and re.search(pattern, statements):
            raise ConfigError(f"{label} looks like {name}.")
    if not is_shell and (_YAML.match(statements) or request.path.suffix in (".yaml", ".yml")):
        return _from_yaml(yaml_text.load(text, label), request)
    return _from_shell(text, request)


def _origin(request: Request) -> Command:
    """Return the command's origin, with the variables of --base."""
    if not request.base:
        return request.origin
    variables = env_files.evaluate([(text := read_text(request.base), str(request.base.absolute()))]).everything
    # It also stands in for the file that it is a template of, which a script or a Compose file may read.
    copy = TEMPLATE.sub("", str(request.base.absolute()))
    return replace(request.origin, variables=variables, written={copy: text})


def _from_yaml(found: list[Any], request: Request) -> Imported:
    first, origin = found[0], _origin(request)
    if any(documents.at(document, "apiVersion") and documents.at(document, "kind") for document in found):
        commands = kubernetes.commands(found, origin)
    elif isinstance(documents.at(first, "services"), dict):
        commands = compose_files.commands(first, request.path.name, origin)
    elif recipes.is_llama_swap(first):
        commands = list(recipes.llama_swap(first, origin))
    elif not (commands := list(recipes.recipes(found, origin))):
        if documents.at(first, "model") and documents.at(first, "defaults"):
            return _from_defaults(first, request)
        return _from_own_config(found, request)
    return chosen(servers_of(commands, request), request)


def _from_own_config(found: list[Any], request: Request) -> Imported:
    """Import the file that an engine reads with --config."""
    shares = {name: documents.flag_share(Catalogue(name), found[0]) for name in ENGINES}
    result = Imported.begin(engine := request.engine or max(shares, key=shares.__getitem__))
    if len(found) > 1 or shares[engine] < 0.5:
        names = ", ".join(list(documents.mapping(found[0]))[:5]) or "none"
        raise ConfigError(f"{request.path.name} is YAML of an unknown form (its keys: {names}). {KNOWN_FORMS}")
    if not request.engine and len({*shares.values()}) == 1:
        result.note_guessed_engine()
    documents.add_flags(result, found[0], request.path.name)
    result.rest = "Flags may live elsewhere, in the command that reads this file."
    return result


def _from_defaults(recipe: Any, request: Request) -> Imported:
    """Import a recipe whose launcher writes the command."""
    values, variables, others = recipes.loose_values(recipe)
    runtime = documents.text_of(recipe.get("runtime"))
    result = keys.choose_engine(values, documents.text_of(recipe), request.engine or runtime)
    result.rest = "Flags may live elsewhere, in the launcher that this recipe is for."
    keys.add_keys(result, values, values)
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
    directives = re.findall(r"(?m)^(#(?:SBATCH|PBS|BSUB) +\S.*?)(?: +#.*)?$", text)
    origin = origin.listing(directives, "`launch export slurm` writes a job, to which you can add them")
    is_script = (text.startswith("#!") and ".env" not in request.path.name) or request.path.suffix in (".sh", ".bash")
    script = origin, _as_typed(text), path, request.arguments
    try:
        scripts.trace_of(*script, trace)
        found = scripts.follow(*script, request.servers)
    except NotShell as error:
        if not re.search(r"(?m)^\s*(export )?\w+ *\+?=", text) or re.search(r"(?m)^[^#=]*\b(serve|docker run) ", text):
            raise ConfigError(f"{error}. That is no shell text. {KNOWN_FORMS}") from None
        found = []
    if found and (is_script or trace.started or not trace.assigned):
        return chosen(found, request)
    for written, content in trace.written.items():  # An installer may write the real file from a here-document.
        if written.endswith((".service", ".yaml", ".yml")) and trace.started:
            return _import(content, replace(request, path=Path(written)))
    starts_something = any(command.program not in ("mkdir", "ulimit", "umask") for command in trace.started)
    result = None if is_script and starts_something else _from_env_file(text, request)
    if result is None:
        raise ConfigError(no_engine(request, trace.started, scripts.not_run(trace.started)))
    return result


def _from_env_file(text: str, request: Request) -> Imported | None:
    files = [(read_text(request.base), str(request.base.absolute()))] if request.base else []
    files.append((text, str(request.path.absolute())))
    evaluated = env_files.evaluate(files)
    trace = evaluated.trace
    if not trace.assigned:
        return None
    if request.service or request.arguments:
        raise ConfigError(f"{request.path.name} is an env file, which has no services and takes no arguments.")
    result = keys.choose_engine(evaluated.everything, "\n".join(content for content, _ in files), request.engine)
    result.hide(evaluated.everything)
    keys.add_keys(result, evaluated.changed, evaluated.everything, frozenset(trace.read))
    result.left_out += [*trace.notes, *scripts.not_run(trace.started)]
    result.rest = "" if result.builds_on else where_the_rest_is(request.path, evaluated.changed)
    return result
