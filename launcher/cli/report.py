"""`launch report`."""

from pathlib import Path
from typing import Annotated

import typer

from launcher.cli.common import AnyRoot, AnySite, AsJson
from launcher.cli.output import print_json
from launcher.cli.sweep import Against, Quiet, judge, print_report, require_extra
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
) -> None:
    """Show a sweep's verdicts and measurements.

    Example: launch report nightly --against previous --html nightly.html
    """
    from launcher.sweep import store, tables

    if as_json + as_csv + markdown + (str(html) == "-") > 1:
        raise ConfigError("Choose one form for stdout.")
    require_extra()
    result = judge(store.find(name), against, quiet)
    if html:
        from launcher.sweep.page import page

        print(page(result)) if str(html) == "-" else html.write_text(page(result), encoding="utf-8")
    if as_json:
        print_json(result.as_json())
    elif as_csv:
        print(tables.as_csv(result), end="")
    elif markdown:
        print(tables.markdown(result))
    elif str(html) != "-":
        print_report(result, quiet)
    raise typer.Exit(1 if result.regressions else 0)
