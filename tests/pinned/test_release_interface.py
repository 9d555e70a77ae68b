"""What the release 0.1.0 offered is still there. More may be added."""

import functools
import importlib
import json

import pytest
import release_tours
from record_release import RECORDED
from release_interface import command_options, fields_of, refused_call


def recorded(name):
    return json.loads((RECORDED / f"{name}.json").read_text())


def broken(module, name, signature):
    try:
        thing = functools.reduce(getattr, name.split("."), importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        is_a_field_now = not signature and name.rpartition(".")[2] in fields_of(getattr(error, "obj", None))
        return "" if is_a_field_now else str(error)
    return refused_call(signature, thing) if signature else ""


@pytest.mark.parametrize(("module", "names"), recorded("names").items(), ids=recorded("names"))
def test_every_public_name_imports_and_takes_the_same_calls(module, names):
    assert {name: why for name, signature in names.items() if (why := broken(module, name, signature))} == {}


@pytest.mark.parametrize(
    ("now", "is_refused"),
    [
        (lambda a, b=1, c=2: None, False),
        (lambda *given, **named: None, False),
        (lambda a: None, True),
        (lambda a, b: None, True),
        (lambda a, c=2, b=1: None, True),
        (lambda a, *, b=1: None, True),
        (lambda a, b=1, /: None, True),
        (lambda a, b=1, *, c: None, True),
    ],
)
def test_a_changed_signature_is_noticed(now, is_refused):
    assert bool(refused_call("(a, b=...)", now)) == is_refused


def test_every_command_takes_the_same_options():
    now = command_options()
    for command, options in recorded("options").items():
        for option, traits in options.items():
            assert set(traits) <= set(now[command].get(option, ())), f"{command} {option}"
        added = [traits for option, traits in now[command].items() if option not in options]
        assert all("optional" in traits for traits in added), f"{command} requires more"


@pytest.mark.timeout(600)
@pytest.mark.parametrize("tour", release_tours.TOURS)
def test_exit_codes_and_json_are_as_released(machine, tour):
    now, differences = release_tours.take(tour, machine), []
    for line, then in recorded(tour).items():
        if now[line]["exit"] != then["exit"]:
            differences.append(f"{line}: exit {now[line]['exit']}, was {then['exit']}")
        for path, types in then.get("json", {}).items():
            found = now[line]["json"].get(path)
            if found is None or not set(types.split()) <= set(found.split()):
                differences.append(f"{line}: {path} is {'gone' if found is None else found or 'null'}, was {types}")
    assert not differences, "\n".join(differences)
