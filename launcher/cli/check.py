"""`launch check`."""

import sys
from functools import partial
from typing import Annotated

import typer

from launcher.cli import common
from launcher.cli.common import AsJson, Gpus, Names, Replicas, Root, Sets, Site
from launcher.cli.output import print_json, say
from launcher.config import names
from launcher.errors import ConfigError, Findings


def print_findings(findings: dict[str, Findings], as_json: bool) -> None:
    if as_json:
        print_json([{"name": name, **finding._asdict()} for name, found in findings.items() for finding in found])
        return
    for name, found in findings.items():
        say(*found)
        errors = sum(finding.level == "error" for finding in found)
        counts = [
            f"{count} {kind}{'s' * (count > 1)}"
            for kind, count in (("error", errors), ("warning", len(found) - errors))
            if count
        ]
        print(f"{name}: {', '.join(counts if errors else ['ok', *counts])}", flush=True)


def announce_deep_check(name: str) -> None:
    if sys.stderr.isatty():
        say(f"{name}: the engine builds its configuration, which can take a minute…")


def check(
    wanted: Names = None,
    sets: Sets = None,
    gpus: Gpus = None,
    site: Site = None,
    root: Root = None,
    as_json: AsJson = False,
    deep: Annotated[
        bool, typer.Option("--deep/--no-deep", help="Have the engine build its whole configuration, on each node.")
    ] = False,
    replicas: Replicas = None,
) -> None:
    """Check set-ups against the installed engine's own parser, and report everything that is wrong.

    Example: launch check D-kv6-async-pack --deep
    """
    from launcher.preflight import setups

    findings, sets = {}, common.with_replicas(sets, replicas)
    for name in wanted or names.configs(names.find_root(root)):
        if deep:
            announce_deep_check(name)
        findings[name] = setups.check(partial(common.source, name, root, site, sets, gpus), deep)
    print_findings(findings, as_json)
    raise typer.Exit(ConfigError.code if any(found.failed for found in findings.values()) else 0)
