"""Paths in settings are made absolute once, so that cron and a restart find what the operator found."""

import os
import shutil
import sys
from pathlib import Path

from launcher.config.settings import COMMAND_LINE, Settings
from launcher.plan import options


def locate(settings: Settings, key: str, path: str) -> Path:
    """From the root, or from beside the file that names it; for --set, first from the current folder."""
    entry = settings.current.get(key)
    typed = entry is None or entry.file == COMMAND_LINE
    folders = [Path.cwd(), settings.root] if typed or not entry else [settings.root, Path(entry.file).parent]
    candidates = [Path(os.path.abspath(folder / os.path.expanduser(path))) for folder in folders]
    return next(filter(os.path.exists, candidates), candidates[0])


def locate_command(
    settings: Settings, key: str, env: dict[str, str], is_local: bool, default: str = ""
) -> tuple[str, ...]:
    whole = settings.get(key)
    is_one_path = "/" in whole and os.path.isfile(locate(settings, key, whole))
    first, *rest = (whole,) if is_one_path else settings.parse(key, options.command, (), as_words=True) or (default,)
    if is_local and "${" not in first:
        search = os.pathsep.join(
            (env.get("PATH") or os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable))
        )
        found = str(locate(settings, key, first)) if "/" in first else shutil.which(first, path=search)
        first = os.path.abspath(found) if found else first
    return (first, *rest)
