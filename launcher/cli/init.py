"""`launch init`."""

import shutil
from pathlib import Path
from typing import Annotated

import typer

from launcher.cli.output import say
from launcher.config import names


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
        shutil.copyfile(names.SHIPPED / path, folder / path)
        if path.suffix != ".env":
            (folder / path).chmod(0o755)
    print(f"Wrote {len(missing)} files to {folder.resolve()}, and kept {len(shipped) - len(missing)}.")
    say("For your own vLLM, fill in configs/sites/template.env there, then: launch vllm --site template")
