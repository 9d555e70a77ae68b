"""Differences as text."""

import itertools
import re

from launcher.cli.output import table
from launcher.records.diff import Difference

_MOST_A_SECTION = 40


def _shown(value: object) -> str:
    text = "(absent)" if value is None else "(empty)" if value == "" else str(value)
    return text[:12] if re.fullmatch(r"[0-9a-f]{64}", text) else text


def render(differences: list[Difference], a: str, b: str) -> str:
    blocks = [f"a: {a}\nb: {b}"]
    for section, group in itertools.groupby(differences, lambda difference: difference.section):
        rows = [(f"  {entry.name}", f"{_shown(entry.a)} -> {_shown(entry.b)}") for entry in group]
        more = [(f"  and {len(rows) - _MOST_A_SECTION} more", "(--json lists them)")] * (len(rows) > _MOST_A_SECTION)
        blocks.append(f"{section}\n{table((), rows[:_MOST_A_SECTION] + more)}")
    return "\n".join(blocks) if differences else "No differences."
