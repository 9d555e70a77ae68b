"""`launch init`, `import`, `export`, `demo` and `overlay`."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer

from launcher import api
from launcher.api import monitoring
from launcher.cli.options import Alias, AnyRoot, AnySite, AsJson, Gpus, Name, Root, Sets, Site
from launcher.cli.output import print_json, print_result, say
from launcher.errors import ConfigError

_NEXT_STEPS = """\
Next, after `cd {folder}`:
  Serve a model    Fill in configs/sites/template.env, then: launch vllm --site template
  Bring a set-up   launch import start.sh > configs/mine.env, then: launch check mine && launch mine
  Try the demo     launch demo install && launch D-kv6-async-pack --site demo"""
demo = typer.Typer(
    no_args_is_help=True, help="Engines and a small model that need no GPU.\n\nExample: launch demo install"
)
overlay = typer.Typer(no_args_is_help=True, help="Pinned patches.\n\nExample: launch overlay verify inputs.lock.json")
LockFile = Annotated[Path, typer.Argument(metavar="LOCK", help="The lock file.")]
From = Annotated[
    list[str] | None,
    typer.Option(
        "--from", metavar="ROOT=DIR", help="repo (default: above the lock), donor, image (default: the site's engine)."
    ),
]


def init(folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Your new root.")] = Path()) -> None:
    """Copy the shipped configs, hooks and profiles into a folder of your own. Files that exist are kept.

    Example: launch init /srv/launch
    """
    from launcher.api import setup

    written, kept = setup.init(folder)
    print(f"Wrote {written} files to {folder.resolve()}, and kept {kept}.", flush=True)
    say(_NEXT_STEPS.format(folder=shlex.quote(str(folder.resolve()))))


def import_command(
    file: Annotated[
        str,
        typer.Argument(help="A script, command, env file, Compose file, unit, workload or other YAML; - for stdin."),
    ],
    base: Annotated[Path | None, typer.Option(help="An env file to source first, such as the old site file.")] = None,
    root: AnyRoot = None,
    site: AnySite = None,
    engine: Annotated[
        Literal["vllm", "sglang"] | None, typer.Option(help="The engine, where the file does not tell.")
    ] = None,
    service: Annotated[str, typer.Option(help="Which one, where the file starts several.", show_default=False)] = "",
    arguments: Annotated[list[str] | None, typer.Argument(help="For a script, after --.", show_default=False)] = None,
) -> None:
    """Print a plain config for a set-up in another form, and list what is left out. Nothing is started or written.

    Example: launch import compose.yaml --service llm > configs/llm.env
    """
    from launcher.api import setup

    text, account = setup.import_config(file, base, engine or "", service, tuple(arguments or ()))
    print(text, flush=True)
    say(*account)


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
    from launcher.api import exports

    if target == "alerts":
        print(exports.alert_rules(), end="")
        if name:
            say("note: the rules hold for every name.")
    elif target == "targets":
        print_json(monitoring.scrape_targets(name or None, say))
    elif name:
        print(exports.export(target, api.source_of(name, sets, gpus, site, root, alias), alias, sweep, say), flush=True)
    else:
        raise ConfigError(f"Name a set-up or a sweep: launch export {target} NAME. `launch list` shows them.")


@demo.command()
def install(
    engine: Annotated[Literal["vllm", "sglang"], typer.Option(help="SGLang is added on top of vLLM.")] = "vllm",
    pairs: Annotated[bool, typer.Option("--pd", help="Add what prefill with decode needs, for each engine.")] = False,
) -> None:
    """Install vLLM and a small model for the demo site, in an environment of their own. Safe to repeat.

    Example: launch demo install
    """
    from launcher.api import setup

    setup.install_demo(say, engine, pairs)


@overlay.command()
def verify(lock: LockFile, pairs: From = None, site: Site = None, root: Root = None, as_json: AsJson = False) -> None:
    """List every pin that is missing or has drifted, and check the donor's commit.

    Example: launch overlay verify inputs.lock.json --from repo=. --from donor=../donor
    """
    from launcher.api import setup

    result = setup.verify_overlay(lock, pairs, root, site)
    problems = result["problems"]
    print_result(result, "\n".join(problems) or f"All {result['pins']} pins hold.", as_json)
    raise typer.Exit(1 if problems else 0)


@overlay.command()
def build(
    lock: LockFile,
    pairs: From = None,
    out: Annotated[Path, typer.Option("--out", help="Gets MANIFEST.json and overlay/.")] = Path("overlay-build"),
    manifest: Annotated[Path | None, typer.Option(help="A manifest whose files are laid over the seed.")] = None,
    site: Site = None,
    root: Root = None,
    as_json: AsJson = False,
) -> None:
    """Verify a lock, apply its patches without fuzz, and write the tree with its manifest.

    Example: launch overlay build inputs.lock.json --from repo=. --out overlays/pack
    """
    from launcher.api import setup

    result = setup.build_overlay(lock, pairs, root, site, out, manifest)
    print_result(result, f"{result['files']} files in {out}, tree {result['tree_sha256']}", as_json)


@overlay.command("lock")
def lock_command(
    lock: LockFile,
    pairs: From = None,
    patches: Annotated[
        list[Path] | None, typer.Option("--patch", exists=True, dir_okay=False, help="Add a -p1 patch as a step.")
    ] = None,
    site: Site = None,
    root: Root = None,
) -> None:
    """Write or refresh a lock's pins from today's files.

    Example: launch overlay lock patches/fix.lock.json --patch patches/fix.patch
    """
    from launcher.api import setup

    changed = setup.lock_overlay(lock, pairs, root, site, patches)
    print("\n".join(f"pinned {name}" for name in changed) or "No pin has changed.")
