"""How a run differs from what its files say now."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from launcher.config import secrets
from launcher.config.names import Source
from launcher.config.settings import COMMAND_LINE, Settings
from launcher.errors import LaunchError
from launcher.operate import overview, sources
from launcher.plan.compose import Composition
from launcher.plan.model import CALLER
from launcher.state import diff, provenance
from launcher.state.diff import Difference
from launcher.state.runs import Run
from launcher.supervise import control

OVERRIDES = "--set"


def against_files(run: Run, root: Path | None, site: str | None) -> list[Difference]:
    """The files are composed as the run was: with its overrides, and what its caller's environment gave it."""
    source = sources.relocated(run.setup.source, root, site)
    composition = sources.for_reading(source, run.plan.name)
    plan = replace(composition.plan, inherited=run.setup.inherited)
    running = diff.plan_facts(run.setup, run.read_record().settings or {})
    differences = diff.compare(running, diff.plan_facts(plan, provenance.of_files(composition)["settings"]))
    overrides = _overrides(replace(source, sets=overview.setup_of(run).source.sets))
    return [*differences, *_changed_secrets(run, composition), *overrides]


def _changed_secrets(run: Run, composition: Composition) -> list[Difference]:
    """Only the supervisor knows the running values."""
    in_files = {secret.key for secret in run.plan.secrets if secret.origin not in (CALLER, COMMAND_LINE)}
    now = secrets.digests(composition.variables.secret_values)
    answer = control.ask(run, "compare", secrets="", each={key: now[key] for key in in_files & now.keys()}) or {}
    return [Difference("secrets", key, secrets.MASK, "<another secret>") for key in answer.get("differing", ())]


def _overrides(source: Source) -> list[Difference]:
    """List the overrides, each beside the files' own value."""
    in_files: dict[str, str] = {}
    with suppress(LaunchError):
        settings = Settings.load(replace(source, sets=()))
        in_files = {key: settings.shown(entry) for key, entry in settings.current.items()}
    given = (text.partition("=") for text in source.sets)
    return [Difference(OVERRIDES, key, value, in_files.get(key.removesuffix("+"))) for key, _, value in given]


def unexplained(run: Run, differences: list[Difference]) -> list[str]:
    """`status` names every edited file, so an edit that shows in no difference needs a word."""
    if any(difference.section != OVERRIDES for difference in differences):
        return []
    has_supervisor = overview.live_status_of(run).supervisor
    what = "changes no setting" if has_supervisor else "changes no setting but perhaps a secret, which is not stored"
    return [f"note: the edit of {path} {what}." for path in provenance.changed_layers(run.record)]
