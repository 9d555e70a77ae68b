"""Keeps released names importable from where they were. The table, `released.py`, loads only when one is asked for."""

import importlib
import sys
from collections.abc import Sequence
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any


def _table() -> dict[str, dict[str, Any]]:
    moved: dict[str, dict[str, Any]] = importlib.import_module("launcher.released").MOVED
    return moved


def _forward(module: str, name: str) -> Any:
    if name == "__all__" and module in _table() and not hasattr(sys.modules[module], "__file__"):
        return list(_table()[module])
    target = None if name.startswith("_") else _table().get(module, {}).get(name)
    if target is None:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    if not isinstance(target, str):
        return target
    where, _, renamed = target.partition(":")
    return getattr(importlib.import_module(f"launcher.{where}"), renamed or name)


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        if self.path:
            super().exec_module(module)
        vars(module)["__getattr__"] = partial(_forward, self.name)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if not name.startswith("launcher."):
            return None
        if not (spec := PathFinder.find_spec(name, path)):
            return ModuleSpec(name, _Loader(name, "")) if name in _table() else None
        if spec.origin and spec.origin.endswith(".py") and not spec.submodule_search_locations:
            spec.loader = _Loader(name, spec.origin)
        return spec


def install() -> None:
    sys.meta_path.insert(0, _Finder())
