import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import ENGINE, REPO, until

from launcher.overlay.lock import Lock, Roots

PATCH = '--- a/vllm/words.py\n+++ b/vllm/words.py\n@@ -1,2 +1,2 @@\n # The word.\n-WORD = "stock"\n+WORD = "patched"\n'
PATCHED = '# The word.\nWORD = "patched"\n'


@pytest.fixture
def engine(machine):
    """An installed package whose word the stand-in's core process speaks."""
    packages = machine.write("site-packages/vllm/__init__.py", "").parent.parent
    machine.write("site-packages/vllm/words.py", '# The word.\nWORD = "stock"\n')
    machine.write("configs/site.env", f"PYTHONPATH={packages}\nLAUNCH_ENGINE_CMD={ENGINE}\n")
    machine.config()
    machine.write("patches/word.patch", PATCH)
    machine.launch("overlay", "lock", "root/patches/lock.json", "--patch", "root/patches/word.patch")
    return packages


def sources(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.py")}


def profile(machine, kind):
    machine.write("mine/words.py", PATCHED)
    machine.launch("overlay", "build", "root/patches/lock.json", "--out", "root/built")
    settings = {
        "pair": "LAUNCH_OVERLAYS=mine/words.py=vllm/words.py",
        "folder": "LAUNCH_OVERLAYS=mine=/usr/local/lib/python3.12/dist-packages/vllm",
        "manifest": "LAUNCH_OVERLAYS=built/MANIFEST.json",
        "lock": "LAUNCH_OVERLAY_LOCK=patches/lock.json",
    }
    machine.write("profiles/p.env", settings[kind])


@pytest.mark.parametrize("kind", ["pair", "folder", "manifest", "lock"])
def test_workers_see_the_overlay_and_another_run_does_not(machine, engine, kind):
    profile(machine, kind)
    installed = sources(engine)
    machine.launch("a-p")
    machine.launch("a")
    assert (machine.word("a-p"), machine.word("a")) == ("patched", "stock")
    assert sources(engine) == installed
    plain, patched = (machine.status(name)["run_id"] for name in ("a", "a-p"))
    files = [row["name"] for row in machine.json("diff", plain, patched) if row["section"].endswith("files")]
    assert files == ["vllm/words.py"]


def test_later_edits_change_neither_a_restart_nor_a_replay(machine, engine):
    profile(machine, "pair")
    machine.launch("a-p")
    machine.write("mine/words.py", 'WORD = "edited"\n')
    os.kill(machine.pid(name="a-p"), signal.SIGKILL)
    run = machine.reaches("ready", "a-p", restarts=1)["run_id"]
    assert machine.word("a-p") == "patched"
    machine.launch("stop")
    for folder in ("mine", "profiles"):
        shutil.rmtree(machine.root / folder)
    machine.launch("replay", run, "--strict")
    assert machine.word("a-p") == "patched"


@pytest.mark.parametrize(
    ("kind", "path"),
    [
        ("lock", "site-packages/vllm/words.py"),
        ("lock", "patches/word.patch"),
        ("manifest", "site-packages/vllm/words.py"),
        ("manifest", "built/overlay/vllm/words.py"),
    ],
)
def test_one_changed_byte_stops_the_launch(machine, engine, kind, path):
    profile(machine, kind)
    with (machine.root / path).open("a") as file:
        file.write("\n")
    assert f"{Path(path).name} has drifted" in machine.launch("a-p", code=2).stderr


def test_an_engine_edited_by_hand_shows_in_restart_diff_and_replay(machine, engine):
    machine.launch("a")
    first = machine.status()["run_id"]
    machine.write("site-packages/vllm/words.py", 'WORD = "by hand"\n')
    machine.write("site-packages/vllm/new.py", "")
    machine.launch("stop")
    assert "vllm/words.py" in machine.launch("replay", first, "--strict", code=1).stderr
    assert "vllm/new.py" in machine.launch("replay", first).stderr
    changes = {
        row["name"]: row["a"]
        for row in machine.json("diff", first, machine.status()["run_id"])
        if row["section"] == "engine files"
    }
    assert (sorted(changes), changes["vllm/new.py"]) == (["vllm/new.py", "vllm/words.py"], None)
    assert len(list(machine.state.glob("fingerprints/*"))) == 2
    machine.write("site-packages/vllm/new.py", "# again\n")
    assert "installed engine has changed" in machine.launch("restart").stderr


def test_a_stop_ends_the_inquiry_into_a_changed_engine(machine, engine):
    machine.launch("a")
    asked, known = machine.folder / "asked", [path.read_text() for path in machine.state.glob("engines/*")]
    hangs = f"import sys, time\nif sys.argv == ['-c']: open({str(asked)!r}, 'w'); time.sleep(600)\n"
    with (machine.root / "site-packages/vllm/__init__.py").open("a") as package:
        package.write(hangs)
    os.kill(machine.pid(), signal.SIGKILL)
    until(asked.exists)
    machine.launch("stop")
    until(lambda: not machine.processes())
    assert [path.read_text() for path in machine.state.glob("engines/*")] == known  # and not that the engine is broken


def test_variables_that_an_overlay_reads_raise_no_warning(machine, engine):
    profile(machine, "pair")
    machine.write("mine/words.py", "import os\nWORD = os.environ['VLLM_MY_SWITCH']\n")
    assert "VLLM_MY_SWITCH" in machine.launch("check", "a", "--set", "VLLM_MY_SWITCH=1").stderr
    assert "VLLM_MY_SWITCH" not in machine.launch("check", "a-p", "--set", "VLLM_MY_SWITCH=1").stderr


@pytest.mark.parametrize(
    ("overlays", "message"),
    [
        ("mine/words.py=vllm/words.py built", "Two overlays have the target vllm/words.py"),
        ("mine/words.py=../outside.py", "leaves its root"),
        ("mine/words.py=/etc/words.py", "only a container"),
        ("absent.py=vllm/words.py", "does not exist"),
    ],
)
def test_bad_overlays(machine, engine, overlays, message):
    profile(machine, "pair")
    assert message in machine.launch("a", "--set", f"LAUNCH_OVERLAYS={overlays}", code=2).stderr


def test_an_overlay_that_python_would_pass_by_is_refused(machine, engine):
    profile(machine, "pair")
    script = machine.write("site-packages/serve.py", "")
    command = f"LAUNCH_ENGINE_CMD={sys.executable} {script}"
    assert "pass the overlay by" in machine.launch("a-p", "--set", command, code=2).stderr


def test_builds_are_repeatable_and_never_half_done(machine, engine):
    build = ("overlay", "build", "root/patches/lock.json", "--from", f"image={engine}", "--out")
    assert machine.json(*build, "one")["tree_sha256"] == machine.json(*build, "two")["tree_sha256"]
    machine.write("site-packages/vllm/words.py", '# Other context.\nWORD = "stock"\n')
    assert (
        "image:vllm/words.py has drifted"
        in machine.launch("overlay", "verify", "root/patches/lock.json", code=1).stdout
    )
    assert machine.launch("overlay", "lock", "root/patches/lock.json").stdout == "pinned image:vllm/words.py\n"
    assert "does not apply" in machine.launch(*build, "three", code=1).stderr
    assert not list(machine.folder.glob("*three*"))


def test_the_donors_commit_is_checked(machine, engine):
    donor = machine.write("donor/file", "x").parent
    commit = "git -c user.name=t -c user.email=t@t commit -qm next --allow-empty"
    subprocess.run(f"git init -q && git add . && {commit}", shell=True, cwd=donor, check=True)
    options = ("root/patches/lock.json", "--from", f"donor={donor}")
    machine.launch("overlay", "lock", *options)
    machine.launch("overlay", "verify", *options)
    subprocess.run(commit.split(), cwd=donor, check=True)
    assert "donor is at" in machine.launch("overlay", "verify", *options, code=1).stdout


@pytest.mark.parametrize("pin", ["repo:../secret", "repo:/etc/passwd", "repo:link"])
def test_paths_that_leave_their_root_are_refused(machine, pin):
    lock = machine.write("lock.json", json.dumps({"files": {pin: "0"}}))
    (machine.root / "link").symlink_to(REPO / "README.md")
    assert (
        "leaves its root" in machine.launch("overlay", "verify", lock, "--from", f"repo={machine.root}", code=2).stderr
    )


def test_verify_lists_every_missing_pin(machine):
    pins = {"repo:a.py": "1" * 64, "image:vllm/b.py": "2" * 64, "donor:c.patch": "3" * 64}
    document = {
        "donor_sha": "f" * 40,
        "files": pins,
        "seed": {"a.py": "repo"},
        "steps": [{"kind": "donor", "path": "c.patch"}],
    }
    problems, _ = Lock.load(machine.write("lock.json", json.dumps(document))).verify(Roots({}, lambda paths: {}))
    assert problems[:3] == [f"{name} is missing" for name in pins]
    assert "no folder was given" in problems[3]
