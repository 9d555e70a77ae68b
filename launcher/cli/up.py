"""`launch up`."""

from typing import Annotated

import typer

from launcher.cli import common
from launcher.cli.common import Alias, Gpus, Name, NoWait, Replace, Root, Sets, Site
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
) -> None:
    """Start a set-up, and return once a real token has come back. `launch NAME` does the same.

    Example: launch up D-kv6-async-pack --set MAX_NUM_SEQS=8 --gpus 4-7
    """
    from launcher.cli.launching import launch
    from launcher.operate.request import Request
    from launcher.plan.compose import compose

    if foreground and no_wait:
        raise ConfigError("--foreground and --no-wait exclude each other.")
    if as_json and not dry_run:
        raise ConfigError("--json goes with --dry-run. After a start, use `launch status --json`.")
    composition = compose(common.source(name, root, site, sets, gpus, alias), alias)
    say(f"{composition.plan.name}: {common.where_from(composition)}")
    if dry_run:
        from launcher.cli.preview import dry_run as preview

        raise typer.Exit(preview(composition, replace, as_json))
    request = Request.of(composition, "up")
    say(*request.findings)
    raise typer.Exit(launch(request, replace, bool(root or site), foreground, no_wait))
