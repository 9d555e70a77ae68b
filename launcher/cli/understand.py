"""`launch list`, `show`, `explain`, `diff`, `check`, `doctor` and `gpus`."""

import itertools
import re
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from launcher import api, units
from launcher.cli.options import AsJson, Gpus, Name, Names, Replicas, Root, Sets, Site
from launcher.cli.output import print_json, print_result, say, table
from launcher.cli.plan_text import as_commands
from launcher.errors import ConfigError, Findings

if TYPE_CHECKING:
    from launcher.state.diff import Difference

_MOST_A_SECTION = 40


def list_command(root: Root = None, site: Site = None, as_json: AsJson = False) -> None:
    """List the configs, profiles, sites and sweeps, each with its opening comment.

    Example: launch list
    """
    from launcher.api import inspection

    folder, listing = inspection.files(root, site)
    if as_json:
        return print_json({"root": folder, **listing})
    say(f"root {folder}")
    for kind, entries in listing.items():
        rows = ((f"  {entry['name']}", entry["summary"]) for entry in entries)
        print(f"{kind}\n{table((), rows)}".rstrip())
    return None


def show(
    name: Name,
    sets: Sets = None,
    gpus: Gpus = None,
    site: Site = None,
    root: Root = None,
    as_json: AsJson = False,
    replicas: Replicas = None,
) -> None:
    """Print the command line that a name stands for, ready to paste. It contacts nothing.

    Example: launch show D-kv6-async-pack --site dgx-spark
    """
    from launcher.api import preview

    description, findings = preview.show(api.source_of(name, sets, gpus, site, root, replicas=replicas))
    print_result(description, as_commands(description), as_json)
    if not as_json:
        say(*findings)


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
    from launcher.api import inspection

    found = inspection.explain(api.source_of(name, sets, gpus, site, root), key)
    if as_json:
        origins = {
            name: [{"file": "environment", "line": 0, "value": text}] for name, text in found.from_caller.items()
        }
        for each, entries in found.from_files.items():
            origins.setdefault(each, []).extend({"file": e.file, "line": e.line, "value": e.value} for e in entries)
        print_json(origins[found.key] if found.key else origins)
    else:
        for *earlier, last in found.from_files.values():
            if last.value is None:
                print(f"{last.key} is unset\n  from {last.where}")
            else:
                print(f"{last.key}={last.value}\n  from {last.where}, becomes {last.becomes}")
            for entry in {e.where: e for e in reversed(earlier) if e.where != last.where}.values():
                print(f"  {'adds to' if last.appends else 'overrides'} {entry.where}: {entry.value or ''}")
        for each, value in found.from_caller.items():
            print(f"{each}={value}\n  from the caller's environment")
    say(*(finding for finding in found.findings if finding.level == "error"))
    raise typer.Exit(ConfigError.code if found.findings.failed else 0)


def diff(
    a: Annotated[str, typer.Argument(help="A name or a run id.")],
    b: Annotated[
        str, typer.Argument(help="Another. Default: the first one's files, as they are now.", show_default=False)
    ] = "",
    site: Site = None,
    root: Root = None,
    as_json: AsJson = False,
) -> None:
    """Say what differs between two names or runs: settings, arguments, overlay and engine files, machine.

    With one name, it compares what runs with what the files say now.

    Example: launch diff D-kv6-async-process-nap-lazy D-kv6-async-pack
    """
    from launcher.api import inspection

    found = inspection.compare(a, b, root, site)
    print_result(found.differences, _differences_as_text(found.differences, found.a, found.b), as_json)
    say(*found.notes)


def _shown(value: object) -> str:
    text = "(absent)" if value is None else "(empty)" if value == "" else str(value)
    return text[:12] if re.fullmatch(r"[0-9a-f]{64}", text) else text


def _differences_as_text(differences: "list[Difference]", a: str, b: str) -> str:
    blocks = [f"a: {a}\nb: {b}"]
    for section, group in itertools.groupby(differences, lambda difference: difference.section):
        rows = [(f"  {entry.name}", f"{_shown(entry.a)} -> {_shown(entry.b)}") for entry in group]
        if len(rows) > _MOST_A_SECTION:
            rows[_MOST_A_SECTION:] = [(f"  and {len(rows) - _MOST_A_SECTION} more", "(--json lists them)")]
        blocks.append(f"{section}\n{table((), rows)}")
    return "\n".join(blocks) if differences else "No differences."


def print_findings(findings: dict[str, Findings], as_json: bool) -> None:
    if as_json:
        print_json([{"name": name, **finding._asdict()} for name, found in findings.items() for finding in found])
        return
    for name, found in findings.items():
        say(*found)
        errors = sum(finding.level == "error" for finding in found)
        counts = [
            f"{count} {kind}{'s' if count > 1 else ''}"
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
    from launcher.api import inspection

    findings = {}
    for name in wanted or inspection.configs_to_check(root, site):
        if deep:
            announce_deep_check(name)
        checked = api.check(name, deep=deep, set=sets, gpus=gpus, replicas=replicas, site=site, root=root)
        findings[name] = Findings(checked.findings)
    print_findings(findings, as_json)
    raise typer.Exit(ConfigError.code if any(found.failed for found in findings.values()) else 0)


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
    from launcher.api import inspection

    name = name or inspection.default_config(root)
    found = inspection.doctor(api.source_of(name, sets, gpus, site, root), deep, announce_deep_check)
    facts, fit, findings = found.facts, found.fit, found.findings
    if as_json:
        estimate = fit and vars(fit) | {"needed": fit.needed, "cache": fit.cache, "tokens": fit.tokens}
        print_json(
            {"name": name, **facts, "estimate": estimate, "findings": [finding._asdict() for finding in findings]}
        )
    else:
        print(table((), facts.items()), flush=True)
        print_findings({name: findings}, as_json=False)
    raise typer.Exit(found.code if findings.failed else 0)


def gpus(as_json: AsJson = False) -> None:
    """List this machine's GPUs, their free memory, and who holds them.

    Example: launch gpus
    """
    from launcher.api import inspection

    found, rows = inspection.cards(), []
    if as_json:
        return print_json([vars(card.gpu) | {"held_by": card.held_by} for card in found])
    for card in found:
        gpu = card.gpu
        memory = f"{units.gib(gpu.free or 0)} of {units.gib(gpu.total)}" if gpu.total else "unknown"
        memory += " (unified)" if gpu.unified else ""
        users = gpu.unusable or ", ".join(card.held_by or card.used_by) or "-"
        rows.append((gpu.index, gpu.name, memory, units.ranges(gpu.cpus), gpu.uuid, users))
    header = ("GPU", "NAME", "FREE", "CPUS", "UUID", "HELD BY")
    return print(table(header, rows) if found else "No NVIDIA GPU or driver on this machine.")
