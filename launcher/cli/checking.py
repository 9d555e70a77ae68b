"""check, doctor and gpus."""

from typing import Annotated

import typer

from launcher import units
from launcher.cli import common
from launcher.cli.common import AsJson, Gpus, Names, Root, Sets, Site
from launcher.cli.output import print_json, say, table
from launcher.config import names
from launcher.errors import ConfigError, Finding, Findings, LaunchError


def _report(findings: dict[str, Findings], as_json: bool) -> None:
    if as_json:
        print_json([{"name": name, **finding._asdict()} for name, found in findings.items() for finding in found])
    for name, found in findings.items() if not as_json else ():
        say(*found)
        errors = sum(finding.level == "error" for finding in found)
        counts = [
            f"{count} {kind}{'s' * (count > 1)}"
            for kind, count in (("error", errors), ("warning", len(found) - errors))
            if count
        ]
        print(f"{name}: {', '.join(counts if errors else ['ok', *counts])}", flush=True)


def check(
    wanted: Names = None,
    sets: Sets = None,
    gpus: Gpus = None,
    site: Site = None,
    root: Root = None,
    as_json: AsJson = False,
) -> None:
    """Check set-ups against the installed engine's own parser, and report everything that is wrong.

    Example: launch check D-kv6-async-pack
    """
    from launcher.plan.compose import compose

    findings = {}
    for name in wanted or names.configs(names.find_root(root)):
        try:
            findings[name] = compose(common.source(name, root, site, sets, gpus)).findings
        except ConfigError as error:
            findings[name] = Findings([Finding("error", "", str(error))])
    _report(findings, as_json)
    raise typer.Exit(ConfigError.code if any(found.failed for found in findings.values()) else 0)


def gpus(as_json: AsJson = False) -> None:
    """List this machine's GPUs, their free memory, and who holds them.

    Example: launch gpus
    """
    from launcher.host import gpus, leases, processes

    found, held = gpus.discover(), leases.live()
    holders = {gpu: [str(lease) for lease in held if gpu.uuid in lease.gpus] for gpu in found}
    if as_json:
        return print_json([vars(gpu) | {"held_by": holders[gpu]} for gpu in found])
    rows = []
    for gpu in found:
        memory = f"{units.gib(gpu.free or 0)} of {units.gib(gpu.total)}" if gpu.total else "unknown"
        users = gpu.unusable or ", ".join(holders[gpu] or map(processes.describe, gpu.pids)) or "-"
        rows.append((gpu.index, gpu.name, memory + " (unified)" * gpu.unified, units.ranges(gpu.cpus), gpu.uuid, users))
    header = ("GPU", "NAME", "FREE", "CPUS", "UUID", "HELD BY")
    return print(table(header, rows) if found else "No NVIDIA GPU or driver on this machine.")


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
        _report({name: findings}, as_json=False)
    raise typer.Exit(code if findings.failed else 0)
