"""What released versions stored has to open, whole, for ever. Add fixtures; never edit these."""

import json
import shutil

import pytest
from harness import REPO, is_within

from launcher import storage
from launcher.plan.model import Plan

STORED = REPO / "tests/fixtures/state"


@pytest.fixture
def old(machine):
    shutil.copytree(STORED, machine.state)
    yield machine
    shutil.rmtree(machine.state)


@pytest.mark.parametrize("folder", sorted(STORED.glob("runs/*")), ids=lambda folder: folder.name)
def test_a_stored_run_opens_whole(old, folder):
    record = json.loads((folder / "record.json").read_text())
    assert record.items() <= old.json("runs", folder.name).items()
    assert is_within(record["plan"], json.loads(storage.to_json(storage.decode(Plan, record["plan"]))))
    assert "stopped" in old.launch("runs", folder.name).stdout
    assert old.json("diff", folder.name, folder.name) == []


def test_a_stored_intent_still_holds(old):
    assert old.launch("ensure", "D-kv6-async-pack").stdout == ""
    assert old.status("D-kv6-async-pack")["state"] == "stopped"


def test_a_stored_sweep_gives_the_same_verdict(old):
    report = old.json("report", "demo")
    overall = report["comparisons"][0]
    assert (len(report["cells"]), overall["verdict"]) == (12, "unclear")
    assert [overall[key] for key in ("change", "low", "high")] == pytest.approx([0.169, -0.180, 0.668], abs=0.001)


def test_a_newer_format_is_refused_by_name(old):
    path = next(old.state.glob("runs/*/record.json"))
    path.write_text(json.dumps({"format": storage.FORMAT + 1}))
    assert "newer launcher" in old.launch("runs", path.parent.name, code=1).stderr
