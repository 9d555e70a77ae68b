"""`launch release`."""

import typer

from launcher.cli.common import AnyRoot, AnySite
from launcher.cli.hold import Held
from launcher.cli.output import say
from launcher.operate import intent
from launcher.records import holds


def release(name: Held = "", root: AnyRoot = None, site: AnySite = None) -> None:
    """End a hold.

    Example: launch release
    """
    with intent.lock():
        standing = [held for held in holds.stored() if held.stands]
        named = [held for held in standing if held.name == name and not held.sweep]
        if not name and len(standing) == 1 and not standing[0].sweep:
            named = standing
        for held in named:
            held.release()
            print(f"{held.name or 'The node'} is released.")
    if others := [held for held in standing if held not in named and (not named or held.name in (name, ""))]:
        say(*(f"Still: {held}" for held in others))
    if not named:
        print(f"{name or 'The node'} has no hold to release.")
        raise typer.Exit(1 if others else 0)
