"""YAML as people write it, within a limit."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import yaml

from launcher.errors import ConfigError

_MOST_VALUES = 100_000  # A few anchors that repeat each other can stand for billions.


class _Loader(yaml.SafeLoader):
    """Numbers, dates and YAML 1.1's yes and no stay as written: 8000:22 is a port, and 1.10 a version."""

    _is_in_text = False

    def scan_plain(self) -> Any:
        """PyYAML ends the text of {content: Why?} at the question mark, and YAML does not."""
        self._is_in_text = True
        try:
            return super().scan_plain()
        finally:
            self._is_in_text = False

    def peek(self, index: int = 0) -> str:
        character = str(super().peek(index))
        return "x" if character == "?" and self._is_in_text else character


for _tag in ("int", "float", "timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda loader, node: _Written(node.value))
_Loader.add_constructor(
    "tag:yaml.org,2002:bool", lambda loader, node: {"true": True, "false": False}.get(node.value.lower(), node.value)
)


class _Written(str):
    """Unquoted, and so a number where it goes into JSON."""


@contextmanager
def _errors_named(label: str) -> Iterator[None]:
    try:
        yield
    except yaml.MarkedYAMLError as error:  # The error's own text quotes the line, which may hold a secret.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"{label}:{line}: not YAML: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError):
        raise ConfigError(f"{label}: not YAML that can be read.") from None


def nodes(text: str, label: str) -> list[yaml.Node]:
    """Return each document as a tree that knows its lines."""
    with _errors_named(label):
        found = list(yaml.compose_all(text, _Loader))
    _count(list(found), label)
    return found


def value_of(node: yaml.Node, label: str) -> Any:
    with _errors_named(label):
        return _Loader("").construct_document(node)


def load(text: str, label: str) -> list[Any]:
    documents = (value_of(node, label) for node in nodes(text, label))
    return [document for document in documents if document is not None] or [{}]


def _count(pending: list[Any], label: str) -> None:
    for _ in range(_MOST_VALUES):
        if not pending:
            return
        node = pending.pop()
        pending += node if isinstance(node, tuple) else node.value if isinstance(node.value, list) else []
    raise ConfigError(f"{label}: it expands to more than the limit of {_MOST_VALUES:,} values.")


def typed(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(typed, value))
    is_number = isinstance(value, _Written) and re.fullmatch(
        r"-?(0|[1-9][0-9]{0,30})(\.[0-9]+)?([eE][-+]?[0-9]+)?", value
    )
    return json.loads(value) if is_number else value
