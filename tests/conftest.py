import os

import pytest
from harness import BASE, Machine

from launcher.config.names import Source, find_site
from launcher.plan.compose import compose


@pytest.fixture
def machine(tmp_path, request):
    with Machine(tmp_path, forks="private_network" not in request.fixturenames) as machine:
        yield machine


@pytest.fixture
def composed(machine, monkeypatch):
    """Compose in this process, on top of a minimal config, against the bundled catalogue."""
    for name in [name for name in os.environ if name != "PYTEST_CURRENT_TEST"]:
        monkeypatch.delenv(name)
    for name, value in machine.env.items():
        monkeypatch.setenv(name, value)

    def run(*lines, name="a", sets=(), to_run=True):
        if lines:
            machine.write("configs/a.env", "\n".join(["LAUNCH_USE=base", *lines, ""]))
        machine.write("configs/base.env", BASE + "LAUNCH_ENGINE_CMD=/bin/true\nPORT=8000\n")
        return compose(Source(name, str(machine.root), find_site(machine.root), tuple(sets)), to_run=to_run)

    return run
