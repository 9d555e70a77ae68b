"""`launch report`."""

from pathlib import Path
from typing import Annotated

import typer

from launcher.cli.common import AnyRoot, AnySite, AsJson
from launcher.cli.output import print_json, say, table
from launcher.cli.sweep import Against, Quiet, mention_missing_baseline, print_report
from launcher.errors import ConfigError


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
) -> None:
    """Show a sweep's verdicts and measurements.

    Example: launch report nightly --against previous --html nightly.html
    """
    from launcher.sweep import entry, formats

    if as_json + as_csv + markdown + (str(html) == "-") > 1:
        raise ConfigError("Choose one form for stdout.")
    if as_list:
        if as_csv or markdown or html or against or metric:
            raise ConfigError("--list goes only with a name and --json.")
        _print_past(name, as_json)
        return
    result = entry.report(name, against=against, metric=metric)
    mention_missing_baseline(result, against, quiet)
    if html:
        from launcher.sweep.page import page

        if str(html) == "-":
            print(page(result))
        else:
            html.write_text(page(result), encoding="utf-8")
    if as_json:
        print_json(result.as_json())
    elif as_csv:
        print(formats.as_csv(result), end="")
    elif markdown:
        print(formats.markdown(result))
    elif str(html) != "-":
        print_report(result, quiet)
    raise typer.Exit(1 if result.regressions else 0)


def _print_past(name: str | None, as_json: bool) -> None:
    from launcher.sweep import entry, summary

    rows = [
        {key: past.sweep[key] for key in ("id", "name", "started_at", "metric")} | {"answer": summary.answer(past)}
        for past in entry.past(name)
    ]
    if as_json:
        print_json(rows)
    elif rows:
        print(table(("SWEEP", "NAME", "ANSWER"), ((row["id"], row["name"], row["answer"]) for row in rows)))
    else:
        say("No sweep has run here. `launch list` shows the sweep files.")
