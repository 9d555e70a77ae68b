"""Whether what this process has imported is still what is installed."""

from __future__ import annotations

import os
import sys
from contextlib import suppress


def _packages(folders: list[str]) -> list[str]:
    listed = (name for folder in folders if os.path.isdir(folder) for name in os.listdir(folder))
    return sorted(name for name in listed if name.endswith(("-info", ".pth")))


def _state(path: str) -> tuple[int, ...]:
    with suppress(OSError):
        found = os.stat(path)
        return found.st_mtime_ns, found.st_size
    return ()


class Freshness:
    def __init__(self) -> None:
        self._folders = list(sys.path)
        self._packages = _packages(self._folders)
        self._files: dict[str, tuple[int, ...]] = {}

    def note_imports(self) -> None:
        modules = (module for module in list(sys.modules.values()) if isinstance(module, type(sys)))
        paths = (object.__getattribute__(module, "__dict__").get("__file__") for module in modules)  # Some are lazy.
        self._files = {path: _state(path) for path in paths if isinstance(path, str)}

    def change(self) -> str:
        if _packages(self._folders) != self._packages:
            return "the installed packages have changed"
        return next((f"{path} has changed" for path, was in self._files.items() if _state(path) != was), "")
