"""`launch init`."""

import shlex
import shutil
from pathlib import Path
from typing import Annotated

import typer

from launcher.cli.output import say
from launcher.config import names

_DEFAULT_SITE = Path("configs/site.env")
_OWN_SITE = """\
# The site in use when none is named. Every set-up gets what you put here, such as: LAUNCH_USE=sites/template
"""
_NEXT_STEPS = """\
Next, after `cd {folder}`:
  Serve a model    Fill in configs/sites/template.env, then: launch vllm --site template
  Bring a set-up   launch import start.sh > configs/mine.env, then: launch check mine && launch mine
  Try the demo     launch demo install && launch D-kv6-async-pack --site demo"""


def init(folder: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path()) -> None:
    """Copy the shipped configs, hooks and profiles into a folder of your own. Files that exist are kept.

    Example: launch init /srv/launch
    """
    shipped = [
        path.relative_to(names.SHIPPED)
        for part in ("configs", "profiles")
        for path in (names.SHIPPED / part).rglob("*")
        if path.suffix == ".env" or (path.parent.name == "hooks" and path.is_file())
    ]
    missing = [path for path in shipped if not (folder / path).exists()]
    for path in missing:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        if path == _DEFAULT_SITE:
            (folder / path).write_text(_OWN_SITE)
        else:
            shutil.copyfile(names.SHIPPED / path, folder / path)
        if path.suffix != ".env":
            (folder / path).chmod(0o755)
    print(f"Wrote {len(missing)} files to {folder.resolve()}, and kept {len(shipped) - len(missing)}.")
    say(_NEXT_STEPS.format(folder=shlex.quote(str(folder.resolve()))))
