"""What `list`, `explain`, `diff`, `doctor` and `gpus` find out."""

import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from launcher.config import envfile, names
from launcher.config.names import Source
from launcher.config.secrets import MASK
from launcher.config.settings import Assignment
from launcher.engines import DEFAULT_ENGINE
from launcher.engines.catalogue import key_of
from launcher.engines.flags import Flags
from launcher.errors import ConfigError, Findings, LaunchError, did_you_mean
from launcher.host import gpus, leases, processes
from launcher.operate import drift, sources
from launcher.operate.displacement import try_placement
from launcher.plan import machine
from launcher.plan.compose import Composition, compose
from launcher.plan.model import CALLER
from launcher.plan.options import ROLE_KEY
from launcher.preflight import setups
from launcher.preflight.fit import Fit
from launcher.standby import room
from launcher.state import diff, provenance, runs
from launcher.state.diff import Difference, Facts
from launcher.state.runs import Run
from launcher.storage import Json


def files(root: Path | None, site: str | None) -> tuple[Path, dict[str, list[Json]]]:
    """Return the root, and its configs, profiles, sites and sweeps."""
    folder = names.find_root(root)
    names.find_site(folder, site)
    kinds = {"configs": names.configs(folder), "profiles": names.profiles(folder)}
    kinds |= {kind: names.files_in(folder / "configs" / kind) for kind in ("sites", "sweeps")}

    def entries(paths: dict[str, Path]) -> list[Json]:
        present = {name: path for name, path in paths.items() if path.is_file()}
        return [{"name": name, "summary": envfile.summary(path), "path": path} for name, path in present.items()]

    return folder, {kind: entries(paths) for kind, paths in kinds.items()}


@dataclass(frozen=True)
class Origin:
    """One statement that has set a key."""

    key: str
    value: str | None  # None means that it unset the key.
    file: str
    line: int
    where: str
    appends: bool
    becomes: str


@dataclass(frozen=True)
class Explanation:
    key: str | None  # The key that was asked for is spelt as in the files.
    from_files: dict[str, list[Origin]]  # The last of each list counts.
    from_caller: dict[str, str]
    findings: Findings


def explain(source: Source, key: str | None) -> Explanation:
    composition = compose(source, to_run=False)
    settings, plan, flag_of = composition.settings, composition.plan, composition.arguments.flag_of
    history: dict[str, list[Assignment]] = {}
    for entry in settings.history:
        history.setdefault(entry.key, []).append(entry)
    callers = plan.inherited | {secret.key: MASK for secret in plan.secrets if secret.origin == CALLER}

    def is_related(entry: Assignment) -> bool:
        is_same_flag = key in flag_of and flag_of.get(entry.key) == flag_of[key or ""]
        return is_same_flag or key in (entry.key, entry.key.partition("__")[0])

    def origin(entry: Assignment) -> Origin:
        value = None if entry.removes else settings.shown(entry)
        return Origin(
            entry.key, value, entry.file, entry.line, entry.where, entry.appends, _became(composition, entry.key)
        )

    if key:
        key = key if key in (*history, *callers) else key_of(key)
        related = list(filter(is_related, settings.history))
        history, callers = {key: related} if related else {}, {key: callers[key]} if key in callers else {}
        if not history and not callers:
            raise ConfigError(f"{source.name} does not set {key}.{did_you_mean(key, settings.current)}")
    origins = {name: list(map(origin, entries)) for name, entries in history.items()}
    return Explanation(key, origins, callers, composition.findings)


def _became(composition: Composition, key: str) -> str:
    if flag := composition.arguments.flag_of.get(key):
        given = composition.arguments.keyed.get(flag)
        if given and given.flag.key in composition.variables.secret_values:
            return f"--{flag}, in a config file in memory"
        return shlex.join(Flags(given.options).words) if given and given.options else f"no --{flag}"
    if variable := next((name for name, entry in composition.variables.entries.items() if entry.key == key), None):
        return f"variable {variable}"
    if composition.plan.has_roles and (match := ROLE_KEY.fullmatch(key)):
        role, plain = match.groups()
        return f"{plain} for {role.lower()}"
    kinds = {"MODEL": "the model", "EXTRA_ARGS": "more arguments"}
    return kinds.get(key, "helper" if key.startswith("_") else "launcher setting")


@dataclass(frozen=True)
class Comparison:
    differences: list[Difference]
    a: str
    b: str
    notes: list[str]


def compare(a: str, b: str, root: Path | None, site: str | None) -> Comparison:
    """Compare two names or runs. One alone, or one name given twice, is compared with its files."""

    def facts(text: str) -> Facts:
        try:
            composition = sources.for_reading(sources.source(text, root, site))
        except ConfigError:
            if not any(text in run_id for run_id in runs.names_in("runs")) or len(text) < 4:
                raise
            return diff.run_facts(runs.find(text).whole())
        return diff.plan_facts(composition.plan, provenance.of_files(composition)["settings"])

    if not (run := _run_to_compare_with_files(a, b)):
        return Comparison(diff.compare(facts(a), facts(b)), a, b, [])
    differences = drift.against_files(run, root, site)
    today = "its files, as they are now (`launch restart --reload` applies them, and keeps --set)"
    return Comparison(differences, f"run {run.id}", today, drift.unexplained(run, differences))


def _run_to_compare_with_files(a: str, b: str) -> Run | None:
    if not b:
        return runs.find(a)
    return next((run for run, status in runs.newest_first() if status["name"] == a), None) if a == b else None


def default_config(root: Path | None) -> str:
    known = names.configs(names.find_root(root))
    return DEFAULT_ENGINE if DEFAULT_ENGINE in known else next(iter(known), DEFAULT_ENGINE)


@dataclass(frozen=True)
class Examination:
    facts: dict[str, str]
    fit: Fit | None
    findings: Findings
    code: int  # The command exits with this code if a finding is an error.


def configs_to_check(root: Path | None, site: str | None) -> list[str]:
    folder = names.find_root(root)
    return setups.configs_to_check(folder, names.find_site(folder, site))


def doctor(source: Source, deep: bool, on_deep_check: Callable[[str], None]) -> Examination:
    composition = sources.composed(source)
    plan, installation = composition.plan, composition.installation
    findings, code, fit = setups.of_settings(composition), ConfigError.code, None
    if not findings.failed:
        findings += machine.check(plan, composition.settings.where)
        code = 1
        if deep and not findings.failed:
            on_deep_check(source.name)
            fit = setups.examine(composition, findings)
            code = ConfigError.code if findings.failed else code
        try:
            try_placement(plan, findings)
        except LaunchError as error:
            findings.error("", str(error))
    facts = {"files": sources.where_from(composition), **machine.survey(plan, installation)}
    facts["standby"] = room.survey(plan, installation, os.environ)
    return Examination(facts | ({"fit": str(fit)} if fit else {}), fit, findings, code)


@dataclass(frozen=True)
class Card:
    gpu: gpus.Gpu
    held_by: list[str]
    used_by: list[str]


def cards() -> list[Card]:
    held = leases.live()
    return [
        Card(gpu, [str(lease) for lease in held if gpu.uuid in lease.gpus], list(map(processes.describe, gpu.pids)))
        for gpu in gpus.discover()
    ]
