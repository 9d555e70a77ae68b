"""Where a Plan came from and which bytes it ran on."""

import re
from contextlib import suppress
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
    from launcher.host import commands  # `status` loads this module, and is faster without that one.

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
