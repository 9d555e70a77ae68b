"""What programs and scripts can name: the package's public functions and classes, and the commands' options."""

import enum
import importlib
import inspect
import pkgutil
from inspect import Parameter

import typer

import launcher

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
COLLECTING = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def signature_text(thing):
    """Without annotations, and with `...` for any default. None for what is read, not called."""
    try:
        parameters = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return None
    bare = [p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else ...) for p in parameters]
    return str(inspect.Signature(bare)).replace("=Ellipsis", "=...")


def public_names():
    found = {}
    for entry in pkgutil.walk_packages(launcher.__path__, "launcher."):
        if entry.name.endswith("__main__"):
            continue
        for name, thing in vars(importlib.import_module(entry.name)).items():
            if name[0] != "_" and callable(thing) and getattr(thing, "__module__", "") == entry.name:
                found.setdefault(entry.name, {}).update(_described(name, thing))
    return found


def _described(name, thing):
    if not inspect.isclass(thing):
        return {name: signature_text(thing)}
    members = [member for member in vars(thing) if member[0] != "_" and member not in fields_of(thing)]
    own = {name: None if issubclass(thing, enum.Enum) else signature_text(thing)}
    return own | {f"{name}.{member}": signature_text(getattr(thing, member)) for member in members}


def fields_of(kind):
    return {*getattr(kind, "__dataclass_fields__", ()), *getattr(kind, "_fields", ())}


def refused_call(released, thing):
    """Why some call that the released signature took would now fail or mean something else; or nothing."""
    old = list(inspect.signature(eval(f"lambda {released[1:-1]}: None")).parameters.values())
    new = inspect.signature(thing)
    in_order = [p.name for p in old if p.kind in POSITIONAL]
    now_in_order = [p.name for p in new.parameters.values() if p.kind in POSITIONAL]
    if any(then != now for then, now in zip(in_order, now_in_order, strict=False)):
        return f"its positional parameters are now {now_in_order}"
    if lost := {p.kind for p in old if p.kind in COLLECTING} - {p.kind for p in new.parameters.values()}:
        return f"it no longer takes {lost.pop().description} arguments"
    named = [p for p in old if p.kind not in COLLECTING]
    for given in (named, [p for p in named if p.default is p.empty]):
        for by_position in (POSITIONAL, (Parameter.POSITIONAL_ONLY,)):
            try:
                positions = [None for p in given if p.kind in by_position]
                new.bind(*positions, **{p.name: None for p in given if p.kind not in by_position})
            except TypeError as error:
                return str(error)
    return ""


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
