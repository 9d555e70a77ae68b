"""`launch fetch`."""

from launcher.cli import common
from launcher.cli.common import Gpus, Name, Root, Sets, Site
from launcher.cli.output import say
from launcher.errors import LaunchError


def fetch(name: Name, sets: Sets = None, gpus: Gpus = None, site: Site = None, root: Root = None) -> None:
    """Download a set-up's model, drafter, tokenizer and adapters on each of its nodes. Nothing is started.

    Example: launch fetch D-kv6-async-pack
    """
    from launcher.plan.compose import compose
    from launcher.preflight.fetch import fetched

    composition = compose(common.source(name, root, site, sets, gpus))
    composition.findings.raise_errors()
    for node, found in fetched(composition.plan, composition.variables.secret_values, say).items():
        where = f"on node {node}" if node else "on this machine"
        if found is None:
            raise LaunchError(f"The engine {where} cannot be asked, so nothing was fetched. See `launch doctor`.")
        if not found.names:
            raise LaunchError(f"{composition.plan.model} does not come from Hugging Face, so nothing was fetched.")
        print(*(f"{model} is {where}." for model in found.names), sep="\n")
