"""The functions and classes of version 0.1 that have moved or been replaced. Nothing in the launcher uses these."""

from typing import Any


def _commands(names: str) -> dict[str, Any]:
    return {name: f"cli.{name}" for name in names.split()}


def _from(module: str, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), module)


# Old module: old name: "new.module", "new.module:new_name", or an adapter.
MOVED: dict[str, dict[str, Any]] = {
    "launcher.cli.checking": _commands("check doctor gpus"),
    "launcher.cli.looking_back": {"runs_command": "cli.runs"},
    "launcher.cli.measuring": _commands("sweep report"),
    "launcher.cli.operating": _commands("status logs stop restart ensure rollback hold release"),
    "launcher.cli.overlaying": _from("cli.overlay", "overlay verify build lock_command"),
    "launcher.cli.setting_up": _commands("init export demo") | {"import_command": "cli.import_", "install": "cli.demo"},
    "launcher.cli.starting": _commands("up replay"),
    "launcher.cli.status": _from("cli.status_view", "answer_quickly gather show text prometheus watch"),
    "launcher.cli.understanding": _commands("show explain diff") | {"list_command": "cli.list_"},
}
