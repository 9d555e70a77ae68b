"""The view of several hosts, over real sshd."""

import re
import signal
import subprocess

import pytest
from harness import REPO


def test_the_fleet_view_over_two_sshd_one_of_them_with_the_release(machine, nodes):
    archive = subprocess.run(["git", "-C", REPO, "archive", "39aafdf", "launcher"], capture_output=True, check=False)
    if archive.returncode:
        pytest.skip("this checkout's history lacks the release")
    (release := machine.folder / "release").mkdir()
    subprocess.run(["tar", "-x", "-C", release], input=archive.stdout, check=True)
    own = {name: {key: f"{machine.folder}/{name}-{key}" for key in ("LAUNCH_STATE", "LAUNCH_LEASES")} for name in nodes}
    own["node1"]["PYTHONPATH"] = str(release)
    machine.config()
    for name, server in nodes.items():
        machine.launch("a", "--name", f"on-{name}", env=own[name])
        server.stop()
        server.start(**own[name], LAUNCH_HOSTS="node0")
    env = {"LAUNCH_SSH_CMD": f"ssh -F {machine.root}/ssh_config", "LAUNCH_HOSTS": "node0,node1"}
    rows = machine.json("status", env=env, code=0)
    assert [(row["host"], row["name"], row["serving"], "changed_files" in row) for row in rows] == [
        ("node0", "on-node0", True, True),
        ("node1", "on-node1", True, False),
    ]
    nodes["node0"].process.send_signal(signal.SIGSTOP)  # it accepts connections, and says nothing
    table = machine.launch("status", env=env, code=1).stdout
    assert re.search(r"node0 +- +unreachable .*\nnode1 +on-node1 +ready +yes", table)
    nodes["node0"].stop()
    metrics = machine.launch("status", "--prometheus", env=env).stdout
    assert 'launch_host_up{host="node0"} 0' in metrics
    assert 'launch_serving{host="node1",name="on-node1"} 1' in metrics
    watch = machine.begin("status", "--watch", env=env)
    assert any("on-node1" in line for line in watch.stdout)
    watch.terminate()
    watch.communicate()
    for name in nodes:
        machine.launch("stop", "--all", env=own[name])
