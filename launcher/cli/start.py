"""`launch up`, `replay` and `fetch`."""

from typing import Annotated

import typer

from launcher import api
from launcher.cli.options import (
    Alias,
    AnyRoot,
    AnySite,
    Gpus,
    Name,
    NoDeep,
    NoVerify,
    NoWait,
    Replace,
    Replicas,
    Root,
    Sets,
    Site,
)
from launcher.cli.output import print_result, say
from launcher.cli.plan_text import as_commands
from launcher.cli.terminal import ForegroundTerminal, Terminal, announce_start
from launcher.errors import ConfigError

Foreground = Annotated[bool, typer.Option("--foreground", help="Stay, show the logs, and stop on Ctrl-C or SIGTERM.")]


def up(
    name: Name,
    sets: Sets = None,
    gpus: Gpus = None,
    site: Site = None,
    root: Root = None,
    alias: Alias = "",
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check and print what would run, and start nothing.")
    ] = False,
    foreground: Foreground = False,
    no_wait: NoWait = False,
    replace: Replace = False,
    as_json: Annotated[bool, typer.Option("--json", help="With --dry-run: print JSON.")] = False,
    replicas: Replicas = None,
    no_deep: NoDeep = False,
    no_verify: NoVerify = False,
) -> None:
    """Start a set-up, and return once its answers have passed the checks. `launch NAME` does the same.

    Example: launch up D-kv6-async-pack --set MAX_NUM_SEQS=8 --gpus 4-7
    """
    if as_json and not dry_run:
        raise ConfigError("--json goes with --dry-run. After a start, use `launch status --json`.")
    if dry_run:
        from launcher.api import preview

        trial = preview.dry_run(
            api.source_of(name, sets, gpus, site, root, alias, replicas), alias, replace, not no_verify, say
        )
        print_result(trial.description, as_commands(trial.description), as_json)
        say(*trial.notes)
        raise typer.Exit(ConfigError.code if trial.would_fail else 0)
    with terminal_for(foreground) as terminal:
        run = api.up(
            name, name=alias, set=sets, gpus=gpus, replicas=replicas, site=site, root=root, replace=replace,
            no_deep=no_deep, no_wait=no_wait, foreground=foreground, no_verify=no_verify, **terminal.listeners,
        )  # fmt: skip
        announce_start(terminal, run)


def terminal_for(foreground: bool) -> Terminal:
    return ForegroundTerminal() if foreground else Terminal()


def replay(
    run_id: Annotated[str, typer.Argument(metavar="RUN", help="An id from `launch runs`.")],
    strict: Annotated[bool, typer.Option("--strict", help="Refuse if the engine, model or machine differs.")] = False,
    replace: Replace = False,
    alias: Alias = "",
    foreground: Foreground = False,
    no_wait: NoWait = False,
    root: AnyRoot = None,
    site: AnySite = None,
    no_deep: NoDeep = False,
    no_verify: NoVerify = False,
) -> None:
    """Start a recorded Plan again, even if its files are gone, and say what differs now.

    Example: launch replay 20261224-031500-1234abc --strict
    """
    with terminal_for(foreground) as terminal:
        run = api.replay(
            run_id, name=alias, strict=strict, replace=replace, no_deep=no_deep, no_wait=no_wait,
            foreground=foreground, no_verify=no_verify, **terminal.listeners,
        )  # fmt: skip
        announce_start(terminal, run)


def fetch(name: Name, sets: Sets = None, gpus: Gpus = None, site: Site = None, root: Root = None) -> None:
    """Download a set-up's model, drafter, tokenizer and adapters on each of its nodes. Nothing is started.

    Example: launch fetch D-kv6-async-pack
    """
    from launcher.api import setup

    for line in setup.fetch(api.source_of(name, sets, gpus, site, root), say):
        print(line)
