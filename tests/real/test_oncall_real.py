"""Pages and the incident from real vLLM, and the fleet view over real sshd."""

import os
import re
import signal
import subprocess

import psutil
import pytest
from harness import REPO, command_line, until
from pager import Pager


def test_a_killed_core_is_one_page_and_one_recovery_and_the_incident_names_the_signal(demo):
    with Pager() as pager:
        demo.write("profiles/paged.env", f"LAUNCH_NOTIFY={pager.url}\nLAUNCH_STABLE_AFTER=10\n")
        name = "vllm-paged"
        demo.launch(name)
        until(lambda: "launch-probe" in demo.launch("logs", "--probes").stdout)
        assert not re.search(r'(/metrics|launch-probe) HTTP/1.1" 200', demo.launch("logs").stdout)
        family = psutil.Process(demo.pid(name=name)).children(recursive=True)
        (core,) = (process for process in family if "EngineCore" in command_line(process))
        os.kill(core.pid, signal.SIGKILL)
        until(lambda: len(pager.heard) == 2, timeout=900)
        account = demo.launch("incident").stdout
        demo.launch("stop", "--now")
    assert demo.command_lines() == []
    assert pager.told() == ["crashed", "has recovered"]
    assert "signal 9" in pager.heard[0]["message"]
    assert "signal 9" in account.partition("## First cause")[2].partition("##")[0]
    assert re.search(r"\*\*Downtime:\*\* \d", account)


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
        variables = " ".join(f"{key}={value}" for key, value in own[name].items())
        server.config.write_text(f"{server.config.read_text()}SetEnv {variables} LAUNCH_HOSTS=node0\n")
        server.start()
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
