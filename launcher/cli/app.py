"""The parser. Only the command that is asked for is built, since typer is slow to build them all."""

import importlib
import os
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from launcher import __version__
from launcher.cli.commands import COMMANDS

_COMPLETING = "_LAUNCH_COMPLETE"
_VALUED_OPTIONS = ("--root", "--site", "--set", "--gpus", "--name", "--replicas")
_HELP = ["--help", "-h"]
_OWN_OPTIONS = (*_HELP, "--version", "--install-completion", "--show-completion")


class Commands(TyperGroup):
    """Completes set-ups beside commands, since `launch NAME` is `launch up NAME`."""

    def shell_complete(self, ctx: Any, incomplete: str) -> Any:
        offered = super().shell_complete(ctx, incomplete)
        up = self.get_command(ctx, "up")
        return offered + (up.params[0].shell_complete(ctx, incomplete) if up and not incomplete.startswith("-") else [])


def _version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


def _top(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    """Run vLLM or SGLang on your own GPUs. `launch NAME` starts a set-up, and `launch list` shows the names.

    A set-up is a config with profiles. Its Plan is the exact commands that its files gave when they were read.
    A run is one Plan from its start to its stop. The door is HAProxy on your port.

    Example: launch D-kv6-async-pack
    """


def build(only: str | None = None) -> typer.Typer:
    app = typer.Typer(
        cls=Commands, callback=_top, no_args_is_help=True, pretty_exceptions_enable=False, add_completion=not only,
        context_settings={"help_option_names": _HELP},
    )  # fmt: skip
    for name, (module, panel) in COMMANDS.items():
        if only in (None, name):
            found = vars(importlib.import_module(f"launcher.cli.{module}"))
            command = found.get(f"{name}_command") or found[name]
            if isinstance(command, typer.Typer):
                app.add_typer(command, name=name, rich_help_panel=panel)
            else:
                app.command(name, rich_help_panel=panel)(command)
    return app


def _hide_types_of_switches(command: Any) -> None:
    """typer would print `<bool>` after each, as if it took a value."""
    for parameter in command.get_params(typer.Context(command, help_option_names=_HELP)):
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    for subcommand in getattr(command, "commands", {}).values():
        _hide_types_of_switches(subcommand)


def with_command_first(arguments: list[str]) -> list[str]:
    """`launch NAME` is `launch up NAME`, and `--root DIR` may come before the command."""
    if not arguments or arguments[0] in _OWN_OPTIONS:
        return arguments
    words = (
        at
        for at, word in enumerate(arguments)
        if word[:1] != "-" and (not at or arguments[at - 1] not in _VALUED_OPTIONS)
    )
    at = next(words, None)
    if at is not None and arguments[at] in COMMANDS:
        return [arguments[at], *arguments[:at], *arguments[at + 1 :]]
    return ["up", *arguments]


def run(arguments: list[str]) -> int:
    ordered = with_command_first(arguments)
    only = ordered[0] if ordered and ordered[0] in COMMANDS and _COMPLETING not in os.environ else None
    command = typer.main.get_command(build(only))
    if not ordered or set(_HELP) & set(ordered):
        _hide_types_of_switches(command)
    command(ordered, prog_name="launch")
    return 0
