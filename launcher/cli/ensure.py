"""`launch ensure`."""

from typing import Annotated

import typer

from launcher import api
from launcher.cli.common import (
    Alias,
    Gpus,
    Replicas,
    Root,
    Sets,
    Site,
)
from launcher.cli.outcome import Terminal
from launcher.cli.output import say


def ensure(
    name: Annotated[str | None, typer.Argument(help="Default: every name that should run.")] = None,
    sets: Sets = None,
    gpus: Gpus = None,
    site: Site = None,
    root: Root = None,
    alias: Alias = "",
    replicas: Replicas = None,
) -> None:
    """For cron and boot: make a name, or what replaced it, run as intended. Prints nothing if it does already.

    Example: launch ensure D-kv6-async-pack --root /srv/launch
    """
    with Terminal() as terminal:
        for run in api.ensure(name, name=alias, set=sets, gpus=gpus, replicas=replicas, site=site, root=root, say=say):
            terminal.announce(run)
