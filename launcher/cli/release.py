"""`launch release`."""

import typer

from launcher import api
from launcher.cli.common import (
    AnyRoot,
    AnySite,
)
from launcher.cli.hold import Held
from launcher.cli.output import say


def release(name: Held = "", root: AnyRoot = None, site: AnySite = None) -> None:
    """End a hold.

    Example: launch release
    """
    result = api.release(name)
    for held in result.ended:
        print(f"{held.name or 'The node'} is released.")
    say(*(f"Still: {held}" for held in result.standing))
    if not result.ended:
        print(f"{name or 'The node'} has no hold to release.")
        raise typer.Exit(1 if result.standing else 0)
