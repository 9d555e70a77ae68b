"""What `check` and `doctor` find in a set-up."""

from collections.abc import Callable
from typing import NamedTuple

from launcher import units
from launcher.config import secrets
from launcher.errors import ConfigError, Finding, Findings
from launcher.notify.targets import problems
from launcher.plan.compose import Composition
from launcher.plan.model import Plan
from launcher.preflight import deep as deep_check
from launcher.preflight import fit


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
