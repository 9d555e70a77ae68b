"""`launch sweep`, `tune` and `report`."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from launcher import api, units
from launcher.cli.options import AnyRoot, AnySite, AsJson, Gpus, Name, NoDeep, Root, Sets, Site
from launcher.cli.output import print_json, print_result, say, table
from launcher.config import names
from launcher.errors import ConfigError, Interrupted, LaunchError, Say, ignore

if TYPE_CHECKING:
    from launcher.api.sweeps import Preview
    from launcher.sweep.report.model import Report

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
Quiet = Annotated[bool, typer.Option("--quiet", help="Print only failures and regressions.")]
Drain = Annotated[bool, typer.Option("--replace", help="Drain production, hold the node, and restore it after.")]
Against = Annotated[str | None, typer.Option(metavar="previous|SWEEP", help="Exit 1 on a regression since then.")]


def _complete_sweeps(incomplete: str) -> list[str]:
    return [name for name in names.files_in(names.find_root() / "configs/sweeps") if name.startswith(incomplete)]


def sweep(
    name: Annotated[str, typer.Argument(help="A file in configs/sweeps/, or a path.", autocompletion=_complete_sweeps)],
    replace: Drain = False,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the newest sweep of this name.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the arms and the data, list the cells, and estimate the time.")
    ] = False,
    against: Against = None,
    quiet: Quiet = False,
    sets: Sets = None,
    gpus: Gpus = None,
    site: Site = None,
    root: Root = None,
    as_json: AsJson = False,
    deep: Annotated[bool, typer.Option(help="Before draining, have the engine build each arm's configuration.")] = True,
) -> None:
    """Benchmark arms against a control, and give each a verdict. Exits 1 on an invalid cell or a failed check.

    Example: launch sweep nightly --site dgx-spark --replace --quiet
    """
    from launcher.api import sweeps

    tell = ignore if quiet else say
    source = api.source_of(name, sets, gpus, site, root)

    if dry_run:
        _print_cells(sweeps.preview(source, say=tell), as_json, tell)
        return
    with _interruptible(tell) as stop_interrupting:
        result = sweeps.sweep(
            source, replace=replace, resume=resume, against=against, anywhere=bool(root or site),
            deep=deep, say=tell, on_cleanup=stop_interrupting,
        )  # fmt: skip
    mention_missing_baseline(result, against, quiet)
    if as_json:
        print_json(result.as_json())
    else:
        print_report(result, quiet)
    raise typer.Exit(1 if result.failures or result.regressions else 0)


def tune(
    name: Name,
    input_tokens: Annotated[str | None, typer.Option(metavar="N", help="Default: as in its traffic.")] = None,
    output_tokens: Annotated[str | None, typer.Option(metavar="N", help="Default: as in its traffic.")] = None,
    concurrency: Annotated[str | None, typer.Option(metavar="N", help="Default: as in its traffic.")] = None,
    objective: Annotated[str | None, typer.Option(metavar="BOUNDS", help="Such as 'p99_ttft_ms<=2000'.")] = None,
    metric: Annotated[
        str | None, typer.Option(metavar="NAME", help="Default: capacity under an objective, else output_throughput.")
    ] = None,
    sweep: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Use this file's load and varied keys.", autocompletion=_complete_sweeps),
    ] = None,
    starts: Annotated[int, typer.Option(help="Engine starts in all, with those of the proof.")] = 20,
    lossy: Annotated[bool, typer.Option("--lossy", help="Also try lower precision, which changes answers.")] = False,
    save: Annotated[str, typer.Option(metavar="PROFILE", help="The new profile's name.")] = "tuned",
    replace: Drain = False,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the newest tuning of this name.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check it, list the knobs, and estimate the time.")
    ] = False,
    quiet: Annotated[bool, typer.Option("--quiet", help="Print only better settings and failures.")] = False,
    no_deep: NoDeep = False,
    sets: Sets = None,
    gpus: Gpus = None,
    site: Site = None,
    root: Root = None,
    as_json: AsJson = False,
) -> None:
    """Search for better settings, prove them against the present ones, and save them as a profile.

    Example: launch tune chat --replace --objective 'p99_ttft_ms<=2000'
    """
    from launcher.api import sweeps

    sweeps.require_extra()
    from launcher.api import tuning
    from launcher.tune.goal import Goal

    tell = ignore if quiet else say
    goal = Goal(input_tokens, output_tokens, concurrency, objective, metric, sweep)
    options = tuning.Options(goal, starts, lossy, save, resume, not no_deep, sets or [], gpus, site, root)
    if dry_run:
        preview = tuning.preview(name, options, tell)
        rows = ((knob, values.present, ", ".join(values.choices)) for knob, values in preview.knobs.items())
        facts = {"knobs": preview.knobs, "starts": preview.starts, "seconds": round(preview.seconds)}
        print_result(facts, table(("KNOB", "NOW", "CHOICES"), rows), as_json)
        tell(f"At most {starts} engine starts. They take about {units.span(preview.seconds)}, {preview.basis}.")
        return
    with _interruptible(tell) as stop_interrupting:
        tuned = tuning.tune(name, options, replace, tell, stop_interrupting)
    if as_json:
        print_json(tuned.as_json())
    else:
        print_report(tuned.report, quiet and tuned.verdict == "keep")
    raise typer.Exit(1 if tuned.failures else 0)


@contextmanager
def _interruptible(tell: Say) -> Iterator[Callable[[], None]]:
    """The first signal ends the sweep. None cuts the restore short, once the function that this gives is called."""

    def stop_interrupting() -> None:
        for number in _SIGNALS:
            signal.signal(number, lambda *_: tell("Cleaning up; this is not interrupted."))

    def interrupt(number: int, _: object) -> None:
        stop_interrupting()
        raise Interrupted(f"interrupted by {signal.Signals(number).name}")

    before = {number: signal.signal(number, interrupt) for number in _SIGNALS}
    try:
        yield stop_interrupting
    except Interrupted as cause:
        raise LaunchError(f"It was {cause} before it began.") from None
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _print_cells(preview: "Preview", as_json: bool, tell: Say) -> None:
    cells = preview.cells
    if as_json:
        print_json({"cells": cells, "starts": preview.starts, "seconds": round(preview.seconds)})
    else:
        further = {"OUTPUT": "output_tokens", "RATE": "request_rate"}
        further = {title: axis for title, axis in further.items() if getattr(cells[0], axis)}
        rows = (
            (
                cell.round,
                cell.arm,
                cell.concurrency or "search",
                cell.input_tokens or "data set",
                *(f"{getattr(cell, axis):.10g}" for axis in further.values()),
            )
            for cell in cells
        )
        print(table(("ROUND", "ARM", "CONCURRENCY", "INPUT", *further), rows), flush=True)
    tell(f"{len(cells)} {'cells' if cells[0].concurrency else 'searches'} in {preview.starts} engine starts, at most")
    tell(f"That takes about {units.span(preview.seconds)}, {preview.basis}.")


def mention_missing_baseline(result: "Report", against: str | None, quiet: bool) -> None:
    if against and not result.against and not quiet:
        say("There is no earlier sweep of this name to compare with.")


def print_report(result: "Report", quiet: bool) -> None:
    from launcher.api import sweeps
    from launcher.sweep.report.document import TO_DEPLOY

    document = sweeps.document(result)
    parts = document.alarms if quiet else document.tables
    if parts or not quiet:
        deploy = [f"{TO_DEPLOY}\n  {document.deploy}"] if document.deploy else []
        opening = [document.headline] if quiet else [document.answer, *deploy, document.headline]
        print(*opening, *(f"{title}\n{table(header, rows)}" for title, header, rows in parts), sep="\n\n")


def report(
    name: Annotated[str | None, typer.Argument(metavar="[SWEEP]", help="A name or an id. Default: the newest.")] = None,
    against: Against = None,
    quiet: Quiet = False,
    as_json: AsJson = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print one row for each cell.")] = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write one page with plots; - for stdout.")] = None,
    root: AnyRoot = None,
    site: AnySite = None,
    metric: Annotated[str | None, typer.Option(metavar="NAME", help="Judge by another metric, to explore.")] = None,
    as_list: Annotated[bool, typer.Option("--list", help="List past sweeps, newest first.")] = False,
    accept: Annotated[bool, typer.Option("--accept", help="Make this sweep the reference for later ones.")] = False,
) -> None:
    """Show a sweep's verdicts and measurements.

    Example: launch report nightly --against previous --html nightly.html
    """
    from launcher.api import sweeps
    from launcher.sweep.report import formats

    if as_json + as_csv + markdown + (str(html) == "-") > 1:
        raise ConfigError("Choose one form for stdout.")
    if as_list:
        if as_csv or markdown or html or against or metric or accept:
            raise ConfigError("--list goes only with a name and --json.")
        _print_past(name, as_json)
        return
    result = sweeps.report(name, against=against, metric=metric, accept=accept)
    if accept:
        say(f"Sweep {result.sweep['id']} is the reference from now on.")
    mention_missing_baseline(result, against, quiet)
    if html:
        from launcher.sweep.report.page import page

        if str(html) == "-":
            print(page(sweeps.document(result)))
        else:
            html.write_text(page(sweeps.document(result)), encoding="utf-8")
    if as_json:
        print_json(result.as_json())
    elif as_csv:
        print(formats.as_csv(result), end="")
    elif markdown:
        print(formats.markdown(sweeps.document(result)))
    elif str(html) != "-":
        print_report(result, quiet)
    raise typer.Exit(1 if result.regressions else 0)


def _print_past(name: str | None, as_json: bool) -> None:
    from launcher.api import sweeps

    rows = [
        {key: past.sweep[key] for key in ("id", "name", "started_at", "metric")}
        | {"answer": sweeps.document(past).answer}
        for past in sweeps.past(name)
    ]
    if as_json:
        print_json(rows)
    elif rows:
        print(table(("SWEEP", "NAME", "ANSWER"), ((row["id"], row["name"], row["answer"]) for row in rows)))
    else:
        say("No sweep has run here. `launch list` shows the sweep files.")
