"""One flag's value, checked against its type and turned into options. Failures are ValueErrors."""

import json
import math
import re
from typing import Any

from launcher import units
from launcher.config.expansion import split_words
from launcher.engines.catalogue import Flag
from launcher.engines.flags import Option
from launcher.engines.registry import ENGINES
from launcher.errors import did_you_mean

_ENGINE_SIZE = re.compile(r"-1|\d+[KMGT]?|\d+(\.\d+)?[kmgt]")


def options_for(flag: Flag, text: str, words: str, negated: bool = False) -> tuple[Option, ...]:
    """`words` is the text with its inner quotes kept, for a flag that takes several values."""
    if flag.type == "bool":
        if units.boolean(text) != negated:
            return (Option.of(flag.name),)
        return (Option(flag.name, tuple(flag.negations[:1]), is_negated=True),) if flag.negations else ()
    if flag.optional_value and text.lower() == "true":
        return (Option.of(flag.name),)
    values = [checked(flag, word) for word in (split_words(words) if flag.many or flag.repeats else [text])]
    if flag.repeats:
        return tuple(Option.of(flag.name, value) for value in values)
    if len(values) == 1 and re.match(r"-[^\d.]", values[0]):  # argparse would take it for a flag.
        return (Option(flag.name, (f"--{flag.name}={values[0]}",), (values[0],)),)
    return (Option.of(flag.name, *values),)


def checked(flag: Flag, text: str) -> str:
    if flag.type == "json" or (flag.type == "json-or-text" and text.lstrip().startswith("{")):
        parse_json(text)
        return text
    if flag.takes_auto and text.lower() == "auto":
        return text
    if flag.type == "size" and not _ENGINE_SIZE.fullmatch(text):
        text = str(units.size(text))
    elif flag.type == "int" and not re.fullmatch(r"-?[0-9]{1,20}", text):
        raise ValueError("expected a whole number")
    elif flag.type == "float" and not _is_number(text):
        raise ValueError("expected a number, with a point for decimals")
    if flag.choices and text not in flag.choices and text.replace("-", "_") not in flag.choices:
        raise ValueError(f"expected one of {', '.join(flag.choices)}.{did_you_mean(text, flag.choices)}".rstrip(".?"))
    _check_range(flag.name, text)
    return text


def _is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False


def _check_range(name: str, text: str) -> None:
    engines = ENGINES.values()
    if any(name == engine.fraction_flag for engine in engines) and not 0 < float(text) <= 1:
        percent = f", such as {float(text) / 100:g}" if 1 < float(text) <= 100 else ""
        raise ValueError(f"expected a fraction above 0 and at most 1{percent}")
    if name.endswith("port") and text.lstrip("-").isdigit() and not 0 < int(text) < 65536:
        raise ValueError("expected a port from 1 to 65535")
    is_context = any(name == engine.context_flag for engine in engines) and text != "-1"  # That asks for what fits.
    counts_from_one = is_context or any(re.fullmatch(engine.counting_flags, name) for engine in engines)
    if counts_from_one and re.fullmatch(r"0|-\d+", text):
        raise ValueError("expected a number from 1")
    if any(name == engine.cache_size_flag for engine in engines) and units.size(text) < 2**20:
        raise ValueError("that is in bytes; give a unit, such as 6GiB")


def parse_json(text: str) -> Any:
    """The engine also takes sizes such as 32K where JSON has numbers."""

    def as_number(match: re.Match[str]) -> str:
        return str(units.size(match[1])) if match[1] else match[0]

    try:
        return json.loads(re.sub(r'"(?:\\.|[^"\\])*"|(\d+(?:\.\d+)?[kKmMgGtT])\b', as_number, text))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f'not JSON ({error}); write it bare or in single quotes, with " round its keys') from None


def with_member(document: Any, path: list[str], text: str) -> dict[str, Any]:
    """Return the JSON object with one member set, or dropped where the text is empty."""
    if not isinstance(document, dict):
        raise ValueError("the value that it would be merged into is not a JSON object")
    head, *rest = path
    if rest:
        return document | {head: with_member(document.get(head, {}), rest, text)}
    if not text:
        return {key: value for key, value in document.items() if key != head}
    try:
        return document | {head: parse_json(text.lower() if text.lower() in ("true", "false") else text)}
    except ValueError:
        if text.lstrip().startswith(("{", "[")):
            raise
        return document | {head: text}
