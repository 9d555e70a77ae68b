"""`launch stop`."""

from typing import Annotated

import typer

from launcher.cli.common import AnyRoot, AnySite, Now, Running
from launcher.cli.output import Progress
from launcher.errors import Busy, ConfigError
from launcher.operate import overview


def stop(
    name: Running = None,
    every: Annotated[bool, typer.Option("--all", help="Stop every run.")] = False,
    now: Now = False,
    abandon: Annotated[
        bool, typer.Option("--abandon", help="Give up on a node or process that cannot be reached.")
    ] = False,
    root: AnyRoot = None,
    site: AnySite = None,
) -> None:
    """Drain a run and stop it, leaving no process behind. `ensure` will not bring it back.

    Example: launch stop D-kv6-async-pack
    """
    from launcher.operate import custody, verbs

    if every and name:
        raise ConfigError("Give a name or --all, not both.")
    for run, is_live in [
        (run, verbs.stop(run, now)) for run in (overview.current() if every else [overview.find(name)])
    ]:
        try:
            with Progress() as progress:
                custody.wait_until_ended(run, progress) if is_live else None
        except Busy as obstacle:
            if not abandon:
                raise
            custody.tell(run, "abandon", why=f"abandoned: {obstacle}".partition(" To give up")[0])
            custody.wait(run, lambda status: False)
        print(f"{run.record['name']} is stopped.")
