"""LAUNCH_VERIFY: the user's own checks, read from a YAML file."""

import json
import re
from pathlib import Path

import yaml

from launcher.config import envfile, yaml_text
from launcher.config.settings import Settings
from launcher.errors import ConfigError, did_you_mean
from launcher.plan import options
from launcher.plan.model import CHAT, OwnCheck

_MOST = 100
_FIELDS = ("name", "path", "body", "expect")
_EXAMPLE = "such as `- {name: greets, body: {messages: [{role: user, content: Hi}]}, expect: (?i)hello}`"


def of_settings(settings: Settings, key: str) -> tuple[str, tuple[OwnCheck, ...]]:
    """Return the file and its checks. A mistake becomes a finding."""
    path = options.locate(settings, key, settings.get(key))
    try:
        return str(path), read(path, settings.label(path))
    except ConfigError as error:
        settings.findings.error("" if path.is_file() else settings.where(key), str(error))
        return "", ()


def read(path: Path, label: str) -> tuple[OwnCheck, ...]:
    """Raises ConfigError, with the line."""
    documents = yaml_text.nodes(envfile.decode_text(envfile.read_bytes(path), label), label)
    entries = []
    for document in (document for document in documents if document.value):
        if not isinstance(document, yaml.SequenceNode):
            raise _mistake(label, document, f"expected a list of checks, {_EXAMPLE}.")
        entries += document.value
    if not entries:
        raise ConfigError(f"{label}:1: expected a list of checks, {_EXAMPLE}.")
    if len(entries) > _MOST:
        raise ConfigError(f"{label}: more than the limit of {_MOST} checks.")
    checks: dict[str, OwnCheck] = {}
    for entry in entries:
        if (check := _check(entry, label)).name in checks:
            raise _mistake(label, entry, f"an earlier check is also called {check.name!r}.")
        checks[check.name] = check
    return tuple(checks.values())


def _mistake(label: str, at: yaml.Node, message: str) -> ConfigError:
    return ConfigError(f"{label}:{at.start_mark.line + 1}: {message}")


def _fields(entry: yaml.Node, label: str) -> dict[str, yaml.Node]:
    if not isinstance(entry, yaml.MappingNode):
        raise _mistake(label, entry, f"expected a check, {_EXAMPLE}.")
    fields: dict[str, yaml.Node] = {}
    for key, value in entry.value:
        if (name := str(key.value)) not in _FIELDS:
            raise _mistake(label, key, f"a check has only {', '.join(_FIELDS)}.{did_you_mean(name, _FIELDS)}")
        if name in fields:
            raise _mistake(label, key, f"this check has {name} twice. Each check begins with a dash.")
        if not isinstance(value, yaml.MappingNode if name == "body" else yaml.ScalarNode) or not value.value:
            kind = "the request's JSON object" if name == "body" else "text; put it in 'quotes'"
            raise _mistake(label, key, f"{name} has to be {kind}.")
        fields[name] = value
    return fields


def _check(entry: yaml.Node, label: str) -> OwnCheck:
    fields = _fields(entry, label)
    # Text stays as it is written, so that `expect: 042` or `expect: true` is no number or truth value.
    texts = {name: value.value.strip("\n") for name, value in fields.items() if name != "body"}
    path = texts.get("path", CHAT)
    needed = ("name", "expect", "body") if path.endswith("/completions") else ("name", "expect")
    if missing := [name for name in needed if name not in fields]:
        raise _mistake(label, entry, f"this check has no {' and no '.join(missing)}.")
    if not re.fullmatch(r"/[\w./-]*", path, re.ASCII):
        raise _mistake(label, fields["path"], f"expected a path on the engine, such as {CHAT}.")
    try:
        options.pattern(texts["expect"])
    except ValueError as error:
        raise _mistake(label, fields["expect"], f"{error}.") from None
    body = yaml_text.typed(yaml_text.value_of(fields["body"], label)) if "body" in fields else None
    return OwnCheck(" ".join(texts["name"].split()), path, json.loads(json.dumps(body, default=str)), texts["expect"])
