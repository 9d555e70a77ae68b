"""`launch restart`."""

from typing import Annotated

import typer

from launcher.cli.common import Now, NoWait, Root, Running, Site
from launcher.cli.output import say
from launcher.operate import intent, overview


def restart(
    name: Running = None,
    now: Now = False,
    no_wait: NoWait = False,
    reload: Annotated[bool, typer.Option("--reload", help="Compose anew from the files.")] = False,
    root: Root = None,
    site: Site = None,
) -> None:
    """Restart with the Plan and environment that are running. It checks first, then drains.

    Example: launch restart
    """
    from launcher.cli import launching, outcome
    from launcher.operate import verbs

    run = overview.find(name, stopped_too=len(intent.every()) == 1)
    if reload:
        raise typer.Exit(launching.reload(run, root, site, now, no_wait))
    say(*(f"note: {note}" for note in (*verbs.file_drift(run), *verbs.engine_drift(run))))
    run, restarts = verbs.restart(run, now)
    raise typer.Exit(0 if no_wait else outcome.wait_until_up(run, restarts))
