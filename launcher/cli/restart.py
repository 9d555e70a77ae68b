"""`launch restart`."""

from typing import Annotated

import typer

from launcher import api
from launcher.cli.common import (
    NoDeep,
    Now,
    NoWait,
    Root,
    Site,
    SomeRunning,
)
from launcher.cli.outcome import Terminal
from launcher.errors import ConfigError, LaunchError, combined


def restart(
    name: SomeRunning = None,
    now: Now = False,
    no_wait: NoWait = False,
    reload: Annotated[bool, typer.Option("--reload", help="Compose anew from the files.")] = False,
    root: Root = None,
    site: Site = None,
    every: Annotated[bool, typer.Option("--all", help="Restart every run, one after another.")] = False,
    no_deep: NoDeep = False,
    follow: Annotated[bool, typer.Option("--follow", help="If another name has replaced it, restart that.")] = False,
) -> None:
    """Restart with the Plan and environment that are running. It checks first, then drains.

    Example: launch restart
    """
    if every and name:
        raise ConfigError("Give a name or --all, not both.")
    names = [run.name for run in api.status()] if every else name or []
    errors = []
    for each in dict.fromkeys(names if names or every else [""]):
        try:
            with Terminal() as terminal:
                run = api.restart(
                    each, reload=reload, now=now, no_deep=no_deep, no_wait=no_wait, follow=follow, site=site,
                    root=root, **terminal.listeners,
                )  # fmt: skip
                terminal.announce(run)
        except LaunchError as error:
            errors.append(error)
    if errors:
        raise combined(errors)
