"""The commands, options, exit codes and JSON of the releases are still there. More may be added."""

import json

import pytest
import release_tours
from record_release import RECORDED
from release_interface import command_options


def recorded(name):
    return json.loads((RECORDED / f"{name}.json").read_text())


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
