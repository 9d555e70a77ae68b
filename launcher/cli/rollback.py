"""`launch rollback`."""

from launcher import api
from launcher.cli.common import (
    AnyRoot,
    AnySite,
    NoDeep,
    NoWait,
    Running,
)
from launcher.cli.outcome import Terminal


def rollback(
    name: Running = None, no_wait: NoWait = False, root: AnyRoot = None, site: AnySite = None, no_deep: NoDeep = False
) -> None:
    """Put the last good Plan back in place of a run.

    Example: launch rollback
    """
    with Terminal() as terminal:
        for run in api.rollback(name, no_deep=no_deep, no_wait=no_wait, **terminal.listeners):
            terminal.announce(run)
