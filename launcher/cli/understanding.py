"""list, show, explain, check, diff, gpus and doctor."""

import shlex
from typing import TYPE_CHECKING, Annotated

import typer

from launcher import units
from launcher.cli import common
from launcher.cli.common import AsJson, Gpus, Name, Names, Root, Sets, Site
from launcher.cli.output import print_json, say, table
from launcher.config import names
from launcher.errors import ConfigError, Finding, Findings, LaunchError, did_you_mean

if TYPE_CHECKING:
    from launcher.config.settings import Assignment
    from launcher.plan.compose import Composition
    from launcher.records.diff import Facts
    from launcher.storage import Json


def list_command(root: Root = None, site: Site = None, as_json: AsJson = False) -> None:
    """List the configs, profiles, sites and sweeps, each with its opening comment.

    Example: launch list
    """
    from launcher.config.envfile import summary

    folder = names.find_root(root)
    names.find_site(folder, site)
    files = {"configs": names.configs(folder), "profiles": names.profiles(folder)}
    files |= {kind: names.files_in(folder / "configs" / kind) for kind in ("sites", "sweeps")}
    listing = {
        kind: [{"name": name, "summary": summary(path), "path": path} for name, path in found.items() if path.is_file()]
        for kind, found in files.items()
    }
    if as_json:
        return print_json({"root": folder, **listing})
    say(f"root {folder}")
    for kind, entries in listing.items():
        rows = ((f"  {entry['name']}", entry["summary"]) for entry in entries)
        print(f"{kind}\n{table((), rows)}".rstrip())
    return None


def show(
    name: Name, sets: Sets = None, gpus: Gpus = None, site: Site = None, root: Root = None, as_json: AsJson = False
) -> None:
    """Print the command line that a name stands for, ready to paste. It contacts nothing.

    Example: launch show D-kv6-async-pack --site dgx-spark
    """
    from launcher.cli import preview

    composition = common.for_reading(common.source(name, root, site, sets, gpus))
    description = preview.describe(composition)
    print_json(description) if as_json else print(preview.text(description), flush=True)
    say(*(() if as_json else composition.findings))


def _became(composition: "Composition", key: str) -> str:
    if flag := composition.arguments.flag_of.get(key):
        given = composition.arguments.keyed.get(flag)
        return shlex.join(given.words) if given and given.words else f"no --{flag}"
    variable = next((name for name, entry in composition.variables.entries.items() if entry.key == key), None)
    kinds = {"MODEL": "the model", "EXTRA_ARGS": "more arguments"}
    return (
        f"variable {variable}" if variable else kinds.get(key, "helper" if key.startswith("_") else "launcher setting")
    )


def explain(
    name: Name,
    key: Annotated[str | None, typer.Argument(help="Default: every key.")] = None,
    sets: Sets = None,
    gpus: Gpus = None,
    site: Site = None,
    root: Root = None,
    as_json: AsJson = False,
) -> None:
    """Say where each value comes from, what it overrode, and what it becomes.

    Example: launch explain D-kv6-async-pack KV_CACHE_MEMORY_BYTES
    """
    from launcher.config.secrets import MASK
    from launcher.engines.catalogue import key_of
    from launcher.plan.compose import compose

    composition = compose(common.source(name, root, site, sets, gpus), to_run=False)
    settings, plan, flag_of = composition.settings, composition.plan, composition.arguments.flag_of
    history: dict[str, list[Assignment]] = {}
    for entry in settings.history:
        history.setdefault(entry.key, []).append(entry)
    callers = plan.inherited | {secret.key: MASK for secret in plan.secrets if secret.key not in history}
    if key:
        key = key if key in (*history, *callers) else key_of(key)
        related = [
            e
            for e in settings.history
            if key in (e.key, e.key.partition("__")[0]) or flag_of.get(e.key, 0) == flag_of.get(key)
        ]
        history, callers = {key: related} if related else {}, {key: callers[key]} if key in callers else {}
        if not history and not callers:
            raise ConfigError(f"{name} does not set {key}.{did_you_mean(key, settings.current)}")
    if as_json:
        origins: dict[str, list[Json]] = {
            name: [{"file": "environment", "line": 0, "value": value}] for name, value in callers.items()
        }
        for found, entries in history.items():
            values = [
                {"file": e.file, "line": e.line, "value": None if e.removes else settings.shown(e)} for e in entries
            ]
            origins[found] = origins.get(found, []) + values
        print_json(origins[key] if key else origins)
    else:
        for *earlier, last in history.values():
            print(f"{last.key} is unset" if last.removes else f"{last.key}={settings.shown(last)}")
            print(f"  from {last.where}" + ("" if last.removes else f", becomes {_became(composition, last.key)}"))
            for entry in {e.where: e for e in reversed(earlier) if e.where != last.where}.values():
                print(f"  {'adds to' if last.appends else 'overrides'} {entry.where}: {settings.shown(entry)}")
        for found, value in callers.items():
            print(f"{found}={value}\n  from the caller's environment")
    say(*(finding for finding in composition.findings if finding.level == "error"))
    raise typer.Exit(ConfigError.code if composition.findings.failed else 0)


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


def diff(
    a: Annotated[str, typer.Argument(help="A name or a run id.")],
    b: Annotated[str, typer.Argument(help="Another.")],
    site: Site = None,
    root: Root = None,
    as_json: AsJson = False,
) -> None:
    """Say what differs between two names or runs: settings, arguments, overlay and engine files, machine.

    Example: launch diff D-kv6-async-process-nap-lazy D-kv6-async-pack
    """
    from launcher.cli.comparison import render
    from launcher.records import diff, provenance, runs

    def facts(text: str) -> "Facts":
        try:
            composition = common.for_reading(common.source(text, root, site))
        except ConfigError:
            if not any(text in run_id for run_id in runs.names_in("runs")) or len(text) < 4:
                raise
            return diff.run_facts(runs.find(text).whole())
        return diff.plan_facts(composition.plan, provenance.of_files(composition)["settings"])

    differences = diff.compare(facts(a), facts(b))
    print_json(differences) if as_json else print(render(differences, a, b))


def gpus(as_json: AsJson = False) -> None:
    """List this machine's GPUs, their free memory, and who holds them.

    Example: launch gpus
    """
    from launcher.host import gpus, leases, processes

    found, held = gpus.discover(), leases.live()
    holders = {gpu: [str(lease) for lease in held if gpu.uuid in lease.gpus] for gpu in found}
    if as_json:
        return print_json([vars(gpu) | {"held_by": holders[gpu]} for gpu in found])
    rows = [
        (
            gpu.index, gpu.name,
            f"{units.gib(gpu.free or 0)} of {units.gib(gpu.total)}{' (unified)' * gpu.unified}" if gpu.total else "unknown",
            units.ranges(gpu.cpus), gpu.uuid, gpu.unusable or ", ".join(holders[gpu] or map(processes.describe, gpu.pids)) or "-",
        )
        for gpu in found
    ]  # fmt: skip
    return print(
        table(("GPU", "NAME", "FREE", "CPUS", "UUID", "HELD BY"), rows)
        if found
        else "No NVIDIA GPU or driver on this machine."
    )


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
            try_placement(composition.plan)
        except LaunchError as error:
            findings.error("", str(error))
    facts = {"files": common.where_from(composition), **machine.survey(composition.plan, composition.installation)}
    if as_json:
        print_json({"name": name, **facts, "findings": [finding._asdict() for finding in findings]})
    else:
        print(table((), facts.items()), flush=True)
        _report({name: findings}, as_json=False)
    raise typer.Exit(code if findings.failed else 0)
