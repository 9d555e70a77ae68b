"""`launch sweep`."""

import importlib.util
from typing import TYPE_CHECKING, Annotated

import typer

from launcher.cli import common
from launcher.cli.common import AsJson, Gpus, Root, Sets, Site
from launcher.cli.output import print_json, say, table
from launcher.config import names
from launcher.errors import ConfigError

if TYPE_CHECKING:
    from launcher.sweep.report import Report
    from launcher.sweep.store import Sweep


Quiet = Annotated[bool, typer.Option("--quiet", help="Print only failures and regressions.")]


Against = Annotated[str | None, typer.Option(metavar="previous|SWEEP", help="Exit 1 if an arm has lost ground since.")]


def _complete_sweeps(incomplete: str) -> list[str]:
    return [name for name in names.files_in(names.find_root() / "configs/sweeps") if name.startswith(incomplete)]


def require_extra() -> None:
    if missing := [name for name in ("scipy", "matplotlib") if not importlib.util.find_spec(name)]:
        raise ConfigError(
            f"Sweeps need {' and '.join(missing)}. Install the extra `bench`: in a checkout, pip install '.[bench]'"
        )


def sweep(
    name: Annotated[str, typer.Argument(help="A file in configs/sweeps/, or a path.", autocompletion=_complete_sweeps)],
    replace: Annotated[
        bool, typer.Option("--replace", help="Drain production, hold the node, and restore it after.")
    ] = False,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the newest sweep of this name.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the arms, and list the cells in order.")] = False,
    against: Against = None,
    quiet: Quiet = False,
    sets: Sets = None,
    gpus: Gpus = None,
    site: Site = None,
    root: Root = None,
    as_json: AsJson = False,
) -> None:
    """Benchmark arms against a control, and give each a verdict. Exits 1 if a cell is invalid or missing.

    Example: launch sweep nightly --site dgx-spark --replace --quiet
    """
    from launcher.sweep import store
    from launcher.sweep.arms import Arms
    from launcher.sweep.runner import run_sweep
    from launcher.sweep.spec import Spec

    tell = (lambda *lines: None) if quiet else say
    source = common.source(name, root, site, sets, gpus)
    spec = Spec.load(source)
    arms = Arms.prepare(spec)
    tell(f"sweep {spec.name}: {common.where_from(arms.composition)}", *arms.findings)
    if dry_run:
        cells = [cell for _, cells in spec.starts() for cell in cells]
        rows = ((cell.round, cell.arm, cell.concurrency, cell.input_tokens) for cell in cells)
        print_json({"cells": cells}) if as_json else print(
            table(("ROUND", "ARM", "CONCURRENCY", "INPUT"), rows), flush=True
        )
        return tell(f"{len(cells)} cells in {len(spec.starts())} engine starts")
    require_extra()
    if against not in (None, "previous"):
        store.find(against)
    result = judge(run_sweep(spec, arms, replace, bool(root or site), resume, tell), against, quiet)
    print_json(result.as_json()) if as_json else print_report(result, quiet)
    raise typer.Exit(1 if result.failures or result.regressions else 0)


def judge(done: "Sweep", against: str | None, quiet: bool) -> "Report":
    from launcher.sweep import store
    from launcher.sweep.report import Report, previous

    other = previous(done) if against == "previous" else store.find(against) if against else None
    if against and not other and not quiet:
        say("There is no earlier sweep of this name to compare with.")
    return Report.of(done, other)


def print_report(result: "Report", quiet: bool) -> None:
    from launcher.sweep import tables

    parts = tables.alarms(result) if quiet else tables.tables(result)
    if parts or not quiet:
        print(
            tables.headline(result), *(f"{title}\n{table(header, rows)}" for title, header, rows in parts), sep="\n\n"
        )
