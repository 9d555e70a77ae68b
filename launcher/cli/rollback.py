"""`launch rollback`."""

import typer

from launcher.cli.common import AnyRoot, AnySite, NoWait, Running
from launcher.cli.output import say
from launcher.errors import LaunchError
from launcher.operate import intent, overview


def rollback(name: Running = None, no_wait: NoWait = False, root: AnyRoot = None, site: AnySite = None) -> None:
    """Put the last good Plan back in place of a run.

    Example: launch rollback
    """
    from launcher.cli import outcome
    from launcher.operate import verbs

    run = overview.find(name, stopped_too=True)
    if not (targets := verbs.rollback_targets(run)):
        raise LaunchError(f"No earlier Plan came up under the name or port of {run.record['name']}. See `launch runs`.")
    say(*(f"Bringing back {old.record['name']} (the Plan of run {old.id})." for old in targets))
    with intent.lock():
        restored = verbs.rollback(run, targets)
    raise typer.Exit(0 if no_wait else max([outcome.wait_until_up(old) for old in restored]))
