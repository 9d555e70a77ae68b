"""Where a Plan came from and which bytes it ran on."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

from launcher import storage
from launcher.config import secrets
from launcher.storage import Json

if TYPE_CHECKING:
    from launcher.engines.installation import Installation
    from launcher.plan.compose import Composition

OF_THE_FILES = ("layers", "settings", "git", "warnings")


def of_files(composition: "Composition") -> Json:
    settings, hidden = composition.settings, secrets.parts(composition.variables.secret_values)
    layers = [
        {"path": layer.path, "sha256": layer.sha256, "text": secrets.redact(layer.text, hidden)}
        for layer in settings.redacted_layers()
    ]
    values = {key: {"value": settings.shown(entry), "where": entry.where} for key, entry in settings.current.items()}
    warnings = list(map(str, composition.findings))
    return {"layers": layers, "settings": values, "git": _git(settings.root), "warnings": warnings}


def of_engine(installation: "Installation") -> Json:
    identity = {"name": installation.engine, "version": installation.version, "fingerprint": installation.fingerprint}
    return identity | {"edited": list(installation.edited)}


def _git(root: Path) -> Json | None:
    if not any((folder / ".git").exists() for folder in (root, *root.parents)):
        return None
    from launcher.host import commands  # `status` loads this module, and does without

    status = ["git", "--no-optional-locks", "-C", str(root), "status", "--porcelain=v2", "--branch", "."]
    lines = commands.run(status, timeout=5).stdout
    commit = re.search(r"^# branch\.oid (\w+)", lines, re.MULTILINE)
    return {"commit": commit[1], "dirty": bool(re.search(r"^[^#]", lines, re.MULTILINE))} if commit else None


def changed_layers(record: Json) -> list[str]:
    def today(path: str) -> str | None:
        with suppress(OSError):
            return storage.digest(Path(path).read_bytes())
        return None

    return [layer["path"] for layer in record.get("layers", ()) if today(layer["path"]) != layer["sha256"]]


def model_revision(model: str, argv: tuple[str, ...], environ: Mapping[str, str]) -> str | None:
    """The hub's commit, or for a folder a hash of its files' names, sizes and dates."""
    with suppress(OSError):
        if os.path.isdir(model):
            files = sorted((entry.name, entry.stat().st_size, entry.stat().st_mtime_ns) for entry in os.scandir(model))
            return f"files:{storage.digest(files)[:16]}"
        return _snapshot(model, argv, environ).name
    return None


def model_folder(model: str, argv: tuple[str, ...], environ: Mapping[str, str]) -> Path | None:
    with suppress(OSError):
        return Path(model) if os.path.exists(model) else _snapshot(model, argv, environ)
    return None


def _snapshot(model: str, argv: tuple[str, ...], environ: Mapping[str, str]) -> Path:
    options = dict(pairwise(argv))
    home = environ.get("HF_HOME") or Path(environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = Path(options.get("--download-dir") or environ.get("HF_HUB_CACHE") or Path(home, "hub")).expanduser()
    repository, revision = cache / f"models--{model.replace('/', '--')}", options.get("--revision", "main")
    if not re.fullmatch(r"[0-9a-f]{40}", revision):
        revision = (repository / "refs" / revision).read_text().strip()
    return repository / "snapshots" / revision
