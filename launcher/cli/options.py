"""Options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

from launcher.config import names
from launcher.state import intent

Moment = Annotated[str | None, typer.Option(help="A date or time (2026-12-24, 2026-12-24T18:00), or an age (12h, 7d).")]


def _complete_setups(ctx: typer.Context, incomplete: str) -> list[str]:
    return names.completions(names.find_root(ctx.params.get("root")), incomplete)


def _complete_runs(incomplete: str) -> list[str]:
    return [name for name in intent.names() if name.startswith(incomplete)]


Name = Annotated[
    str, typer.Argument(help="A config with profiles (D-kv6-lazy), or a .env file.", autocompletion=_complete_setups)
]
Names = Annotated[list[str] | None, typer.Argument(help="Default: every config.", autocompletion=_complete_setups)]
Running = Annotated[
    str | None, typer.Argument(help="May be left out where only one thing runs.", autocompletion=_complete_runs)
]
SomeRunning = Annotated[
    list[str] | None, typer.Argument(help="May be left out where only one thing runs.", autocompletion=_complete_runs)
]
Root = Annotated[Path | None, typer.Option("--root", help="The folder that holds configs/ and profiles/.")]
Site = Annotated[str | None, typer.Option("--site", help="A file in configs/sites/.")]
# Scripts pass the same --root and --site to every command. Those that act on the state folder have no use for them.
AnyRoot = Annotated[str | None, typer.Option("--root", hidden=True)]
AnySite = Annotated[str | None, typer.Option("--site", hidden=True)]
Sets = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key. May be repeated.")]
Gpus = Annotated[str | None, typer.Option("--gpus", help="auto, auto:N, 4-7, 0,2, UUIDs or none.")]
Alias = Annotated[str, typer.Option("--name", help="Run it under another name.", show_default=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Now = Annotated[bool, typer.Option("--now", help="Do not wait for requests in flight.")]
NoWait = Annotated[bool, typer.Option("--no-wait", help="Return without waiting for the start.")]
NoDeep = Annotated[bool, typer.Option("--no-deep", help="Skip the deep check before a serving run is stopped.")]
Replicas = Annotated[int | None, typer.Option("--replicas", help="Copies behind one door.", show_default=False)]
Replace = Annotated[bool, typer.Option("--replace", help="Take the port and GPUs from the runs that hold them.")]
NoVerify = Annotated[bool, typer.Option("--no-verify", help="Apply a change without its checks and its probation.")]
