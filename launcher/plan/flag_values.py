"""One flag's value, checked against its type and turned into arguments. Failures are ValueErrors."""

import json
import math
import re
from typing import Any

from launcher import units
from launcher.config.expansion import split_words
from launcher.engines.catalogue import Flag
from launcher.errors import did_you_mean

_FRACTIONS = ("gpu-memory-utilization", "mem-fraction-static")
_FROM_ONE = re.compile(r".*-parallel-size|[tpd]p-size|nnodes|max-num-(seqs|batched-tokens)|block-size|context-length")
_ENGINE_SIZE = re.compile(r"-1|\d+[KMGT]?|\d+(\.\d+)?[kmgt]")


def arguments(flag: Flag, text: str, words: str, negated: bool = False) -> list[str]:
    option = f"--{flag.name}"
    if flag.type == "bool":
        return [option] if units.boolean(text) != negated else list(flag.negations[:1])
    if flag.optional_value and text.lower() == "true":
        return [option]
    values = (
        [checked(flag, word) for word in split_words(words)] if flag.many or flag.repeats else [checked(flag, text)]
    )
    if flag.repeats:
        return [word for value in values for word in (option, value)]
    if len(values) == 1 and re.match(r"-[^\d.]", values[0]):  # argparse would take it for a flag
        return [f"{option}={values[0]}"]
    return [option, *values]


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
    if name in _FRACTIONS and not 0 < float(text) <= 1:
        percent = f", such as {float(text) / 100:g}" if 1 < float(text) <= 100 else ""
        raise ValueError(f"expected a fraction above 0 and at most 1{percent}")
    if name.endswith("port") and text.lstrip("-").isdigit() and not 0 < int(text) < 65536:
        raise ValueError("expected a port from 1 to 65535")
    if (_FROM_ONE.fullmatch(name) or (name == "max-model-len" and text != "-1")) and re.fullmatch(r"0|-\d+", text):
        raise ValueError("expected a number from 1")
    if name == "kv-cache-memory-bytes" and units.size(text) < 2**20:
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
    """The JSON object with one member set, or dropped where the text is empty."""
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
