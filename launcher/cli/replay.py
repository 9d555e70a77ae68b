"""`launch replay`."""

from typing import Annotated

import typer

from launcher.cli.common import Alias, AnyRoot, AnySite, NoWait, Replace
from launcher.cli.output import say
from launcher.cli.up import Foreground
from launcher.errors import LaunchError


def replay(
    run_id: Annotated[str, typer.Argument(metavar="RUN", help="An id from `launch runs`.")],
    strict: Annotated[bool, typer.Option("--strict", help="Refuse if the engine, model or machine differs.")] = False,
    replace: Replace = False,
    alias: Alias = "",
    foreground: Foreground = False,
    no_wait: NoWait = False,
    root: AnyRoot = None,
    site: AnySite = None,
) -> None:
    """Start a recorded Plan again, even if its files are gone, and say what differs now.

    Example: launch replay 20261224-031500-1234abc --strict
    """
    from launcher.cli.comparison import render
    from launcher.cli.launching import launch
    from launcher.operate import replaying
    from launcher.records import runs

    run = runs.find(run_id)
    request = replaying.request_for(run, alias)
    source = run.plan.source
    say(f"{request.plan.name}: the Plan of run {run.id}, from root {source.root}, site {source.site_name}")
    if differences := replaying.differences(run, request):
        say(render(differences, "then", "now"))
        if strict:
            raise LaunchError("Not started, since --strict allows no difference.")
    raise typer.Exit(launch(request, replace, True, foreground, no_wait))
