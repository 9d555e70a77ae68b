"""`launch doctor`."""

import os
from typing import Annotated

import typer

from launcher.cli import common
from launcher.cli.check import announce_deep_check, print_findings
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
    deep: Annotated[
        bool, typer.Option("--deep/--no-deep", help="Have the engine build its configuration, and see if it fits.")
    ] = True,
) -> None:
    """Check this machine for a set-up: engine, driver, model, port, GPUs, memory, /dev/shm, disk, and the fit.

    Example: launch doctor D-kv6-async-pack
    """
    from launcher.operate.displacement import try_placement
    from launcher.plan import machine
    from launcher.plan.compose import compose
    from launcher.preflight import setups
    from launcher.standby import room

    known = names.configs(names.find_root(root))
    name = name or ("vllm" if "vllm" in known else next(iter(known), "vllm"))
    composition = compose(common.source(name, root, site, sets, gpus))
    findings, code, fit = setups.of_settings(composition), ConfigError.code, None
    if not findings.failed:
        findings += machine.check(composition.plan, composition.settings.where)
        code = 1
        if deep and not findings.failed:
            announce_deep_check(name)
            fit = setups.examine(composition, findings)
            code = ConfigError.code if findings.failed else code
        try:
            try_placement(composition.plan, findings)
        except LaunchError as error:
            findings.error("", str(error))
    facts = {"files": common.where_from(composition), **machine.survey(composition.plan, composition.installation)}
    facts["standby"] = room.survey(composition.plan, composition.installation, os.environ)
    facts |= {"fit": str(fit)} if fit else {}
    if as_json:
        estimate = fit and vars(fit) | {"needed": fit.needed, "cache": fit.cache, "tokens": fit.tokens}
        print_json(
            {"name": name, **facts, "estimate": estimate, "findings": [finding._asdict() for finding in findings]}
        )
    else:
        print(table((), facts.items()), flush=True)
        print_findings({name: findings}, as_json=False)
    raise typer.Exit(code if findings.failed else 0)
