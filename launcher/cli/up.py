"""`launch up`."""

from typing import Annotated

import typer

from launcher import api
from launcher.cli import common
from launcher.cli.common import (
    Alias,
    Gpus,
    Name,
    NoDeep,
    NoWait,
    Replace,
    Replicas,
    Root,
    Sets,
    Site,
)
from launcher.cli.outcome import Terminal, announce_start
from launcher.cli.output import say
from launcher.errors import ConfigError

Foreground = Annotated[bool, typer.Option("--foreground", help="Stay, show the logs, and stop on Ctrl-C or SIGTERM.")]


def up(
    name: Name,
    sets: Sets = None,
    gpus: Gpus = None,
    site: Site = None,
    root: Root = None,
    alias: Alias = "",
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check and print what would run, and start nothing.")
    ] = False,
    foreground: Foreground = False,
    no_wait: NoWait = False,
    replace: Replace = False,
    as_json: Annotated[bool, typer.Option("--json", help="With --dry-run: print JSON.")] = False,
    replicas: Replicas = None,
    no_deep: NoDeep = False,
) -> None:
    """Start a set-up, and return once a real token has come back. `launch NAME` does the same.

    Example: launch up D-kv6-async-pack --set MAX_NUM_SEQS=8 --gpus 4-7
    """
    if as_json and not dry_run:
        raise ConfigError("--json goes with --dry-run. After a start, use `launch status --json`.")
    if dry_run:
        from launcher.cli.preview import dry_run as preview
        from launcher.plan.compose import compose

        sets = common.with_replicas(sets, replicas)
        composition = compose(common.source(name, root, site, sets, gpus, alias), alias)
        say(f"{composition.plan.name}: {common.where_from(composition)}")
        raise typer.Exit(preview(composition, replace, as_json))
    with terminal_for(foreground) as terminal:
        run = api.up(
            name, name=alias, set=sets, gpus=gpus, replicas=replicas, site=site, root=root, replace=replace,
            no_deep=no_deep, no_wait=no_wait, foreground=foreground, **terminal.listeners,
        )  # fmt: skip
        announce_start(terminal, run)


def terminal_for(foreground: bool) -> Terminal:
    if not foreground:
        return Terminal()
    from launcher.cli import foreground as staying

    return staying.Foreground()
