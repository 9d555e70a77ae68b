"""`launch import`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from launcher.cli.common import AnyRoot, AnySite
from launcher.cli.output import say


def import_command(
    file: Annotated[
        str,
        typer.Argument(help="A script, command, env file, Compose file, unit, workload or other YAML; - for stdin."),
    ],
    base: Annotated[Path | None, typer.Option(help="An env file to source first, such as the old site file.")] = None,
    root: AnyRoot = None,
    site: AnySite = None,
    engine: Annotated[
        Literal["vllm", "sglang"] | None, typer.Option(help="The engine, where the file does not tell.")
    ] = None,
    service: Annotated[str, typer.Option(help="Which one, where the file starts several.", show_default=False)] = "",
    arguments: Annotated[list[str] | None, typer.Argument(help="For a script, after --.", show_default=False)] = None,
) -> None:
    """Print a plain config for a set-up in another form, and list what is left out. Nothing is started or written.

    Example: launch import compose.yaml --service llm > configs/llm.env
    """
    from launcher.config.envfile import decode_text, read_bytes
    from launcher.importing.forms import import_text
    from launcher.importing.request import Request

    path = Path("stdin" if file == "-" else file)
    text = decode_text(read_bytes(Path("/dev/stdin") if file == "-" else path), str(path))
    result = import_text(text, Request(path, base, engine or "", service, tuple(arguments or ())))
    print(result.text(path.name), flush=True)
    say(*result.account())
