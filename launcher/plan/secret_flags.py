"""Flags that hold a secret, such as a password in KV_TRANSFER_CONFIG.

The Plan has the flag with its secret members masked. The real value is a secret, and reaches the engine in a config
file in memory.
"""

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.config import secrets
from launcher.config.expansion import fill
from launcher.config.settings import COMMAND_LINE, Settings
from launcher.engines.catalogue import Catalogue, key_of, name_of
from launcher.engines.flags import Flags, Option
from launcher.plan.arguments import Arguments
from launcher.plan.flag_values import parse_json
from launcher.plan.model import Plan, Secret
from launcher.plan.variables import Variables

_PREFIX = "LAUNCH_SECRET_FLAG_"


def hide(settings: Settings, arguments: Arguments, variables: Variables, flags: Flags) -> Flags:
    """Mask the secret members, and add a secret for each flag that has one."""
    known = _known_secrets(settings)
    for name, given in arguments.keyed.items():
        if not given.value.lstrip().startswith("{") or not (document := arguments.document(name)):
            continue
        if (masked := _masked(document, known)) == document:
            continue
        if arguments.given("config"):
            message = (
                f"{given.flag.key} holds a secret, which would show in the process list. Move it to CONFIG's file."
            )
            settings.findings.error(given.entry.where, message)
        files = {settings.current[key].file for key, flag in arguments.flag_of.items() if flag == name}
        origin = COMMAND_LINE if files == {COMMAND_LINE} else min(files - {COMMAND_LINE})
        variables.add_secret(Secret(given.flag.key, _PREFIX + given.flag.key, origin), given.value)
        shown = json.dumps(masked, separators=(",", ":"))
        flags = flags.replacing(Option.of(name, shown))
    return flags


def _known_secrets(settings: Settings) -> list[str]:
    """A flag may be made from one of these."""
    values = settings.caller_reads | {key: entry.value for key, entry in settings.current.items()}
    return [value for key, value in values.items() if value and secrets.is_secret(key)]


def _masked(value: Any, known: Iterable[str], member: str = "") -> Any:
    if isinstance(value, dict):
        return {key: _masked(inner, known, key) for key, inner in value.items()}
    if isinstance(value, list):
        return [_masked(inner, known, member) for inner in value]
    if value in (None, "") or isinstance(value, bool):
        return value
    text = str(value)
    holds_one = text in known or secrets.embedded(text) or secrets.redact(text, known) != text
    return secrets.MASK if holds_one or secrets.SECRET_MEMBER.search(member) else value


def is_flag(secret: Secret) -> bool:
    return secret.variable.startswith(_PREFIX)


def recovered(settings: Settings, plan: Plan, secret: Secret) -> str:
    """Return the flag as the files give it now, unless more than its secrets has changed."""
    value = Arguments(settings, plan.kind, Catalogue(plan.engine), may_be_patched=True).value(name_of(secret.key))
    known = _known_secrets(settings)
    with suppress(ValueError):
        masked = json.dumps(_masked(parse_json(value), known), separators=(",", ":"))
        is_same = masked == plan.ranks[0].flags.value(name_of(secret.key))
        return value if is_same and secrets.MASK not in value else ""
    return ""


def file_for(name: str) -> Path:
    """`name` is unique to one slot of one run."""
    return Path("/dev/shm", f"{name}.yaml")


def remove_file(name: str) -> None:
    with suppress(OSError):
        file_for(name).unlink()


def in_file(plan: Plan, flags: Flags) -> list[Secret]:
    """Return the secrets that the engine reads from our file. It takes one file, so the user's has to hold its keys."""
    keys = () if flags.has("config") else list(map(key_of, plan.kind.key_flags))
    return [secret for secret in plan.secrets if is_flag(secret) or secret.key in keys]


def moved_to_file(plan: Plan, flags: Flags, values: Mapping[str, str], late: dict[str, str], file: Path) -> Flags:
    """Write the secret flags to the file, and name the file in their place."""
    secret = {name_of(entry.key): fill(values[entry.key], late).strip() for entry in in_file(plan, flags)}
    file.unlink(missing_ok=True)
    with open(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as output:
        json.dump(secret, output)  # JSON is YAML.
    return flags.without(*secret).plus(Option.of("config", str(file)))
