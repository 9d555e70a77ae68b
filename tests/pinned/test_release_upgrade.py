"""Upgrading from each release: under a live run, and over the state that it left at a power cut."""

import contextlib
import json
import re
import subprocess
import time

import psutil
import pytest
from door_parts import needs_haproxy
from door_stories import Load, configure, engine_pid
from harness import PROXY, REPO, free_port, is_alive, is_within, until
from record_release import DOOR_PORT, RECORDED, neutral_paths
from standbys import standby_pid

from launcher import __version__, storage
from launcher.plan.model import Plan
from launcher.state.intent import Intent
from launcher.state.status import Status

RELEASES = {"0.1.0": "39aafdf", "0.2.0": "7017fdc"}


def install(machine, version):
    """Installs the release ahead of this checkout. The result swaps the files in place, as pip would."""
    archive = subprocess.run(["git", "-C", REPO, "archive", RELEASES[version], "launcher"], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout's history lacks the release {version}")
    (packages := machine.folder / "packages").mkdir()
    subprocess.run(["tar", "-x", "-C", packages], input=archive.stdout, check=True)
    machine.env["PYTHONPATH"] = ":".join(filter(None, (str(packages), machine.env.get("PYTHONPATH"))))
    assert machine.launch("--version").stdout == f"{version}\n"

    def is_following_up(process):
        with contextlib.suppress(psutil.Error):
            return "launcher.operate.reconcile" in process.cmdline()

    def swap():
        # A command that is importing at this very moment would get half of each version.
        time.sleep(0.2)
        until(lambda: not any(map(is_following_up, machine.processes())))
        (packages / "launcher").rename(machine.folder / "uninstalled")
        (packages / "launcher").symlink_to(REPO / "launcher")

    return swap


@pytest.fixture(params=RELEASES)
def upgrade(machine, request):
    machine.config("a", PROXY, f"PORT={free_port()}", "FAKE_WORD=first")
    machine.write("profiles/p.env", "FAKE_WORD=second\n")
    return install(machine, request.param)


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
    assert machine.json("runs", "a-p")["launcher_version"] == __version__ not in RELEASES
    assert machine.word("a-p") == "second"

    machine.launch("rollback", "a-p")
    assert machine.word("a") == "first"
    assert not any(map(is_alive, pids(before)))
    machine.launch("stop", "a")
    machine.launch("ensure", "a")
    machine.assert_clean()


def test_a_run_of_the_release_is_checked_while_it_serves_and_a_loss_against_it_is_refused(machine, upgrade):
    machine.launch("a")
    upgrade()
    said = machine.launch("a", "--replace", "--no-deep", "--set", "FAKE_TEMPLATE=drops", code=1).stderr
    assert "Checking the answers of run" in said and "which its predecessor passed" in said
    assert machine.word() == "first"


def test_a_supervisor_of_the_release_is_replaced_and_comes_back_without_an_ensure(machine, upgrade):
    machine.launch("a")
    before = machine.status()
    upgrade()
    machine.launch("a-p", "--replace", "--set", "FAKE_FAILS=broken", code=1)
    assert machine.word("a") == "first"
    assert not any(map(is_alive, [before["supervisor_pid"], *pids(before)]))


@needs_haproxy
def test_replicas_behind_a_door_are_adopted_and_get_the_guard_with_no_failed_request(machine):
    upgrade, port = install(machine, "0.2.0"), free_port()
    configure(machine, "a", f"PORT={port}", "LAUNCH_REPLICAS=2", "API_KEY=the-key")
    machine.launch("a")
    before = machine.status()
    with Load(port, {"Authorization": "Bearer the-key"}) as load:
        upgrade()
        machine.launch("ensure", "a")
        after = machine.reaches("ready")
        assert list(map(engine_pid, after["replicas"])) == list(map(engine_pid, before["replicas"]))
        assert not is_alive(before["supervisor_pid"])
        assert "without the launcher's guard" in after["warnings"]["guard"]
        assert not load.take()
        machine.launch("restart", "--reload")
        assert not load.take()
    assert (machine.post("/tokenize").status_code, machine.status()["warnings"]) == (401, {})


def restore(machine, scene, target=None):
    port = free_port()
    for path in filter(lambda path: path.is_file(), (RECORDED / scene).rglob("*")):
        text = re.sub(rf"\b{DOOR_PORT}\b", str(port), path.read_text())
        for real, neutral in neutral_paths(machine).items():
            text = text.replace(neutral, real)
        name = str(path.relative_to(RECORDED / scene)).replace(f"doors/{DOOR_PORT}/", f"doors/{port}/")
        (copy := (target or machine.state) / name).parent.mkdir(parents=True, exist_ok=True)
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


def survives_decoding(kind, stored):
    fields = {name: value for name, value in stored.items() if name != "format"}
    return is_within(fields, json.loads(storage.to_json(storage.decode(kind, stored))))


@needs_haproxy
def test_the_state_of_doors_standbys_and_a_capacity_sweep_opens_whole(machine):
    restore(machine, "0.2.0", machine.folder)
    folders = sorted(machine.state.glob("runs/*"))
    assert len(folders) == len(machine.json("runs")) == 9
    for folder in folders:
        record, shown = json.loads((folder / "record.json").read_text()), machine.json("runs", folder.name)
        assert record.items() <= shown.items()
        assert shown["events"] == list(map(json.loads, (folder / "events.jsonl").read_text().splitlines()))
        assert survives_decoding(Plan, record["plan"])
        status = json.loads((folder / "status.json").read_text())
        del status["format"]
        assert is_within(status, Status.from_json(status).to_json())
    for name in ("a", "b"):
        assert survives_decoding(Intent, json.loads((machine.state / f"intents/{name}.json").read_text()))
    assert is_within(json.loads((machine.folder / "report.json").read_text()), machine.json("report", "s"))

    key = {"Authorization": "Bearer a-made-up-key"}
    machine.launch("ensure", "a")
    assert (len(machine.status()["replicas"]), machine.word(headers=key)) == (2, "second")
    machine.launch("rollback", "a")
    assert machine.word(headers=key) == "first"
    assert "driver upgrade" in machine.launch("ensure", "b", code=75).stderr
    machine.launch("release", "b")
    machine.launch("ensure", "b")
    assert standby_pid(machine, "b")
