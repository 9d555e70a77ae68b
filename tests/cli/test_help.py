import re
import shlex

import pytest
import typer

from launcher.cli.app import build


def commands(group):
    for command in getattr(group, "commands", {}).values():
        yield command
        yield from commands(command)


@pytest.mark.parametrize("command", list(commands(typer.main.get_command(build()))), ids=lambda command: command.name)
def test_every_commands_help_has_an_example(command):
    example = shlex.split(re.search(r"Example: launch (.*)", command.help)[1])
    assert command.name in example[:2]
    known = {option for one in (command, *commands(command)) for param in one.params for option in param.opts}
    assert {word for word in example if word.startswith("-") and word != "-"} <= known


def test_help_shows_no_type_after_a_switch(machine):
    assert "<bool>" not in machine.launch("stop", "--help").stdout
