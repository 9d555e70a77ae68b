"""YAML and JSON as data, and the engines' own `--config` file."""

import json
import re
from collections.abc import Iterator
from typing import Any

import yaml

from launcher.engines.catalogue import key_of
from launcher.errors import ConfigError
from launcher.importing.imported import Imported

_MOST_VALUES = 100_000  # A few anchors that repeat each other can stand for billions.


class _Loader(yaml.SafeLoader):
    """Numbers, dates and YAML 1.1's yes and no stay as written: 8000:22 is a port, and 1.10 a version."""


for _tag in ("int", "float", "timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda loader, node: _Written(node.value))
_Loader.add_constructor(
    "tag:yaml.org,2002:bool", lambda loader, node: {"true": True, "false": False}.get(node.value.lower(), node.value)
)


class _Written(str):
    """Unquoted, and so a number where it goes into JSON."""


def load(text: str, label: str) -> list[Any]:
    try:
        _count(list(yaml.compose_all(text, _Loader)), label)
        return [document for document in yaml.load_all(text, _Loader) if document is not None] or [{}]
    except yaml.MarkedYAMLError as error:  # The error's own text quotes the line, which may hold a secret.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"{label}:{line}: not YAML: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError):
        raise ConfigError(f"{label}: not YAML that can be read.") from None


def _count(pending: list[Any], label: str) -> None:
    for _ in range(_MOST_VALUES):
        if not pending:
            return
        node = pending.pop()
        pending += node if isinstance(node, tuple) else node.value if isinstance(node.value, list) else []
    raise ConfigError(f"{label}: it expands to more than the limit of {_MOST_VALUES:,} values.")


def _typed(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_typed, value))
    is_number = isinstance(value, _Written) and re.fullmatch(
        r"-?(0|[1-9][0-9]{0,30})(\.[0-9]+)?([eE][-+]?[0-9]+)?", value
    )
    return json.loads(value) if is_number else value


def text_of(value: Any) -> str:
    return "" if value is None else str(value) if isinstance(value, str) else json.dumps(_typed(value), default=str)


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def mapping(value: Any) -> dict[str, Any]:
    return {str(key): item for key, item in value.items()} if isinstance(value, dict) else {}


def at(value: Any, *path: str) -> Any:
    for key in path:
        value = mapping(value).get(key)
    return value


def mappings_in(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield mapping(value)
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from mappings_in(item)


def pairs(value: Any) -> dict[str, str | None]:
    """Return variables from a mapping, or from a list of NAME=VALUE. None where only the name is given."""
    if isinstance(value, dict):
        return {name: None if item is None else text_of(item) for name, item in mapping(value).items()}
    items = (text_of(item).partition("=") for item in listed(value))
    return {name: content if equals else None for name, equals, content in items}


def flag_share(result: Imported, document: Any) -> float:
    """Return how much of it is the engine's flags."""
    keys = [key_of(name) for name in mapping(document)]
    return sum(key in result.catalogue.keys or key in result.catalogue.removed for key in keys) / max(len(keys), 1)


def add_flags(result: Imported, document: Any, label: str) -> None:
    if not isinstance(document, dict):
        raise ConfigError(f"{label}: expected a mapping of flags to values.")
    for name, value in mapping(document).items():
        option = f"--{(name.lower() if name.isupper() else name).lstrip('-')}"
        flag = (result.catalogue.option(option) or (None,))[0]
        if flag and flag.type == "bool" and value in ("yes", "no", "on", "off", "1", "0"):
            value = value in ("yes", "on", "1")
        if value is None or (value is False and not (flag and flag.type == "bool")):
            result.left_out.append(f"{name}: it is {'empty' if value is None else 'off'}, so the default holds")
        elif not flag and any(mappings_in(value)):
            result.left_out.append(f"{name}: no flag of the engine. For a fork's, write FLAG_{key_of(name)}")
        elif isinstance(value, bool):
            result.add_arguments([option] if value else [option, "false"])
        elif isinstance(value, list) and flag and flag.repeats:
            result.add_arguments([f"{option}={text_of(item)}" for item in value])
        elif isinstance(value, list) and not (flag and flag.type == "json"):
            result.add_arguments([option, *map(text_of, value)])
        else:
            result.add_arguments([f"{option}={text_of(value)}"])
