"""`launch stop`."""

from typing import Annotated

import typer

from launcher import api
from launcher.cli.common import (
    AnyRoot,
    AnySite,
    Now,
    SomeRunning,
)
from launcher.cli.outcome import Terminal


def stop(
    name: SomeRunning = None,
    every: Annotated[bool, typer.Option("--all", help="Stop every run.")] = False,
    now: Now = False,
    abandon: Annotated[
        bool, typer.Option("--abandon", help="Give up on a node or process that cannot be reached.")
    ] = False,
    root: AnyRoot = None,
    site: AnySite = None,
) -> None:
    """Drain runs and stop them, leaving no process behind. `ensure` will not bring them back.

    Example: launch stop D-kv6-async-pack
    """
    with Terminal() as terminal:
        stopped = api.stop(*(name or ()), all=every, now=now, abandon=abandon, **terminal.listeners)
    for each in stopped:
        print(f"{each} is stopped.")
