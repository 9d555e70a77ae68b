"""`launch export`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from launcher.cli import common
from launcher.cli.common import Alias, Gpus, Name, Root, Sets, Site
from launcher.cli.output import print_json, say
from launcher.config import names
from launcher.errors import ConfigError

if TYPE_CHECKING:
    from launcher.plan.compose import Composition


def export(
    target: Literal["systemd", "cron", "slurm", "shell", "alerts", "targets"],
    name: Name = "",
    sweep: Annotated[
        bool, typer.Option("--sweep", help="NAME is a sweep, although a config has that name too.")
    ] = False,
    sets: Sets = None,
    gpus: Gpus = None,
    site: Site = None,
    root: Root = None,
    alias: Alias = "",
) -> None:
    """Print a systemd unit, crontab lines, an sbatch script or a shell script for a set-up or a sweep.

    For Prometheus: `alerts` prints alerting rules, and `targets` the engines that run here, for file_sd_configs.

    Example: launch export systemd D-kv6-async-pack
    """
    if target in ("alerts", "targets"):
        _for_prometheus(target, name)
        return
    if not name:
        raise ConfigError(f"Name a set-up or a sweep: launch export {target} NAME. `launch list` shows them.")
    from launcher.cli.exports import TARGETS, Export
    from launcher.config.secrets import MASK
    from launcher.plan.compose import run_name
    from launcher.plan.model import CALLER

    source = common.source(name, root, site, sets, gpus, alias)
    folder = Path(source.root)
    if sweep := sweep or (name in names.files_in(folder / "configs/sweeps") and name not in names.configs(folder)):
        from launcher.sweep.spec import Spec

        spec = Spec.load(source)
        composition, name = common.for_reading(spec.arms[0].source), spec.path
    else:
        composition = common.for_reading(source)
        name = composition.plan.source.name
    plan = replace(composition.plan, name=run_name(alias or name))
    if any(text.endswith(f"={MASK}") for text in plan.source.sets):
        raise ConfigError("A secret given with --set would end up in the export. Put it in a file that the site uses.")
    if variable := _key_from_the_shell(composition):
        raise ConfigError(
            f"The API key comes from your shell ({variable}), so the export would start without it. "
            "Put it in a file that the site uses."
        )
    options = [name, "--root", source.root, *(("--site", source.site) if source.site else ())]
    options += [*(word for text in source.sets for word in ("--set", text)), *(("--name", alias) if alias else ())]
    print(TARGETS[target](Export(plan, options, sweep)), flush=True)
    say(*composition.findings)
    say(
        *(
            f"warning: {secret.key} comes from your shell, and is not exported."
            for secret in plan.secrets
            if secret.origin == CALLER
        )
    )


def _key_from_the_shell(composition: "Composition") -> str:
    from launcher.plan.model import CALLER

    plan, settings = composition.plan, composition.settings
    key = next((secret for secret in plan.secrets if secret.variable in ("API_KEY", plan.kind.api_key_variable)), None)
    if not key or key.origin == CALLER:
        return key.key if key else ""
    return ", ".join(sorted(settings.current[key.key].reads & settings.caller_reads.keys()))


def _for_prometheus(target: str, name: str) -> None:
    from importlib.resources import files

    from launcher.oncall import metrics, rows

    if target == "alerts":
        print(files("launcher.oncall").joinpath("alerts.yml").read_text(), end="")
        say(*["note: the rules hold for every name."] * bool(name))
    else:
        found, notes = rows.gather(name or None)
        print_json(metrics.scrape_targets(found))
        say(*(notes if name and not found else ()))
