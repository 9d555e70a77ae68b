"""`launch incident`."""

from pathlib import Path
from typing import Annotated

import typer

from launcher.cli.common import AnyRoot, AnySite
from launcher.cli.output import say
from launcher.errors import ConfigError


def incident(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME or RUN]", help="May be left out where only one thing runs.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.tar.gz", help="Also write an archive with the logs and evidence.")
    ] = None,
    root: AnyRoot = None,
    site: AnySite = None,
) -> None:
    """Tell the latest trouble in Markdown, for a ticket: cause, downtime, what changed, and what to try.

    Example: launch incident D-kv6-async-pack --out incident.tar.gz
    """
    from launcher.oncall import account, bundle
    from launcher.oncall.incident import gather

    if out and not out.name.endswith((".tar.gz", ".tgz")):
        raise ConfigError(f"--out {out}: the archive's name ends in .tar.gz. For the text alone, use > {out}.")
    if out and not out.parent.is_dir():
        raise ConfigError(f"--out {out}: there is no folder {out.parent}.")
    found = gather(name)
    print(account.write(found), end="", flush=True)
    if out:
        bundle.write(found, out)
        say(f"Wrote {out}. {account.PRIVACY}")
