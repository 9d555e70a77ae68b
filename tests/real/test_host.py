"""What takes root to set up: other Unix users, a disk that fills, and cron."""

import contextlib
import grp
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
from harness import STANDIN, Machine, free_port, until
from test_containers import boxed, podman  # noqa: F401 - a fixture

GROUP = grp.getgrnam("users").gr_gid
OWNER = {"user": "daemon", "group": "daemon", "extra_groups": [GROUP]}
COLLEAGUE = {"user": "bin", "group": "bin", "extra_groups": [GROUP]}
STRANGER = {"user": "nobody", "group": "nogroup", "extra_groups": []}


@pytest.fixture
def shared(installed):
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o1777)
        machine = Machine(Path(folder))
        machine.state.mkdir()
        os.chown(machine.state, 0, GROUP)
        machine.state.chmod(0o770)
        engine, *_ = (shutil.copy(STANDIN / name, folder) for name in ("engine.py", "answers.py", "core.py"))
        machine.config("a", f"LAUNCH_ENGINE_CMD=/usr/bin/python3 {engine}", f"PORT={free_port()}")
        machine.env["PATH"] = "/usr/bin"
        yield machine
        machine.power_cut()


def test_a_colleague_operates_a_run_and_a_stranger_sees_only_the_lease(shared, installed):
    owner, colleague, stranger = (user | {"command": (installed,)} for user in (OWNER, COLLEAGUE, STRANGER))
    shared.launch("a", **owner)
    engine = shared.pid()
    assert "a  ready" in shared.launch("status", **colleague).stdout
    assert "Resolved architecture" in shared.launch("logs", **colleague).stdout
    shared.launch("hold", **colleague)
    shared.launch("release", **owner)
    shared.launch("restart", **colleague)
    assert shared.pid() != engine
    assert "restarted by bin" in shared.launch("runs", "a", **colleague).stdout

    own_state = {"LAUNCH_STATE": str(shared.folder / "strangers")}
    for env in ({}, own_state):
        seen = shared.launch("status", env=env, code=3, **stranger).stdout
        assert ("lease: a (user daemon" in seen, "ready" in seen) == (True, False)
    for command in ("logs", "restart", "stop"):
        shared.launch(command, "a", code=1, **stranger)
    assert "held by a (user daemon" in shared.launch("a", "--replace", env=own_state, code=75, **stranger).stderr

    shared.launch("stop", **colleague)
    shared.launch("restart", "a", **colleague)
    shared.launch("stop", **owner)
    shared.assert_clean()
    shared.launch("runs", "--prune", "--keep", "0", **colleague)
    assert len(shared.json("runs")) == 1


def test_the_cron_daemon_runs_an_export(machine):
    """In a mount namespace of its own, where this is the only crontab and the machine has just booted."""
    machine.config()
    awkward = "50% \\% 'a' \"b\" $HOME `x`"
    lines = machine.launch("export", "cron", "a", "--set", f"ODD={awkward}").stdout
    crontab = machine.write("crontab", f"TEST_MACHINE={machine.folder}\n{lines}")
    script = f"""set -e; for folder in /run /etc/cron.d /var/spool/cron/crontabs; do mount -t tmpfs tmpfs $folder; done
        mount --bind /dev/null /etc/crontab; crontab {crontab}; exec cron -f"""
    daemon = subprocess.Popen(["unshare", "--mount", "sh", "-c", script], env={"PATH": "/usr/sbin:/usr/bin"})
    try:
        machine.reaches("ready", timeout=90)
    finally:
        daemon.kill()
        daemon.wait()
    assert machine.facts()["env"]["ODD"] == awkward
    until(lambda: not any("ensure" in line.split() for line in machine.command_lines()))


def test_a_full_disk(machine):
    machine.state.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2M,mode=700", "tmpfs", machine.state], check=True)
    try:
        machine.config()
        machine.launch("a")
        machine.reaches("ready")
        with contextlib.suppress(OSError):
            (machine.state / "filler").write_bytes(bytes(2**22))
        os.kill(machine.pid(), signal.SIGKILL)
        machine.reaches("ready", restarts=1)
        assert "No space left" in machine.launch("a", "--name", "b", code=1).stderr
        machine.launch("stop")
        assert machine.processes() == []
        assert [(run["state"], run["restarts"]) for run in machine.json("runs")] == [("stopped", 1)]
        (machine.state / "filler").unlink()
        machine.launch("ensure", "a")
        machine.assert_clean()
    finally:
        machine.power_cut()
        subprocess.run(["umount", machine.state], check=True)


def test_a_replicas_start_spares_the_container_of_its_sibling(machine, podman):  # noqa: F811
    podman.make_image("stock")
    boxed(machine, "LAUNCH_REPLICAS=2")
    machine.launch("a")
    first, second = podman("ps", "--quiet").split()
    podman("kill", first)
    until(lambda: machine.status()["restarts"] == 1 and machine.status()["state"] == "ready")
    assert second in podman("ps", "--quiet").split()
