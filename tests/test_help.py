import re

import pytest
import typer
from harness import REPO

from launcher.cli.app import build
from launcher.plan import options


def commands(group):
    for command in group.commands.values():
        yield command
        yield from commands(command) if hasattr(command, "commands") else ()


@pytest.mark.parametrize("command", list(commands(typer.main.get_command(build()))), ids=lambda command: command.name)
def test_every_commands_help_has_an_example(command):
    assert re.search(rf"Example: launch .*\b{command.name}\b", command.help)


def test_every_setting_is_documented():
    docs = "".join(path.read_text() for path in REPO.glob("docs/*.md"))
    assert [
        key for key in options.KEYS if key not in docs and f"`{key.removeprefix('LAUNCH_HEALTH')}`" not in docs
    ] == []
