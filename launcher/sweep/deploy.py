"""The command that serves what was measured."""

import shlex
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from launcher.config import names
from launcher.config.names import Source
from launcher.config.secrets import MASK
from launcher.errors import ConfigError


def command(source: Source, alias: str = "") -> str:
    """A secret is never stored, so the command takes it from the environment."""
    root, words = Path(source.root), ["launch", source.name, "--replace"]
    if alias:
        words += ["--name", alias]
    if source.site and source.site != str(root / "configs/site.env"):
        words += ["--site", source.site_name if Path(source.site).parent == root / "configs/sites" else source.site]
    if not _is_found_unasked(root):
        words += ["--root", source.root]
    return " ".join([shlex.join(words), *(f"--set {_quoted(text)}" for text in source.sets)])


def _is_found_unasked(root: Path) -> bool:
    with suppress(ConfigError):
        return names.find_root() == root
    return False


def _quoted(assignment: str) -> str:
    key, _, value = assignment.partition("=")
    return f'"{key}=${{{key}:?}}"' if value == MASK else shlex.quote(assignment)


def without(source: Source, profile: str) -> str:
    """Return no command where no name stands for that, as when a file brings the profile in with LAUNCH_USE."""
    with suppress(ConfigError):
        files = names.resolve(Path(source.root), source.name)
        kept = [file for file in files if file.stem != profile]
        name = "-".join(file.stem for file in kept)
        if kept and kept != files and names.resolve(Path(source.root), name) == kept:
            return command(replace(source, name=name))
    return ""
