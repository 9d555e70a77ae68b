"""`launch explain`."""

import shlex
from typing import TYPE_CHECKING, Annotated

import typer

from launcher.cli import common
from launcher.cli.common import AsJson, Gpus, Name, Root, Sets, Site
from launcher.cli.output import print_json, say
from launcher.errors import ConfigError, did_you_mean

if TYPE_CHECKING:
    from launcher.config.settings import Assignment
    from launcher.plan.compose import Composition
    from launcher.storage import Json


def _became(composition: "Composition", key: str) -> str:
    if flag := composition.arguments.flag_of.get(key):
        given = composition.arguments.keyed.get(flag)
        if given and given.flag.key in composition.variables.secret_values:
            return f"--{flag}, in a config file in memory"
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
    from launcher.plan.model import CALLER

    composition = compose(common.source(name, root, site, sets, gpus), to_run=False)
    settings, plan, flag_of = composition.settings, composition.plan, composition.arguments.flag_of
    history: dict[str, list[Assignment]] = {}
    for entry in settings.history:
        history.setdefault(entry.key, []).append(entry)
    callers = plan.inherited | {secret.key: MASK for secret in plan.secrets if secret.origin == CALLER}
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
