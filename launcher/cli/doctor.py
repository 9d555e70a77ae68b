"""`launch doctor`."""

from typing import Annotated

import typer

from launcher.cli import common
from launcher.cli.check import print_findings
from launcher.cli.common import AsJson, Gpus, Root, Sets, Site
from launcher.cli.output import print_json, table
from launcher.config import names
from launcher.errors import ConfigError, LaunchError


def doctor(
    name: Annotated[str | None, typer.Argument(help="Default: the config vllm, or else the first.")] = None,
    sets: Sets = None,
    gpus: Gpus = None,
    site: Site = None,
    root: Root = None,
    as_json: AsJson = False,
) -> None:
    """Check this machine for a set-up: engine, driver, model, port, GPUs, memory, /dev/shm and disk.

    Example: launch doctor D-kv6-async-pack
    """
    from launcher.cli.preview import try_placement
    from launcher.plan import machine
    from launcher.plan.compose import compose

    known = names.configs(names.find_root(root))
    name = name or ("vllm" if "vllm" in known else next(iter(known), "vllm"))
    composition = compose(common.source(name, root, site, sets, gpus))
    findings, code = composition.findings, ConfigError.code
    if not findings.failed:
        findings += machine.check(composition.plan, composition.settings.where)
        code = 1
        try:
            try_placement(composition.plan, findings)
        except LaunchError as error:
            findings.error("", str(error))
    facts = {"files": common.where_from(composition), **machine.survey(composition.plan, composition.installation)}
    if as_json:
        print_json({"name": name, **facts, "findings": [finding._asdict() for finding in findings]})
    else:
        print(table((), facts.items()), flush=True)
        print_findings({name: findings}, as_json=False)
    raise typer.Exit(code if findings.failed else 0)
