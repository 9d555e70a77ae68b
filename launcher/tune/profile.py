"""Saving proven settings as a profile, and the command that deploys them."""

import os
import re
import shlex
import textwrap
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from launcher.config import names
from launcher.config.names import Source
from launcher.errors import ConfigError, LaunchError
from launcher.plan.compose import compose, run_name
from launcher.sweep import deploy

_NAME = re.compile(r"\w[\w.+-]{0,59}", re.ASCII)


def path_for(root: str, profile: str, own: str = "") -> Path:
    """Raises unless it can be written. `own` is the file that the tuning which is resumed has written."""
    if not _NAME.fullmatch(profile := profile.removesuffix(".env")):
        raise ConfigError(f"--save takes a profile's name, such as tuned, and not {profile[:80]!r}.")
    if Path(root) == names.SHIPPED and names.SHIPPED.name == "shipped":
        raise ConfigError("A profile cannot be saved among the packaged files. `launch init` makes a root of your own.")
    path = Path(root, "profiles", f"{profile}.env")
    if str(path) == own:
        return path
    if os.path.lexists(path):
        raise ConfigError(f"{path} exists, and is never overwritten. Name another with --save.")
    if not os.access(folder := path.parent if path.parent.exists() else root, os.W_OK):
        raise ConfigError(f"{folder} cannot be written, so the profile could not be saved.")
    return path


def write(path: Path, settings: dict[str, str], evidence: list[str]) -> None:
    comments = [f"# {line}" for paragraph in evidence for line in textwrap.wrap(paragraph, 116)]
    assignments = [f"{key}={shlex.quote(value)}" for key, value in settings.items()]
    try:
        path.parent.mkdir(exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            print(*comments, *assignments, sep="\n", file=file)
    except OSError as error:
        raise LaunchError(f"{path}: {error.strerror}. The result is kept: add --resume, with another --save.") from None


def command(name: str, source: Source, profile: str, settings: dict[str, str]) -> str:
    """Use the profile where that gives just the Plan that was measured, and --set otherwise.

    It may not: a file's path takes no profile, and a config may compute one key from another.
    """
    kept = tuple(text for text in source.sets if re.split(r"\+?=", text)[0] not in settings)
    measured = compose(replace(source, sets=(*kept, *(f"{key}={value}" for key, value in settings.items()))), name).plan
    alias = "" if name == run_name(source.name) else name
    with suppress(ConfigError):
        saved = compose(replace(source, name=f"{source.name}-{profile}", sets=kept), name)
        if not saved.findings.failed and saved.plan.identity() == measured.identity():
            return deploy.command(saved.plan.source, alias)
    return deploy.command(measured.source, alias)
