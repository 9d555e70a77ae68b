"""YAML that holds a command as text: llama-swap's configs, and the recipes of various launchers."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from launcher.config.expansion import check_length, split_words
from launcher.engines.catalogue import key_of
from launcher.importing import deferred
from launcher.importing.command import Command
from launcher.importing.documents import at, listed, mapping, pairs, text_of

_COMMAND_KEYS = ("command", "cmd", "run", "commands", "script", "entrypoint", "launch", "serve", "start", "exec")
_VARIABLE_KEYS = ("env", "envs", "environment", "env_vars", "environment_variables")
_PARAMETER_KEYS = ("defaults", "params", "parameters", "vars", "variables")
_IMAGE_KEYS = ("container", "image", "docker_image", "container_image")
_ADVICE = "Patches go in LAUNCH_OVERLAYS, and set-up in LAUNCH_BEFORE_START"
_PLACEHOLDER, _JINJA = r"(?<!\$)\{([A-Za-z_][\w-]*)\}", r"\$?\{\{ *([A-Za-z_][\w-]*) *\}\}"
_MOST_ROUNDS = 16  # This bounds macros within macros.
_FIRST_SWAP_PORT = "5800"


def is_llama_swap(document: Any) -> bool:
    return any(at(model, "cmd") for model in mapping(at(document, "models")).values())


def llama_swap(document: Any, origin: Command) -> Iterator[Command]:
    """Find each model's. llama-swap splits a command itself, with no shell."""
    for name, model in mapping(at(document, "models")).items():
        macros = mapping(at(document, "macros")) | mapping(at(model, "macros"))
        macros |= {"MODEL_ID": name, "PORT": at(document, "startPort") or _FIRST_SWAP_PORT}
        text = _substituted(text_of(at(model, "cmd")), r"\$\{([\w-]+)\}", macros)
        variables = {
            key: _from_caller(_substituted(value or "", r"\$\{([\w-]+)\}", macros))
            for key, value in pairs(at(model, "env")).items()
        }
        words = split_words(_from_caller(re.sub(r"(?m)^\s*#.*$|\\[ \t]*$", "", text)))
        command = replace(origin, words=tuple(words), variables=variables, name=name)
        if "${PORT}" in text_of([at(model, "cmd"), macros]):
            command = command.noting(f"llama-swap's choice of a port: it is {macros['PORT']}. PORT=auto chooses too")
        others = [key for key in (*mapping(document), *mapping(model)) if key not in ("models", "macros", "cmd", "env")]
        yield command.listing(others, "settings of llama-swap itself, which the engine never saw")


def _from_caller(text: str) -> str:
    return re.sub(r"\$\{env\.(\w+)\}", lambda found: deferred.reference(found[1]), text)


def _substituted(text: str, placeholder: str, values: Mapping[str, Any]) -> str:
    for _ in range(_MOST_ROUNDS):
        text = re.sub(placeholder, lambda found: text_of(values.get(found[1], found[0])), text)
        check_length(len(text))
    return text


def recipes(document: Any, origin: Command, outer: Mapping[str, Any] = {}, name: str = "") -> Iterator[Command]:
    """Find every command at any depth, with what the levels around it say."""
    if isinstance(document, list):
        for item in document:
            yield from recipes(item, origin, outer, name)
    own = mapping(document)
    recipe = {**outer, **own} | {
        key: mapping(outer[key]) | own[key] for key in own.keys() & outer.keys() if isinstance(own[key], dict)
    }
    name = text_of(own.get("name")) or name
    for key, value in own.items():
        if key in _COMMAND_KEYS and value and not isinstance(value, dict | bool):
            yield _command(recipe, key, replace(origin, name=name))
        elif key not in (*_VARIABLE_KEYS, *_PARAMETER_KEYS) and isinstance(value, dict | list):
            yield from recipes(value, origin, {other: item for other, item in recipe.items() if other != key}, key)


def _image(recipe: dict[str, Any]) -> str:
    return next((text_of(at(recipe[key], "image") or recipe[key]) for key in _IMAGE_KEYS if recipe.get(key)), "")


def _command(recipe: dict[str, Any], key: str, origin: Command) -> Command:
    lines = [text_of(line) for line in listed(recipe[key])]
    is_one_command = len(lines) > 1 and " " not in lines[0]
    text = deferred.joined([*lines, *map(text_of, listed(recipe.get("args")))]) if is_one_command else "\n".join(lines)
    parameters = {name: value for group in _PARAMETER_KEYS for name, value in mapping(recipe.get(group)).items()}
    values = {name: value for name, value in recipe.items() if not isinstance(value, dict | list)} | parameters
    used = set(re.findall(r"\{+ *([\w-]+) *\}", text_of([text, parameters])))
    missing = {name: deferred.unknown(f"{{{name}}}, which has no default") for name in used}
    if re.search(_JINJA, text):
        text = _substituted(text, _JINJA, missing | values)
    else:
        if "{{" in text:  # Python's format doubles the braces that are no placeholder's.
            text = re.sub(rf"{_PLACEHOLDER}|\{{\{{|\}}\}}", lambda found: found[0] if found[1] else found[0][0], text)
        text = _substituted(text, _PLACEHOLDER, missing | values)
    variables = {
        name: deferred.reference(name) if value is None else _substituted(value, _PLACEHOLDER, values)
        for group in _VARIABLE_KEYS
        for name, value in pairs(recipe.get(group)).items()
    }
    image = _image(recipe)
    read = (key, "args", "name", "description", *used, *_VARIABLE_KEYS, *_PARAMETER_KEYS, *_IMAGE_KEYS)
    others = [name for name in recipe if name not in read and not (name == "model" and text_of(recipe[name]) in text)]
    origin = origin.listing(others, f"not in the command. {_ADVICE}")
    unused = [name for name in parameters if name not in used]
    origin = origin.listing(unused, "the command does not use these defaults. To apply one, add it in capitals")
    run = ("docker", "run", "--network=host", *(f"--env={name}" for name in variables), image)
    client = run if image and "docker run" not in text else ()
    assigned = {name: text_of(value) for name, value in values.items()}
    return replace(origin, words=(*client, "sh", "-c", text), variables=variables, assigned=assigned)


def loose_values(recipe: dict[str, Any]) -> tuple[dict[str, str], dict[str, str], list[str]]:
    """Read a recipe without a command: its settings as an env file's keys, its variables, and a note on the rest."""
    values = {key_of(name): text_of(value) for name, value in mapping(recipe["defaults"]).items()}
    values["MODEL"] = text_of(recipe["model"])
    if image := _image(recipe):
        values["LAUNCH_IMAGE"] = image
    variables = {name: value or "" for group in _VARIABLE_KEYS for name, value in pairs(recipe.get(group)).items()}
    others = [str(key) for key in recipe if key not in ("model", "defaults", *_IMAGE_KEYS, *_VARIABLE_KEYS)]
    return values, variables, [f"{', '.join(others)}: no settings of the engine. {_ADVICE}"] if others else []
