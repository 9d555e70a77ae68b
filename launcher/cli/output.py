"""Results go to stdout; progress and warnings go to stderr, plain where that is no terminal."""

import os
import shlex
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from launcher import storage, units
from launcher.config.secrets import MASK
from launcher.storage import Json

_COLOURS = {
    **dict.fromkeys(("ready", "better", "passed"), 32),
    **dict.fromkeys(("degraded", "starting", "restarting"), 33),
    **dict.fromkeys(("failed", "worse", "lost", "unreachable", "NO"), 31),
}
_HEARTBEAT = 60


def say(*lines: object) -> None:
    with suppress(OSError):  # A closed terminal must not cut a rollback short.
        for line in lines:
            print(line, file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    print(storage.to_json(value, indent=2))


def print_result(value: Any, text: str, as_json: bool) -> None:
    print(storage.to_json(value, indent=2) if as_json else text, flush=True)


def print_lines(lines: Iterable[str]) -> None:
    """A log's bytes pass as they are, whatever their encoding."""
    sys.stdout.buffer.writelines(map(os.fsencode, lines))
    sys.stdout.flush()


def coloured(word: str) -> str:
    is_wanted = word in _COLOURS and sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    return f"\x1b[{_COLOURS[word]}m{word}\x1b[0m" if is_wanted else word


def shortened(text: str, width: int = 100) -> str:
    """Return one line that ends on a whole word, and shows that there is more."""
    line = " ".join(text.split())
    return line if len(line) <= width else f"{line[: width - 1].rsplit(' ', 1)[0]} …"


def listed(items: Sequence[str], most: int = 3) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Lay out a table that is never wrapped or cut, so that ids and paths can be copied."""
    cells = [list(header), *(["" if cell is None else " ".join(str(cell).split("\n")) for cell in row] for row in rows)]
    cells = [row for row in cells if row]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    padded = (
        [coloured(cell) + " " * (width - len(cell)) for cell, width in zip(row, widths, strict=True)] for row in cells
    )
    return "\n".join("  ".join(row).rstrip() for row in padded)


class Progress:
    """A run's phase and the elapsed time: one line that is redrawn on a terminal, else a line for each phase."""

    def __init__(self) -> None:
        self._is_live = sys.stderr.isatty()
        self._began = self._told_at = time.monotonic()
        self._told = ""

    def clear(self) -> None:
        self._draw("")

    def __call__(self, name: str, state: str, phase: str) -> None:
        now = time.monotonic()
        if not (phase or self._is_live):
            return
        text = f"{name}: {phase or state}"
        line = f"[{units.span(now - self._began):>5}] {text}"
        if self._is_live:
            self._draw(line)
        elif text != self._told or now - self._told_at > _HEARTBEAT:
            say(line)
            self._told, self._told_at = text, now

    def _draw(self, line: str) -> None:
        if self._is_live:
            with suppress(OSError):
                print(
                    f"\r\x1b[K{line[: (os.get_terminal_size(2).columns or 80) - 1]}",
                    end="",
                    file=sys.stderr,
                    flush=True,
                )


def command_text(entry: Json, separator: str = " \\\n  ") -> str:
    """A secret is taken from the variable of its name."""
    argv, env = entry.get("container_argv") or entry["argv"], {} if "container_argv" in entry else entry["env"]
    assignments = [
        f'{name}="${name}"' if value == MASK else f"{name}={shlex.quote(value)}" for name, value in env.items()
    ]
    lines: list[str] = []
    for at, word in enumerate(argv):
        if lines and not (word.startswith("--") or word in ("-e", "-v") or argv[at:] == entry["argv"]):
            lines[-1] += f" {shlex.quote(word)}"
        else:
            lines.append(shlex.quote(word))
    return separator.join([*assignments, *lines])


def as_commands(description: Json) -> str:
    """Pasted into a shell, it runs the engine. Services are comments, since each needs a shell of its own."""
    blocks = []
    if door := description.get("door"):
        blocks.append(f"# Behind a door at {door['url']}, {door['replicas']} of these, each on a free port:")
    for service in description["services"]:
        own = {name: value for name, value in service["env"].items() if description["env"].get(name) != value}
        where = f" on {service['node']}" if service["node"] else ""
        line = command_text(service | {"env": own}, " ").replace("\n", "\n# ")
        is_router = service["name"] == "router" and "role" in description["ranks"][0]
        title = "The router" if is_router else f"Service {service['name']}{where}, with the engine's variables"
        blocks.append(f"# {title}: {line}")
    if description["overlay"]:
        blocks.append(f"# A launch also lays {len(description['overlay'])} overlay files over the engine.")
    for number, rank in enumerate(description["ranks"]):
        title = rank["name"] if "role" in rank else f"Rank {number}"
        where = f" on {rank['node']}" if rank["node"] else ""
        blocks.append((f"# {title}{where}\n" if where or "role" in rank else "") + command_text(rank))
    return "\n".join(blocks)
