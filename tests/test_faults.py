import sys
from collections import Counter

import faults
import pytest
from harness import free_port

from launcher.host import nodes


@pytest.mark.parametrize("number", faults.SIGNALS, ids=lambda number: number.name)
@pytest.mark.parametrize("victim", faults.VICTIMS)
@pytest.mark.parametrize("state", faults.STATES)
def test_each_fault_in_each_state(machine, state, victim, number):
    faults.bring_to(machine, state)
    faults.strike(machine, victim, number)
    faults.recover(machine, state)
    assert machine.status()["state"] == "stopped"


@pytest.mark.parametrize("seed", range(6))
def test_random_fault_cycles(machine, seed):
    faults.random_cycle(machine, seed)
    assert machine.status()["state"] == "stopped"


@pytest.mark.parametrize("names", [1, 20])
def test_twenty_launches_at_once_for_one_port(machine, names):
    machine.config("a", f"PORT={free_port()}", "LAUNCH_HEALTH_TIMEOUT=60")
    launches = [machine.begin("a", "--name", f"n{number % names}") for number in range(20)]
    codes = Counter(launch.communicate() and launch.returncode for launch in launches)
    assert codes == ({0: 20} if names == 1 else {0: 1, 75: 19})
    assert len(machine.json("runs")) == 1


def test_a_stop_that_overtakes_its_start_on_a_node_leaves_no_orphan(machine):
    agent = {"command": (sys.executable, "-m", "launcher.operate.agent")}
    machine.launch(stdin=nodes.request("stop", part_id="part", now=True), **agent)
    late = machine.launch(stdin=nodes.request("run", part_id="part", is_new=True), **agent)
    assert "stopped before it began" in late.stdout
