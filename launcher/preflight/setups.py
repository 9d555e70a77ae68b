"""What `check` and `doctor` find in a set-up."""

import filecmp
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from launcher import units
from launcher.config import names, secrets
from launcher.config.settings import Settings
from launcher.errors import ConfigError, Finding, Findings
from launcher.notify.targets import problems
from launcher.plan.compose import Composition
from launcher.plan.model import Plan
from launcher.preflight import deep as deep_check
from launcher.preflight import fit


def configs_to_check(root: Path, site: str) -> list[str]:
    """Leave out the shipped configs that nobody has edited and the site is not written for, if others remain."""
    settings = Settings(root, os.environ)
    if site:
        settings.apply(Path(site))
    has_a_model = bool(settings.get("_MODEL") or settings.get("MODEL"))
    has_dspark = "_LOCAL_SPECULATION" in settings.current

    def is_in_use(name: str, path: Path) -> bool:
        shipped = names.SHIPPED / "configs" / path.name
        is_as_shipped = shipped.exists() and os.path.isfile(path) and filecmp.cmp(path, shipped, shallow=False)
        return not is_as_shipped or {"vllm": has_a_model, "sglang": False}.get(name, has_dspark)

    found = names.configs(root)
    return [name for name, path in found.items() if is_in_use(name, path)] or list(found)


def check(compose: Callable[[], Composition], deep: bool = False) -> Findings:
    """A set-up that cannot even be found or composed has that as its one finding."""
    try:
        composition = compose()
    except ConfigError as error:
        return Findings([Finding("error", "", str(error))])
    findings = of_settings(composition)
    if deep and not findings.failed:
        reports = [report for one in _deepen(composition, findings) for report in one.by_node.values()]
        if not any(report.is_asked for report in reports):
            where = composition.settings.where("LAUNCH_ENGINE_CMD")
            findings.warn(where, "This engine cannot be asked, so --deep has checked nothing more.")
    return findings


def of_settings(composition: Composition) -> Findings:
    """Return those of composing, and a mistyped pager's, which would otherwise show in the night that it is needed."""
    findings = Findings(composition.findings)
    if urls := composition.variables.secret_values.get(secrets.NOTIFY):
        for problem in problems(urls):
            findings.error(composition.settings.where(secrets.NOTIFY), problem)
    return findings


def examine(composition: Composition, findings: Findings) -> fit.Fit | None:
    """Add the deep check's findings, and whether it will fit."""
    catalogue = composition.installation.known_flags()
    fits = [
        fit.judge(plan, catalogue, by_node, where, findings) for plan, where, by_node in _deepen(composition, findings)
    ]
    return fits[-1]


class _Examined(NamedTuple):
    plan: Plan
    where: Callable[[str], str]
    by_node: dict[str, deep_check.Report]


def _deepen(composition: Composition, findings: Findings) -> list[_Examined]:
    examined = []
    for plan, where in deep_check.each_role(composition.plan, composition.settings.where):
        by_node = deep_check.reports(plan, composition.variables.secret_values)
        examined.append(_Examined(plan, where, by_node))
        findings += [finding for finding in deep_check.findings_of(plan, by_node, where) if finding not in findings]
    if amount := max(report.to_fetch for one in examined for report in one.by_node.values()):
        advice = f"`launch fetch {composition.plan.source.name}` does that ahead of the start."
        findings.warn(composition.settings.where("MODEL"), f"{units.gib(amount)} is still to be downloaded. {advice}")
    return examined
