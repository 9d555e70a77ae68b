"""A damaged file concerns its own name only, and never keeps an engine from being stopped."""

import os
import shutil
import signal
import subprocess
import sys

import pytest
from harness import is_alive

from launcher import storage
from launcher.errors import Busy, Damaged
from launcher.state.status import Cause, Status

STORED = {"run_id": "r", "name": "a", "started_at": "2026-01-01T00:00:00+00:00", "state": "ready"}


def path_of(machine, kind):
    run = machine.status()["run_id"]
    places = {"intent": "intents/a.json", "hold": "holds/a.json"}
    (path := machine.state / places.get(kind, f"runs/{run}/{kind}.json")).parent.mkdir(exist_ok=True)
    return path


@pytest.mark.parametrize(
    ("kind", "text", "is_supervised"),
    [
        ("status", "", False),
        ("intent", "{}", True),
        ("hold", "{}", True),
        ("record", "", False),
        ("record", "{}", True),
    ],
)
def test_only_its_own_name_is_affected(machine, kind, text, is_supervised):
    for name in "ab":
        machine.config(name)
        machine.launch(name)
    path, engine = path_of(machine, kind), machine.pid()
    original = path.read_text() if path.exists() else None
    if not is_supervised:
        os.kill(machine.pid("supervisor"), signal.SIGKILL)
    path.write_text(text)
    assert machine.launch("status", "b").stdout.startswith("b  ready")
    assert machine.launch("ensure", "b").stderr == ""
    assert str(path) in machine.launch("status", code=None).stdout
    for command in ("ensure", "up"):
        machine.launch(command, "a", code=None)
    assert is_alive(engine)
    assert sum("serve" in line.split() for line in machine.command_lines()) == 2
    machine.launch("stop", "--all", "--now")
    assert machine.processes() == []
    if kind == "record":
        path.write_text(original)
        shutil.rmtree(path.parent)


@pytest.mark.parametrize("is_supervised", [True, False])
def test_a_run_stops_without_its_state_folder(machine, is_supervised):
    machine.config()
    machine.launch("a")
    if not is_supervised:
        os.kill(machine.pid("supervisor"), signal.SIGKILL)
    machine.state.rename(machine.folder / "gone")
    assert machine.launch("stop", "a").stdout == "a is stopped.\n"
    assert machine.processes() == []
    shutil.rmtree(machine.state)


@pytest.mark.skipif(os.getuid() != 0, reason="mounting needs root")
def test_a_run_stops_with_a_read_only_state_folder(machine):
    machine.config()
    machine.launch("a")
    script = 'mount --bind -o ro "$LAUNCH_STATE" "$LAUNCH_STATE" && exec "$0" -m launcher stop'
    stopping = machine.launch(command=("unshare", "--mount", "sh", "-c", script, sys.executable))
    assert ("cannot be stored" in stopping.stderr, machine.processes()) == (True, [])


def test_a_wait_for_a_lock_names_its_holder_and_ends(tmp_path):
    with subprocess.Popen(
        ["flock", "-F", tmp_path, "sh", "-c", "echo; exec sleep 60"], stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        try:
            with pytest.raises(Busy, match=f"locked by pid {holder.pid} "), storage.locked(tmp_path, patience=0.05):
                pass
        finally:
            holder.kill()


@pytest.mark.parametrize(
    "change", [{"state": "fine"}, {"restarts": "1"}, {"processes": [{}]}, {"supervisor": 7}, {"name": None}], ids=str
)
def test_a_status_is_validated(change):
    with pytest.raises(Damaged, match="here is damaged"):
        Status.from_json(STORED | change, "here")


def test_a_status_keeps_what_another_version_wrote():
    newer = STORED | {"mood": "fine", "cause": "sunspots", "processes": [{"name": "engine", "colour": "red"}]}
    status = Status.from_json(newer)
    assert (status.cause, status.to_json()["mood"]) == (Cause.OTHER, "fine")
    assert status.to_json()["processes"][0]["colour"] == "red"
