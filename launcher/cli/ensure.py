"""`launch ensure`."""

from typing import TYPE_CHECKING

import typer

from launcher.cli import common
from launcher.cli.common import Alias, Gpus, Name, Root, Sets, Site
from launcher.cli.output import say
from launcher.errors import Busy, LaunchError
from launcher.operate import intent, overview

if TYPE_CHECKING:
    from launcher.operate.request import Request


def ensure(
    name: Name, sets: Sets = None, gpus: Gpus = None, site: Site = None, root: Root = None, alias: Alias = ""
) -> None:
    """For cron and boot: make a name run as intended, and print nothing if it does already.

    Example: launch ensure D-kv6-async-pack --root /srv/launch
    """
    from launcher.cli import outcome
    from launcher.operate import verbs
    from launcher.plan.compose import compose, run_name

    def from_files() -> "Request":
        from launcher.operate.request import Request

        composition = compose(common.source(name, root, site, sets, gpus, alias), alias)
        say(f"{composition.plan.name}: {common.where_from(composition)}")
        return Request.of(composition, "ensure")

    called = run_name(alias or name)
    if (wish := intent.of(called)) and wish.wanted:
        stored = wish.run.plan.source.sets
        for key in (text.partition("=")[0] for text in common.overrides(sets, gpus) if text not in stored):
            say(f"warning: --set {key} is not applied: ensure keeps the stored Plan. Use `launch {name} --replace`.")
    if touched := verbs.ensure(called, from_files, anywhere=bool(root or site)):
        raise typer.Exit(max([outcome.wait_until_up(run, is_quiet=True) for run in dict.fromkeys(touched)]))
    now = overview.live_status(overview.find(called))
    if now["state"] == "degraded":
        raise LaunchError(f"{called} is degraded: {now['reason']}")
    if now.get("waiting") or now.get("phase", "").startswith("waiting:"):
        raise Busy(f"{called} is {now['state']}, and waits: {now['phase']}")
