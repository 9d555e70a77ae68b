"""Reports an engine's flags, variables and files as one JSON line. Each engine's own script calls this."""

from __future__ import annotations

import argparse
import base64
import csv
import dataclasses
import hashlib
import importlib.metadata
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from launcher.engines.in_engine.prelude import read_request, reply

_ALWAYS_HASHED = 2**22  # Larger files are taken from RECORD unless their size or date gives them away.


def converted(action: argparse.Action, text: str) -> Any:
    try:
        return action.type(text) if callable(action.type) else text
    except Exception:
        return None


def value_type(action: argparse.Action) -> str:
    """Tell the type by what the parser makes of samples, since most converters are anonymous functions."""
    if action.nargs == 0:
        return "bool"
    takes_text = isinstance(converted(action, "text"), str)
    mapping = converted(action, "{}")
    if isinstance(mapping, dict) or dataclasses.is_dataclass(mapping):
        return "json-or-text" if takes_text else "json"
    if action.dest.endswith("_config") and not takes_text:  # It has required keys, so it refused the empty sample.
        return "json"
    if isinstance(converted(action, "1K"), int):
        return "size"
    if isinstance(converted(action, "0.5"), float):
        return "float"
    return "int" if isinstance(converted(action, "7"), int) else "text"


def choices(action: argparse.Action) -> list[str]:
    """Some versions offer "None", turn it into None, and then refuse that."""
    offered = [str(choice) for choice in action.choices or () if choice is not None]
    return sorted(text for text in offered if text != "None" or converted(action, text) in (action.choices or ()))


def describe(action: argparse.Action, spellings: list[str], classes: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    name = next(option for option in action.option_strings if option.startswith("--"))
    negations = [
        option for option in spellings
        if option.startswith("--no-") or option in getattr(action, "negative_option_strings", ())
    ]  # fmt: skip
    negations = negations if isinstance(action, argparse.BooleanOptionalAction) else []
    model = classes.get(action.dest.title().replace("_", ""))
    keys = [field.name for field in dataclasses.fields(model)] if dataclasses.is_dataclass(model) else []
    flag = {
        "type": "json" if keys and action.nargs != 0 else value_type(action),
        "many": action.nargs in ("+", "*"),
        "repeats": isinstance(action, argparse._AppendAction),
        "optional_value": action.nargs == "?",
        "takes_auto": value_type(action) in ("size", "int") and converted(action, "auto") is not None,
        "choices": choices(action),
        "aliases": [option for option in spellings if option != name and option not in negations],
        "negations": negations,
        "keys": sorted(keys),
    }
    return name[2:], {key: value for key, value in flag.items() if value}


def catalogue(
    parser: argparse.ArgumentParser, variables: list[str], classes: dict[str, Any], fraction: float | None = None
) -> dict[str, Any]:
    """`classes` holds the dataclasses of the JSON flags. `fraction` is the default share of a GPU's memory."""
    options = parser._option_string_actions
    flags = (
        describe(action, [option for option in options if options[option] is action], classes)
        for action in parser._actions
        if action.dest != "help" and any(option.startswith("--") for option in action.option_strings)
    )
    return {"flags": dict(sorted(flags)), "variables": sorted(variables), "memory_fraction": fraction}


def files_of(base: Path, package: str) -> Iterator[Path]:
    """Return the engine's own files, and those of plugins named after it."""
    for top in sorted(base.glob(f"{package}*")):
        if not top.name.endswith("-info"):
            paths = sorted(top.rglob("*")) if top.is_dir() else [top]
            yield from (path for path in paths if "__pycache__" not in path.parts and path.is_file())


def survey(base: Path, package: str) -> tuple[dict[str, str], list[str], list[str]]:
    """Return each file's hash, the files that differ from their wheel's RECORD, and the variables in the source."""
    recorded = {}
    for record in base.glob(f"{package}*.dist-info/RECORD"):
        for name, encoded, size in csv.reader(record.read_text().splitlines()):
            if encoded and name.startswith(package) and ".dist-info/" not in name:
                sha256 = base64.urlsafe_b64decode(encoded.partition("=")[2] + "==").hex()
                recorded[name] = (sha256, int(size), record.stat().st_mtime)
    hashes, mentioned = {}, set()
    for path in files_of(base, package):
        name, status = str(path.relative_to(base)), path.stat()
        sha256, length, installed = recorded.get(name, ("", 0, 0))
        if not (_ALWAYS_HASHED < status.st_size == length and status.st_mtime <= installed):
            content = path.read_bytes()
            sha256 = hashlib.sha256(content).hexdigest()
            mentioned.update(re.findall(package.upper().encode() + rb"_[A-Z0-9_]+", content))
        hashes[name] = sha256
    edited = [name for name in sorted({*hashes, *recorded}) if hashes.get(name) != recorded.get(name, [""])[0]]
    return hashes, edited if recorded else [], sorted(word.decode() for word in mentioned)


def report(package: str, base: Path | None, describe_flags: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    answer: dict[str, Any] = {"search_path": [entry for entry in sys.path if os.path.isdir(entry)]}
    if base is None:
        return answer
    packages = {str(found.name).lower(): found.version for found in importlib.metadata.distributions()}
    files, edited, mentioned = survey(base, package)
    answer.update(base=str(base), version=packages.get(package, ""), mentioned=mentioned, edited=edited[:100])
    answer["fingerprint"] = {"python": sys.version.split()[0], "packages": packages, "files": files, "edited": edited}
    reply({**answer, "is_provisional": True})  # Importing the engine may kill this process, or hang.
    try:
        answer["catalogue"] = describe_flags()
    except (Exception, SystemExit) as error:
        answer["problem"] = f"{type(error).__name__}: {error}"
    return answer


def main(describe_flags: Callable[[], dict[str, Any]]) -> None:
    request = read_request()
    spec = importlib.util.find_spec(request["package"])
    is_package = spec and spec.origin and spec.submodule_search_locations
    base = Path(spec.origin).parent.parent if spec and spec.origin and is_package else None
    if "read" in request:
        found = [name for name in request["read"] if base and (base / name).is_file()]
        answer = {name: base64.b64encode(Path(base or "", name).read_bytes()).decode() for name in found}
    else:
        answer = report(request["package"], base, describe_flags)
    reply(answer)
    os._exit(0)  # The engine's imports leave threads behind.
