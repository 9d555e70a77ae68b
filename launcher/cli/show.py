"""`launch show`."""

from launcher.cli import common
from launcher.cli.common import AsJson, Gpus, Name, Replicas, Root, Sets, Site
from launcher.cli.output import print_json, say


def show(
    name: Name,
    sets: Sets = None,
    gpus: Gpus = None,
    site: Site = None,
    root: Root = None,
    as_json: AsJson = False,
    replicas: Replicas = None,
) -> None:
    """Print the command line that a name stands for, ready to paste. It contacts nothing.

    Example: launch show D-kv6-async-pack --site dgx-spark
    """
    from launcher.cli import preview

    composition = common.for_reading(common.source(name, root, site, common.with_replicas(sets, replicas), gpus))
    description = preview.describe(composition)
    print_json(description) if as_json else print(preview.text(description), flush=True)
    say(*(() if as_json else composition.findings))
