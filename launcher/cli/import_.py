"""`launch import`."""

import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from launcher.cli.common import AnyRoot, AnySite
from launcher.cli.output import say


def import_command(
    file: Annotated[
        str, typer.Argument(help="An env file, a file with a `vllm serve` command (- for stdin), or YAML.")
    ],
    base: Annotated[Path | None, typer.Option(help="An env file to source first, such as the old site file.")] = None,
    root: AnyRoot = None,
    site: AnySite = None,
) -> None:
    """Print a plain config for a file in another format. An env file is evaluated by bash, so its commands RUN.

    Example: launch import old/exp-12.env --base old/site.env > configs/exp-12.env
    """
    from launcher.config.envfile import decode_text, read_bytes
    from launcher.plan import importer, shell_import

    label = "stdin" if file == "-" else file
    text = decode_text(read_bytes(Path("/dev/stdin" if file == "-" else file)), label)
    statements = re.sub(r"(?m)^\s*#.*", "", text)
    if file.endswith((".yaml", ".yml")) or re.match(r"\s*(---\s*\n\s*)?[a-z][\w-]*:\s", statements):
        result = importer.from_yaml(text, label)
    elif file == "-" or importer.looks_like_a_command(statements):
        result = importer.from_command_line(text)
    else:
        result = shell_import.from_shell(Path(file), base)
    print(result.text(Path(label).name))
    sys.stdout.flush()
    say(*(f"not carried over: {line}" for line in result.left_out))
