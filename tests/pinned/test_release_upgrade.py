"""Upgrading from the release 0.1.0: under a live run, and over the state that it left at a power cut."""

import re
import shutil
import subprocess
import sys

import pytest
import release_program
from harness import PROXY, REPO, free_port, is_alive
from record_release import RECORDED, neutral_paths

from launcher import __version__

RELEASE = "39aafdf"


@pytest.fixture
def upgrade(machine):
    """Installs the release ahead of this checkout. Calling it swaps the files in place, as pip would."""
    archive = subprocess.run(["git", "-C", REPO, "archive", RELEASE, "launcher"], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout's history lacks the release, {RELEASE}")
    (packages := machine.folder / "packages").mkdir()
    subprocess.run(["tar", "-x", "-C", packages], input=archive.stdout, check=True)
    machine.env["PYTHONPATH"] = ":".join(filter(None, (str(packages), machine.env.get("PYTHONPATH"))))

    def swap():
        (packages / "launcher").rename(machine.folder / "uninstalled")
        (packages / "launcher").symlink_to(REPO / "launcher")

    machine.config("a", PROXY, f"PORT={free_port()}", "FAKE_WORD=first")
    machine.write("profiles/p.env", "FAKE_WORD=second\n")
    assert machine.launch("--version").stdout == "0.1.0\n"
    return swap


def pids(status):
    return [entry["pid"] for entry in status["processes"]]


def test_a_run_of_the_release_is_adopted_rolled_back_and_stopped(machine, upgrade):
    machine.launch("a")
    machine.launch("a-p", "--replace")
    before = machine.status("a-p")
    upgrade()
    assert machine.status("a-p")["state"] == "ready"

    machine.launch("ensure", "a-p")
    after = machine.reaches("ready", "a-p", run_id=before["run_id"], restarts=0)
    assert pids(after) == pids(before)
    assert not is_alive(before["supervisor_pid"])
    assert machine.json("runs", "a-p")["launcher_version"] == __version__ != "0.1.0"
    assert machine.word("a-p") == "second"

    machine.launch("rollback", "a-p")
    assert machine.word("a") == "first"
    assert not any(map(is_alive, pids(before)))
    machine.launch("stop", "a")
    machine.launch("ensure", "a")
    machine.assert_clean()


def test_a_supervisor_of_the_release_is_replaced_and_comes_back_without_an_ensure(machine, upgrade):
    machine.launch("a")
    before = machine.status()
    upgrade()
    machine.launch("a-p", "--replace", "--set", "FAKE_FAILS=broken", code=1)
    assert machine.word("a") == "first"
    assert not any(map(is_alive, [before["supervisor_pid"], *pids(before)]))


@pytest.mark.parametrize("part", release_program.PARTS)
def test_a_program_written_for_the_release_sees_the_same(machine, upgrade, part):
    def sees():
        seen = machine.launch(part, command=(sys.executable, release_program.__file__)).stdout.splitlines()
        machine.launch("stop", "--all", "--now", code=None)
        shutil.rmtree(machine.state, ignore_errors=True)
        return seen

    then = sees()
    upgrade()
    assert sees() == then != []


def restore(machine, scene):
    port = free_port()
    for path in filter(lambda path: path.is_file(), (RECORDED / scene).rglob("*")):
        text = re.sub(r"\b8765\b", str(port), path.read_text())
        for real, neutral in neutral_paths(machine).items():
            text = text.replace(neutral, real)
        (copy := machine.state / path.relative_to(RECORDED / scene)).parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(text)
    for folder in machine.state.glob("runs/*"):
        (folder / "supervisor.log").touch()


def test_a_stored_hold_and_intent_still_decide_what_runs(machine):
    restore(machine, "held")
    assert machine.status("a-p")["hold"]["reason"] == "driver upgrade"
    machine.launch("ensure", "a-p", code=75)
    machine.launch("release", "a-p")
    machine.launch("ensure", "a-p")
    assert machine.word("a-p") == "second"
    machine.launch("rollback", "a-p")
    assert machine.word("a") == "first"


def test_production_comes_back_from_a_sweep_that_the_release_never_finished(machine):
    restore(machine, "sweeping")
    machine.launch("ensure", "a")
    assert machine.word("a") == "first"
    assert [row["name"] for row in machine.json("status") if row["state"] == "ready"] == ["a"]
