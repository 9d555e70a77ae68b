"""`launch status`."""

import os
from typing import Annotated

import typer

from launcher.cli.common import AnyRoot, AnySite, AsJson, Running
from launcher.errors import ConfigError


def status(
    name: Running = None,
    as_json: AsJson = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep the view up to date.")] = False,
    prometheus: Annotated[bool, typer.Option("--prometheus", help="Print metrics for a textfile collector.")] = False,
    root: AnyRoot = None,
    site: AnySite = None,
    hosts: Annotated[
        str | None,
        typer.Option(metavar="A,B", help="Ask these hosts over ssh. Default: $LAUNCH_HOSTS; '' for this one."),
    ] = None,
) -> None:
    """Show what is live or should be. Exits 0 if all is ready, 1 if not, and 3 if nothing runs.

    Example: launch status --watch
    """
    from launcher.cli import status_view as view
    from launcher.oncall.fleet import parse_hosts

    if watch + as_json + prometheus > 1:
        raise ConfigError("Choose one of --watch, --json and --prometheus.")
    asked = parse_hosts(os.environ.get(view.HOSTS, "") if hosts is None else hosts)
    if watch:
        view.watch(name, asked)
    raise typer.Exit(view.show(name, "prometheus" if prometheus else "json" if as_json else "text", asked))
