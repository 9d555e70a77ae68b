"""`launch replay`."""

from typing import Annotated

import typer

from launcher import api
from launcher.cli.common import (
    Alias,
    AnyRoot,
    AnySite,
    NoDeep,
    NoWait,
    Replace,
)
from launcher.cli.outcome import announce_start
from launcher.cli.up import Foreground, terminal_for


def replay(
    run_id: Annotated[str, typer.Argument(metavar="RUN", help="An id from `launch runs`.")],
    strict: Annotated[bool, typer.Option("--strict", help="Refuse if the engine, model or machine differs.")] = False,
    replace: Replace = False,
    alias: Alias = "",
    foreground: Foreground = False,
    no_wait: NoWait = False,
    root: AnyRoot = None,
    site: AnySite = None,
    no_deep: NoDeep = False,
) -> None:
    """Start a recorded Plan again, even if its files are gone, and say what differs now.

    Example: launch replay 20261224-031500-1234abc --strict
    """
    with terminal_for(foreground) as terminal:
        run = api.replay(
            run_id, name=alias, strict=strict, replace=replace, no_deep=no_deep, no_wait=no_wait,
            foreground=foreground, **terminal.listeners,
        )  # fmt: skip
        announce_start(terminal, run)
