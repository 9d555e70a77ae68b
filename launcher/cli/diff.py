"""`launch diff`."""

from typing import TYPE_CHECKING, Annotated

import typer

from launcher.cli import common
from launcher.cli.common import AsJson, Root, Site
from launcher.cli.output import print_json, say
from launcher.errors import ConfigError

if TYPE_CHECKING:
    from launcher.records.diff import Facts
    from launcher.records.runs import Run


def diff(
    a: Annotated[str, typer.Argument(help="A name or a run id.")],
    b: Annotated[
        str, typer.Argument(help="Another. Default: the first one's files, as they are now.", show_default=False)
    ] = "",
    site: Site = None,
    root: Root = None,
    as_json: AsJson = False,
) -> None:
    """Say what differs between two names or runs: settings, arguments, overlay and engine files, machine.

    With one name, it compares what runs with what the files say now.

    Example: launch diff D-kv6-async-process-nap-lazy D-kv6-async-pack
    """
    from launcher.cli.comparison import render
    from launcher.operate import drift
    from launcher.records import diff, provenance, runs

    def facts(text: str) -> "Facts":
        try:
            composition = common.for_reading(common.source(text, root, site))
        except ConfigError:
            if not any(text in run_id for run_id in runs.names_in("runs")) or len(text) < 4:
                raise
            return diff.run_facts(runs.find(text).whole())
        return diff.plan_facts(composition.plan, provenance.of_files(composition)["settings"])

    notes: list[str] = []
    if run := _run_to_compare_with_files(a, b):
        a, b = f"run {run.id}", "its files, as they are now (`launch restart --reload` applies them, and keeps --set)"
        differences = drift.of(run, root, site)
        notes = drift.unexplained(run, differences)
    else:
        differences = diff.compare(facts(a), facts(b))
    if as_json:
        print_json(differences)
    else:
        print(render(differences, a, b), flush=True)
    say(*notes)


def _run_to_compare_with_files(a: str, b: str) -> "Run | None":
    """For one name or run; or for a name given twice, if it has run."""
    from launcher.records import runs

    if not b:
        return runs.find(a)
    return next((run for run, status in runs.newest_first() if status["name"] == a), None) if a == b else None
