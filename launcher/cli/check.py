"""`launch check`."""

import typer

from launcher.cli import common
from launcher.cli.common import AsJson, Gpus, Names, Root, Sets, Site
from launcher.cli.output import print_json, say
from launcher.config import names
from launcher.errors import ConfigError, Finding, Findings


def print_findings(findings: dict[str, Findings], as_json: bool) -> None:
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
    print_findings(findings, as_json)
    raise typer.Exit(ConfigError.code if any(found.failed for found in findings.values()) else 0)
