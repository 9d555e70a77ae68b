"""YAML and JSON as data, and the engines' own `--config` file."""

import json
from collections.abc import Iterator
from typing import Any

from launcher.config.yaml_text import typed
from launcher.engines.catalogue import Catalogue, key_of
from launcher.errors import ConfigError
from launcher.importing.imported import Imported


def text_of(value: Any) -> str:
    return "" if value is None else str(value) if isinstance(value, str) else json.dumps(typed(value), default=str)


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


def flag_share(catalogue: Catalogue, document: Any) -> float:
    """Return how much of it is the engine's flags. Those of another version or engine count a little less."""
    keys = [key_of(name) for name in mapping(document)]
    return sum(1 if key in catalogue.keys else 0.9 * (key in catalogue.removed) for key in keys) / max(len(keys), 1)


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
