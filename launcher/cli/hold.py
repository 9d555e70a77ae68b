"""`launch hold`."""

import time
from typing import Annotated

import typer

from launcher import units
from launcher.cli import common
from launcher.cli.common import AnyRoot, AnySite
from launcher.cli.output import say
from launcher.errors import did_you_mean
from launcher.operate import intent
from launcher.records import holds
from launcher.records.runs import unfinished

Held = Annotated[str, typer.Argument(help="Default: the whole node.", show_default=False)]


def hold(
    name: Held = "",
    reason: Annotated[str, typer.Option("--reason", help="Shown to whoever meets the hold.")] = "",
    duration: Annotated[str | None, typer.Option("--for", help="Such as 90m. Default: until released.")] = None,
    root: AnyRoot = None,
    site: AnySite = None,
) -> None:
    """Keep automatic restarts, `ensure` and sweeps away from a name or the node.

    Example: launch hold --reason "driver upgrade" --for 2h
    """
    from launcher.plan.compose import run_name

    name = name and run_name(name)
    known = {*(wish.name for wish in intent.every()), *(run.record["name"] for run in unfinished())}
    if name and name not in known:
        say(f"warning: {name} has never run here.{did_you_mean(name, known)}")
    until = time.time() + common.parsed("--for", duration, units.seconds) if duration else None
    with intent.lock():
        (taken := holds.Hold(name, reason, until)).take()
    print(f"{taken}. To end it: launch release {name}".strip())
