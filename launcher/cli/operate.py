"""`launch status`, `logs`, `stop`, `restart`, `ensure`, `rollback`, `verify`, `hold`, `release` and `notify`."""

import os
from typing import Annotated

import typer

from launcher import api
from launcher.api import monitoring
from launcher.cli.options import (
    Alias,
    AnyRoot,
    AnySite,
    AsJson,
    Gpus,
    Moment,
    Name,
    NoDeep,
    NoVerify,
    Now,
    NoWait,
    Replicas,
    Root,
    Running,
    Sets,
    Site,
    SomeRunning,
)
from launcher.cli.output import print_lines, print_result, say
from launcher.cli.status import HOSTS, show_status, watch_status
from launcher.cli.terminal import Terminal
from launcher.errors import ConfigError, LaunchError, combined

Held = Annotated[str, typer.Argument(help="Default: the whole node.", show_default=False)]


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

    if watch + as_json + prometheus > 1:
        raise ConfigError("Choose one of --watch, --json and --prometheus.")
    asked = (os.environ.get(HOSTS, "") if hosts is None else hosts).strip(", \t\n")
    if watch:
        watch_status(name, asked)
    raise typer.Exit(show_status(name, "prometheus" if prometheus else "json" if as_json else "text", asked))


def logs(
    name: Running = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the run ends.")] = False,
    lines: Annotated[
        int | None,
        typer.Option(
            "--lines", "-n", min=0, help="The last lines of each log; 0 for all. Default: 200, or all --since."
        ),
    ] = None,
    process: Annotated[
        str | None, typer.Option("--process", "-p", help="engine, a service, rank or role, door, hook or supervisor.")
    ] = None,
    root: AnyRoot = None,
    site: AnySite = None,
    since: Moment = None,
    replica: Annotated[int | None, typer.Option(min=0, help="Only this replica, counted from 0.")] = None,
    probes: Annotated[bool, typer.Option("--probes", help="Also the lines that our own health checks cause.")] = False,
) -> None:
    """Print the logs of a name's newest run, or of a run id.

    Example: launch logs -f --process proxy --since 10m
    """
    last = (None if since else 200) if lines is None else lines or None
    for batch in monitoring.logs(name, process, replica, last, since, probes, follow):
        print_lines(batch)


def stop(
    name: SomeRunning = None,
    every: Annotated[bool, typer.Option("--all", help="Stop every run.")] = False,
    now: Now = False,
    abandon: Annotated[
        bool, typer.Option("--abandon", help="Give up on a node or process that cannot be reached.")
    ] = False,
    root: AnyRoot = None,
    site: AnySite = None,
) -> None:
    """Drain runs and stop them, leaving no process behind. `ensure` will not bring them back.

    Example: launch stop D-kv6-async-pack
    """
    with Terminal() as terminal:
        stopped = api.stop(*(name or ()), all=every, now=now, abandon=abandon, **terminal.listeners)
    for each in stopped:
        print(f"{each} is stopped.")


def restart(
    name: SomeRunning = None,
    now: Now = False,
    no_wait: NoWait = False,
    reload: Annotated[bool, typer.Option("--reload", help="Read the files again, and apply what has changed.")] = False,
    root: Root = None,
    site: Site = None,
    every: Annotated[bool, typer.Option("--all", help="Restart every run, one after another.")] = False,
    no_deep: NoDeep = False,
    follow: Annotated[bool, typer.Option("--follow", help="If another name has replaced it, restart that.")] = False,
    no_verify: NoVerify = False,
) -> None:
    """Start the running Plan again, whatever the files say now. Requests in flight finish first.

    Example: launch restart
    """
    if every and name:
        raise ConfigError("Give a name or --all, not both.")
    names = [run.name for run in api.status()] if every else name or []
    errors = []
    for each in dict.fromkeys(names if names or every else [""]):
        try:
            with Terminal() as terminal:
                run = api.restart(
                    each, reload=reload, now=now, no_deep=no_deep, no_wait=no_wait, follow=follow, site=site,
                    root=root, no_verify=no_verify, **terminal.listeners,
                )  # fmt: skip
                terminal.announce(run)
        except LaunchError as error:
            errors.append(error)
    if errors:
        raise combined(errors)


def ensure(
    name: Annotated[str | None, typer.Argument(help="Default: every name that should run.")] = None,
    sets: Sets = None,
    gpus: Gpus = None,
    site: Site = None,
    root: Root = None,
    alias: Alias = "",
    replicas: Replicas = None,
) -> None:
    """For cron and boot: make a name, or what replaced it, run as intended. Prints nothing if it does already.

    Example: launch ensure D-kv6-async-pack --root /srv/launch
    """
    with Terminal() as terminal:
        for run in api.ensure(name, name=alias, set=sets, gpus=gpus, replicas=replicas, site=site, root=root, say=say):
            terminal.announce(run)


def rollback(
    name: Running = None, no_wait: NoWait = False, root: AnyRoot = None, site: AnySite = None, no_deep: NoDeep = False
) -> None:
    """Put the last good Plan back in place of a run.

    Example: launch rollback
    """
    with Terminal() as terminal:
        for run in api.rollback(name, no_deep=no_deep, no_wait=no_wait, **terminal.listeners):
            terminal.announce(run)


def verify(name: Running = None, as_json: AsJson = False, root: AnyRoot = None, site: AnySite = None) -> None:
    """Check a live engine's answers, and show each beside its stored result. Exits 1 on a loss.

    Example: launch verify D-kv6-async-pack
    """
    from launcher.cli.verified import as_table  # `status` and `stop` do without what this imports.

    found = api.verify(name)
    print_result(found, "\n\n".join(map(as_table, found)), as_json)
    raise typer.Exit(0 if all(each.ok for each in found) else 1)


def hold(
    name: Held = "",
    reason: Annotated[str, typer.Option("--reason", help="Shown to whoever meets the hold.")] = "",
    duration: Annotated[str | None, typer.Option("--for", help="Such as 90m. Default: until released.")] = None,
    root: AnyRoot = None,
    site: AnySite = None,
) -> None:
    """Keep automatic restarts, `ensure` and sweeps away from a name or the node.

    Example: launch hold --reason "driver upgrade" --for 2h
    """
    taken = api.hold(name, reason=reason, duration=duration or None, say=say)
    print(f"{taken}. To end it: launch release {taken.name}".strip())


def release(name: Held = "", root: AnyRoot = None, site: AnySite = None) -> None:
    """End a hold.

    Example: launch release
    """
    result = api.release(name)
    for held in result.ended:
        print(f"{held.name or 'The node'} is released.")
    say(*(f"Still: {held}" for held in result.standing))
    if not result.ended:
        print(f"{name or 'The node'} has no hold to release.")
        raise typer.Exit(1 if result.standing else 0)


def notify(name: Name, sets: Sets = None, site: Site = None, root: Root = None, alias: Alias = "") -> None:
    """Send a test message to each URL in a set-up's LAUNCH_NOTIFY. Exits 1 if one fails.

    Example: launch notify D-kv6-async-pack
    """
    has_failed = False
    for target, problem in monitoring.test_pages(name, sets, site, root, alias, say):
        print(f"failed: {problem}" if problem else f"sent: {target}", flush=True)
        has_failed |= bool(problem)
    raise typer.Exit(1 if has_failed else 0)
