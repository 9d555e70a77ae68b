"""A set of files to lay over an engine, read from `source=target` pairs and manifests."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from launcher.config.envfile import read_text
from launcher.errors import ConfigError
from launcher.storage import Json, digest

MAX_BYTES = 2**30


def safe_path(path: Any, where: object) -> str:
    if not isinstance(path, str) or not (pure := PurePosixPath(path)).parts or "\0" in path:
        raise ConfigError(f"{where}: {path!r} is not a path.")
    if pure.is_absolute() or ".." in pure.parts:
        raise ConfigError(f"{where}: the path {path} leaves its root.")
    return str(pure)


def read_inside(root: Path, path: str) -> bytes | None:
    """Return None where there is no such file. A link that leads out of the root is refused."""
    file = (root / safe_path(path, root)).resolve()
    if not file.is_relative_to(root.resolve()):
        raise ConfigError(f"{root}: the path {path} leaves its root through a link.")
    return file.read_bytes() if file.is_file() else None


def read_document(path: Path) -> Json:
    try:
        document = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}:{error.lineno}: not JSON: {error.msg}.") from None
    if not isinstance(document, dict):
        raise ConfigError(f"{path}: expected a JSON object.")
    return document


def target_of(path: str, where: object, base: str = "") -> str:
    """Return the path from the engine's package folder, where it lies in one.

    Other absolute paths suit containers only.
    """
    inside = re.sub(r"^/.*?/(?:site|dist)-packages/", "", path.removeprefix(f"{base}/") if base else path)
    return ("/" if inside.startswith("/") else "") + safe_path(inside.lstrip("/"), where)


def drifted(pins: Mapping[str, str | None], files: Mapping[str, bytes]) -> list[str]:
    """Return one line for each pin that does not hold. A pin of None means that the file must not exist."""
    lines = []
    for name, pin in pins.items():
        found = digest(files[name]) if name in files else None
        if found != pin:
            change = f"has drifted: pinned {pin[:12]}, found {found[:12]}" if pin and found else ""
            lines.append(f"{name} {change or ('is missing' if pin else 'exists, but must not')}")
    return lines


@dataclass
class Tree:
    """An overlay's files in memory, before they are staged."""

    files: dict[str, bytes] = field(default_factory=dict)
    bases: dict[str, str | None] = field(default_factory=dict)  # These pin the engine's own files.
    origins: dict[str, str] = field(default_factory=dict)

    @property
    def hashes(self) -> dict[str, str]:
        return {target: digest(content) for target, content in sorted(self.files.items())}

    def add(self, target: str, content: bytes, origin: str) -> None:
        clashes = [other for other in (target, *map(str, PurePosixPath(target).parents)) if other in self.files]
        if clashes and self.origins[clashes[0]] != origin:
            raise ConfigError(f"Two overlays have the target {clashes[0]}: {self.origins[clashes[0]]} and {origin}.")
        self.files[target], self.origins[target] = content, origin

    def add_pair(self, source: Path, target: str) -> None:
        if not source.exists():
            raise ConfigError(f"The overlay {source} does not exist.")
        below = [path for path in sorted(source.rglob("*")) if "__pycache__" not in path.parts]
        files = [path for path in (source, *below) if path.is_file()]
        if not files or sum(path.stat().st_size for path in files) > MAX_BYTES:
            raise ConfigError(f"The overlay {source} is empty, or larger than the limit of 1 GiB.")
        for path in files:
            self.add(str(PurePosixPath(target, path.relative_to(source))), path.read_bytes(), str(path))

    def add_manifest(self, manifest: Path, base: str = "") -> None:
        entries = read_document(manifest).get("files")
        needed = {"path", "base_sha256", "overlay_sha256"}
        if not isinstance(entries, list) or not all(isinstance(e, dict) and needed <= set(e) for e in entries):
            raise ConfigError(f"{manifest}: expected `files`, a list with {', '.join(sorted(needed))} in each.")
        pins = {safe_path(entry["path"], manifest): str(entry["overlay_sha256"]) for entry in entries}
        contents = {path: read_inside(manifest.parent / "overlay", path) for path in pins}
        files = {path: content for path, content in contents.items() if content is not None}
        if problems := drifted(pins, files):
            raise ConfigError(f"{manifest}: " + "; ".join(f"overlay/{problem}" for problem in problems) + ".")
        for entry, path in ((entry, safe_path(entry["path"], manifest)) for entry in entries):
            target = target_of(str(entry.get("container_path") or path), manifest, base)
            self.add(target, files[path], str(manifest.parent / "overlay" / path))
            self.bases[target] = entry["base_sha256"] and str(entry["base_sha256"])
