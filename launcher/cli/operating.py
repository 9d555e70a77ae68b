"""status, logs, stop, restart, ensure, rollback, hold and release."""

import time
from typing import TYPE_CHECKING, Annotated

import typer

from launcher import units
from launcher.cli import common
from launcher.cli.common import Alias, AnyRoot, AnySite, AsJson, Gpus, Name, Now, NoWait, Root, Running, Sets, Site
from launcher.cli.output import Progress, say
from launcher.errors import Busy, ConfigError, LaunchError, did_you_mean
from launcher.operate import intent, overview
from launcher.records import holds
from launcher.records.runs import ENDED, unfinished

if TYPE_CHECKING:
    from launcher.operate.request import Request

Held = Annotated[str, typer.Argument(help="Default: the whole node.", show_default=False)]


def status(
    name: Running = None,
    as_json: AsJson = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep the view up to date.")] = False,
    prometheus: Annotated[bool, typer.Option("--prometheus", help="Print metrics for a textfile collector.")] = False,
    root: AnyRoot = None,
    site: AnySite = None,
) -> None:
    """Show what is live or should be. Exits 0 if all is ready, 1 if not, and 3 if nothing runs.

    Example: launch status --watch
    """
    from launcher.cli import status as view

    if watch + as_json + prometheus > 1:
        raise ConfigError("Choose one of --watch, --json and --prometheus.")
    if watch:
        view.watch(name)
    raise typer.Exit(view.show(name, "prometheus" if prometheus else "json" if as_json else "text"))


def logs(
    name: Running = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the run ends.")] = False,
    lines: Annotated[int, typer.Option("--lines", "-n", min=0, help="The last lines of each log; 0 for all.")] = 200,
    process: Annotated[
        str | None, typer.Option("--process", "-p", help="engine, a service, a rank, hook or supervisor.")
    ] = None,
    root: AnyRoot = None,
    site: AnySite = None,
) -> None:
    """Print the logs of a name's newest run, or of a run id.

    Example: launch logs -f --process proxy
    """
    from launcher.cli.logs import Follower

    run = overview.find(name, stopped_too=True)
    programs = [program["name"] for program in run.record["plan"]["programs"]]
    if process and process not in (known := [*programs, "hook", "supervisor"]):
        raise ConfigError(f"This run has no process {process!r}. It has: {', '.join(known)}.")
    follower = Follower(run, [process] if process else programs)
    follower.print_new(lines or None)
    while follow:
        follow = run.status()["state"] not in ENDED
        time.sleep(0.1)
        follower.print_new()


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
    from launcher.plan.compose import run_name

    name = name and run_name(name)
    known = {*(wish.name for wish in intent.every()), *(run.record["name"] for run in unfinished())}
    if name and name not in known:
        say(f"warning: {name} has never run here.{did_you_mean(name, known)}")
    until = time.time() + common.parsed("--for", duration, units.seconds) if duration else None
    with intent.lock():
        (taken := holds.Hold(name, reason, until)).take()
    print(f"{taken}. To end it: launch release {name}".strip())


def release(name: Held = "", root: AnyRoot = None, site: AnySite = None) -> None:
    """End a hold.

    Example: launch release
    """
    with intent.lock():
        standing = [held for held in holds.stored() if held.stands]
        named = [held for held in standing if held.name == name and not held.sweep]
        if not name and len(standing) == 1 and not standing[0].sweep:
            named = standing
        for held in named:
            held.release()
            print(f"{held.name or 'The node'} is released.")
    if others := [held for held in standing if held not in named and (not named or held.name in (name, ""))]:
        say(*(f"Still: {held}" for held in others))
    if not named:
        print(f"{name or 'The node'} has no hold to release.")
        raise typer.Exit(1 if others else 0)
