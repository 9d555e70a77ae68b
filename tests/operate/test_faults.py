import itertools
import sys
from collections import Counter

import faults
import pytest
from forked import Command
from harness import Machine, free_port, until
from scene import staged

from launcher.host import ssh


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


@pytest.fixture
def bare(tmp_path):
    """A machine whose scene makes the last checks, since a killed command may leave half a run's folder."""
    return Machine(tmp_path, forks=True)


@pytest.mark.parametrize("number", faults.SIGNALS, ids=lambda number: number.name)
@pytest.mark.parametrize("victim", faults.VICTIMS)
@pytest.mark.parametrize("state", [state if state == "ready" else slow(state) for state in faults.STATES])
def test_each_signal_in_each_state(bare, state, victim, number):
    with staged(bare) as scene:
        faults.signalled(scene, state, {victim: number})


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("kind", faults.OPERATIONS)
def test_a_command_killed_before_each_of_its_side_effects(tmp_path, kind):
    for fatal in itertools.count(1):
        with staged(Machine(tmp_path / str(fatal), forks=True)) as scene:
            command = faults.killed(scene, kind, fatal)
        if not command.was_killed:
            break
    assert fatal > 3


@pytest.mark.parametrize(("first", "second"), list(zip(itertools.cycle(faults.CANDIDATES), faults.CROSSINGS)))
def test_crossed_operations(bare, first, second):
    with staged(bare) as scene:
        faults.crossed(scene, first, second, kills_first=first.startswith("bad"))


@pytest.mark.parametrize(("file", "damage"), list(zip(faults.FILES, itertools.cycle(faults.DAMAGES))))
def test_a_damaged_file_of_a_run_whose_supervisor_is_dead(bare, file, damage):
    with staged(bare) as scene:
        faults.damaged(scene, file, damage, kills_supervisor=True)


@pytest.mark.parametrize(("kind", "disturbance"), [("reload", "adopted"), ("replace", "orphaned")])
def test_a_probation_survives_its_supervisor(bare, kind, disturbance):
    with staged(bare) as scene:
        faults.on_probation(scene, kind, disturbance)


@pytest.mark.parametrize(("word", "complaint"), [("bad", "two engines had one port"), ("stray", "left processes")])
def test_the_scene_notices_an_engine_too_many(bare, word, complaint):
    with pytest.raises(AssertionError, match=complaint), staged(bare) as scene:
        scene.config("a", "prod")
        scene.launch("a")
        scene.gate("stray").touch()
        bare.begin("serve", command=[bare.root / "engine"], env={"FAKE_PORT": str(scene.port), "FAKE_WORD": word})
        until(lambda: scene.loading(word))


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 6))])
def test_random_fault_cycles(bare, seed):
    assert "is served" in faults.random_cycle(bare, seed)


@pytest.mark.parametrize("names", [1, 20])
def test_twenty_launches_at_once_for_one_port(machine, names):
    machine.config("a", f"PORT={free_port()}", "LAUNCH_HEALTH_TIMEOUT=60")
    launches = [Command(machine, "a", "--name", f"n{number % names}") for number in range(20)]
    codes = Counter(launch.wait().code for launch in launches)
    assert codes == ({0: 20} if names == 1 else {0: 1, 75: 19})
    assert len(machine.json("runs")) == 1


def test_a_stop_that_overtakes_its_start_on_a_node_leaves_no_orphan(machine):
    agent = {"command": (sys.executable, "-m", "launcher.operate.agent")}
    machine.launch(stdin=ssh.request("stop", part_id="part", now=True), **agent)
    late = machine.launch(stdin=ssh.request("run", part_id="part", is_new=True), **agent)
    assert "stopped before it began" in late.stdout
