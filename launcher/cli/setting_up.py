"""init, import, export and demo."""

import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import typer

from launcher.cli import common
from launcher.cli.common import Alias, AnyRoot, AnySite, Gpus, Name, Root, Sets, Site
from launcher.cli.output import say
from launcher.config import names
from launcher.errors import ConfigError

demo = typer.Typer(no_args_is_help=True, help="The bundled engine.\n\nExample: launch demo install")


def init(folder: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path()) -> None:
    """Copy the shipped configs and profiles into a folder of your own. Files that exist are kept.

    Example: launch init /srv/launch
    """
    shipped = [
        path.relative_to(names.SHIPPED)
        for part in ("configs", "profiles")
        for path in (names.SHIPPED / part).rglob("*.env")
    ]
    missing = [path for path in shipped if not (folder / path).exists()]
    for path in missing:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(names.SHIPPED / path, folder / path)
    print(f"Wrote {len(missing)} files to {folder.resolve()}, and kept {len(shipped) - len(missing)}.")
    say("For your own vLLM, fill in configs/sites/template.env there, then: launch vllm --site template")


def import_command(
    file: Annotated[
        str, typer.Argument(help="An env file, a file with a `vllm serve` command (- for stdin), or YAML.")
    ],
    base: Annotated[Path | None, typer.Option(help="An env file to source first, such as the old site file.")] = None,
    root: AnyRoot = None,
    site: AnySite = None,
) -> None:
    """Print a plain config for a file in another format. An env file is evaluated by bash, so its commands RUN.

    Example: launch import old/exp-12.env --base old/site.env > configs/exp-12.env
    """
    from launcher.config.envfile import decode_text, read_bytes
    from launcher.plan import importer, shell_import

    label = "stdin" if file == "-" else file
    text = decode_text(read_bytes(Path("/dev/stdin" if file == "-" else file)), label)
    statements = re.sub(r"(?m)^\s*#.*", "", text)
    if file.endswith((".yaml", ".yml")) or re.match(r"\s*(---\s*\n\s*)?[a-z][\w-]*:\s", statements):
        result = importer.from_yaml(text, label)
    elif file == "-" or importer.looks_like_a_command(statements):
        result = importer.from_command_line(text)
    else:
        result = shell_import.from_shell(Path(file), base)
    print(result.text(Path(label).name))
    sys.stdout.flush()
    say(*(f"not carried over: {line}" for line in result.left_out))


def export(
    target: Literal["systemd", "cron", "slurm", "shell"],
    name: Name,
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

    Example: launch export systemd D-kv6-async-pack
    """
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


@demo.command()
def install() -> None:
    """Install vLLM and a small model for the demo site, in an environment of their own. Safe to repeat.

    Example: launch demo install
    """
    from launcher.demo.install import install
    from launcher.plan.machine import demo_dir, free_disk

    install(demo_dir().absolute(), free_disk(demo_dir().absolute()), say)
