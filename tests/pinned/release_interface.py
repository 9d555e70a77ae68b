"""The options of every command, as scripts can name them."""

import typer


def command_options():
    """For each command, every spelling of each option, and each argument by its position."""
    from launcher.cli.app import build

    return dict(_options_of("launch", typer.main.get_command(build())))


def _options_of(path, command):
    found = {}
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    for parameter in command.params:
        traits = ["switch" if getattr(parameter, "is_flag", False) else "value"]
        traits += ["optional"] * (not parameter.required) + ["repeats"] * (parameter.multiple or parameter.nargs < 0)
        if parameter in arguments:
            found[f"argument {arguments.index(parameter) + 1}"] = traits
        else:
            found |= dict.fromkeys([*parameter.opts, *parameter.secondary_opts], traits)
    yield path, found
    for name, inner in getattr(command, "commands", {}).items():
        yield from _options_of(f"{path} {name}", inner)
