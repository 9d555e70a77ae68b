"""`launch diff`."""

from typing import TYPE_CHECKING, Annotated

import typer

from launcher.cli import common
from launcher.cli.common import AsJson, Root, Site
from launcher.cli.output import print_json
from launcher.errors import ConfigError

if TYPE_CHECKING:
    from launcher.records.diff import Facts


def diff(
    a: Annotated[str, typer.Argument(help="A name or a run id.")],
    b: Annotated[str, typer.Argument(help="Another.")],
    site: Site = None,
    root: Root = None,
    as_json: AsJson = False,
) -> None:
    """Say what differs between two names or runs: settings, arguments, overlay and engine files, machine.

    Example: launch diff D-kv6-async-process-nap-lazy D-kv6-async-pack
    """
    from launcher.cli.comparison import render
    from launcher.records import diff, provenance, runs

    def facts(text: str) -> "Facts":
        try:
            composition = common.for_reading(common.source(text, root, site))
        except ConfigError:
            if not any(text in run_id for run_id in runs.names_in("runs")) or len(text) < 4:
                raise
            return diff.run_facts(runs.find(text).whole())
        return diff.plan_facts(composition.plan, provenance.of_files(composition)["settings"])

    differences = diff.compare(facts(a), facts(b))
    print_json(differences) if as_json else print(render(differences, a, b))
