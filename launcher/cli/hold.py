"""`launch hold`."""

from typing import Annotated

import typer

from launcher import api
from launcher.cli.common import (
    AnyRoot,
    AnySite,
)
from launcher.cli.output import say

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
    taken = api.hold(name, reason=reason, duration=duration or None, say=say)
    print(f"{taken}. To end it: launch release {taken.name}".strip())
