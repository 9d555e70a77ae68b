"""On-call's side of runs of the stand-in: pages, hooks, logs, edits and incidents."""

import os
import shutil
import signal
import tarfile
import time

import pytest
from harness import REPO, free_port, is_alive, until
from pager import Pager

SECRET = "hunter2-it's"


@pytest.fixture
def pager():
    with Pager() as server:
        yield server


def test_a_crash_loop_is_one_page_and_its_recovery_another_and_a_planned_restart_none(machine, pager):
    machine.config("a", f"LAUNCH_NOTIFY={pager.url}", "LAUNCH_STABLE_AFTER=1", "LAUNCH_MAX_RESTARTS=50")
    machine.launch("a")
    machine.launch("restart")
    machine.knobs(fails="ValueError: not yet")
    os.kill(machine.pid(), signal.SIGKILL)
    until(lambda: machine.status()["restarts"] >= 4)
    machine.knobs()
    until(lambda: len(pager.heard) == 2)
    account = machine.launch("incident").stdout
    machine.launch("stop")
    assert pager.told() == ["crashed", "has recovered"]
    assert "signal 9" in pager.heard[0]["message"]
    cause = account.partition("## First cause")[2].partition("##")[0]
    assert ("signal 9" in cause, "not yet" in cause, "not yet" in account) == (True, False, True)
    assert not any(b"pager-token" in path.read_bytes() for path in machine.state.rglob("*") if path.is_file())


def test_another_run_brings_the_recovery_and_the_incident_spans_both(machine, pager):
    lines = (f"LAUNCH_NOTIFY={pager.url}", "LAUNCH_STABLE_AFTER=1", "LAUNCH_MAX_RESTARTS=0", f'API_KEY="{SECRET}"')
    machine.config("a", *lines, "SEED=1")
    machine.launch("a", "--set", "FAKE_FAILS=a typed start that fails wakes nobody", code=1)
    machine.launch("a")
    machine.launch("stop")
    time.sleep(1)  # Troubles within LAUNCH_STABLE_AFTER of each other are one incident.
    machine.config("a", *lines, "SEED=2", "FAKE_SAYS='```'")
    machine.launch("a", env={"FAKE_LOG_LINE": SECRET})
    os.kill(machine.pid(), signal.SIGKILL)
    failed = machine.reaches("failed")["run_id"]
    assert "so far" in machine.launch("incident", failed).stdout
    machine.launch("restart", "a")
    until(lambda: len(pager.heard) == 2)
    assert pager.told() == ["is down", "has recovered"]
    assert pager.heard[0]["message"].endswith(f"launch incident {failed}")
    said = machine.launch("incident", "a", "--out", "ticket.tar.gz")
    for expected in ("signal 9", "settings: SEED: 1 -> 2", "**Now:** ready", "````text", "prompts"):
        assert expected in said.stdout
    with tarfile.open(machine.folder / "ticket.tar.gz") as archive:
        files = {entry.name: archive.extractfile(entry).read() for entry in archive}
    for expected in ("signal 9", "settings: SEED: 1 -> 2", "**Now:** ready"):
        assert expected in files["incident/incident.md"].decode()
    assert any(name.startswith(f"incident/{failed}/evidence/") for name in files)
    assert b"Resolved architecture" in files[f"incident/{failed}/engine.log"]
    assert not any(b"hunter2" in content or b"pager-token" in content for content in files.values())
    assert "ends in .tar.gz" in machine.launch("incident", "--out", "notes.md", code=2).stderr


def test_an_outage_soon_after_a_stop_and_a_start_is_paged_too(machine, pager):
    machine.config("a", f"LAUNCH_NOTIFY={pager.url}", "LAUNCH_MAX_RESTARTS=0")
    for outages in (1, 2):
        machine.launch("a")
        os.kill(machine.pid(), signal.SIGKILL)
        machine.reaches("failed")
        until(lambda outages=outages: len(pager.heard) == outages)
        machine.launch("stop", "a")
    assert pager.told() == ["is down", "is down"]


def test_a_stop_ends_the_retries_of_a_run_that_has_failed(machine, pager):
    machine.config("a", f"LAUNCH_NOTIFY={pager.url}", "LAUNCH_MAX_RESTARTS=0")
    machine.launch("a")
    pager.status, supervisor = 500, machine.pid("supervisor")
    os.kill(machine.pid(), signal.SIGKILL)
    until(lambda: not is_alive(supervisor))
    assert machine.processes()
    machine.launch("stop", "a")
    assert not machine.processes()


def test_a_lasting_degradation_pages_and_a_pager_that_refuses_shows_in_status(machine, pager):
    machine.config("a", f"LAUNCH_NOTIFY={pager.url}", "LAUNCH_STABLE_AFTER=1", "LAUNCH_HEALTH_FAILURES=10000")
    machine.launch("a")
    pager.status = 500
    machine.knobs(status=500)
    assert "error=500" in until(lambda: machine.status()["warnings"].get("notify"))
    assert 'launch_serving{name="a"} 0' in machine.launch("status", "--prometheus").stdout
    assert "failed: URL 1" in machine.launch("notify", "a", code=1).stdout
    assert "pages do not arrive" in machine.launch("status", code=1).stdout
    pager.status = 200
    machine.launch("notify", "a")
    assert machine.status()["warnings"] == {}
    until(lambda: sorted(pager.told()) == ["can reach you", "is degraded"], timeout=90)


def test_a_webhook_has_text_and_host_may_be_a_secret_and_may_be_several(machine, pager):
    machine.config(
        "a", f"_HOOK_SECRET={pager.webhook}/hook-token", f"LAUNCH_ON_EVENT=${{_HOOK_SECRET}} {pager.webhook}/b"
    )
    pager.status = 302
    machine.launch("a")
    until(lambda: "URL 2 answered 302" in machine.status()["warnings"].get("hook", ""))
    pager.status = 200
    machine.launch("restart")
    until(lambda: not machine.status()["warnings"])
    machine.launch("stop")
    last = [event for event in pager.heard if event["state"] == "stopped"]
    assert sorted(event["path"] for event in last) == ["/b", "/hook-token"]
    assert last[0]["text"].startswith(f"a on {os.uname().nodename} is stopped")
    assert not any(b"hook-token" in path.read_bytes() for path in machine.state.rglob("*") if path.is_file())


def test_a_sweeps_arms_tell_nobody(machine, pager):
    machine.config("a", f"LAUNCH_ON_EVENT={pager.webhook}", f"LAUNCH_NOTIFY={pager.url}")
    machine.sweep("a")
    machine.launch("sweep", "s")
    assert pager.heard == []


def test_a_hook_leaks_no_secret_and_leaves_no_child(machine):
    script = 'set -x; : "$HF_TOKEN" $WANDB_API_KEY; sleep 600 & echo $! >> children; exit 3'
    hook = machine.write("hook.sh", script)
    machine.config("a", f'HF_TOKEN="{SECRET}"', f"LAUNCH_ON_EVENT=bash {hook}", "LAUNCH_HEALTH_INTERVAL=600")
    machine.launch("a", env={"WANDB_API_KEY": "hunter2-inherited"})
    assert "exited with code 3" in until(lambda: machine.status()["warnings"].get("hook"))
    (log,) = until(lambda: list(machine.state.glob("runs/*/hook.log")))
    until(lambda: "exit 3" in log.read_text())
    assert "+ : '<secret>' <secret>" in log.read_text()
    children = list(map(int, (machine.root / "children").read_text().split()))
    assert all(map(is_alive, children))
    machine.launch("stop")
    assert not any(map(is_alive, children))


@pytest.mark.parametrize("supervisor", ["alive", "gone"])
def test_logs_show_no_secret_that_is_still_in_the_file_nor_our_probes(machine, supervisor):
    machine.config("a", "LAUNCH_HEALTH_INTERVAL=600")
    machine.launch("a", "--set", "HF_TOKEN=hunter2-token")
    if supervisor == "gone":
        os.kill(machine.pid("supervisor"), signal.SIGKILL)
    follower = machine.begin("logs", "-f")
    (log,) = machine.state.glob("runs/*/engine.log")
    with log.open("a", buffering=1) as file:
        file.write('[2020-01-01 10:00:00] old\n"GET /metrics HTTP/1.1" 200 OK\nhalf of hunter2')
        file.flush()
        assert any(line.endswith("old\n") for line in follower.stdout)
        file.write("-token\n")
    line = follower.stdout.readline()
    follower.terminate()
    follower.communicate()
    assert (line.startswith("half of "), "hunter2" in line) == (True, False)
    said = machine.launch("logs", "--since", "2021-01-01", "--probes").stdout
    assert ("old" in said, "GET /metrics" in said, "hunter2" in said) == (False, True, False)


def test_the_foreground_shows_no_secret(machine):
    machine.config("a", "FAKE_SAYS=the token is hunter2-token", "FAKE_FAILS=enough")
    said = machine.launch("a", "--foreground", "--set", "HF_TOKEN=hunter2-token", code=1)
    assert ("the token is" in said.stdout, "hunter2" in said.stdout + said.stderr) == (True, False)


def test_an_edit_shows_in_status_and_diff_compares_the_run_with_its_files(machine):
    port = free_port()
    machine.config("a", "SEED=1")
    machine.launch(
        "a", "--name", "prod", "--set", f"PORT={port}", "--set", "API_KEY=hunter2", env={"NCCL_DEBUG": "INFO"}
    )
    overrides = [("PORT", str(port), "auto"), ("API_KEY", "<secret>", None)]

    def changes(*words):
        return [(row["name"], row["a"], row["b"]) for row in machine.json("diff", *words)]

    assert (machine.status("prod")["changed_files"], changes("prod")) == ([], overrides)
    path = machine.config("a", "SEED=2")
    assert f"{path} since the start. See: launch diff prod" in machine.launch("status").stdout
    for words in (["prod"], ["prod", "prod"]):
        assert changes(*words) == [("SEED", "1", "2"), ("--seed", "1", "2"), *overrides]


def test_the_live_run_is_listed_first_after_the_clock_went_back(machine):
    machine.config()
    machine.launch("a")
    machine.launch("stop")
    (old,) = machine.state.glob("runs/*")
    later = old.with_name(f"2999{old.name[4:]}")
    shutil.copytree(old, later)
    for path in later.glob("*.json"):
        path.write_text(path.read_text().replace(old.name, later.name))
    machine.launch("a")
    assert [run["state"] for run in machine.json("runs")] == ["ready", "stopped", "stopped"]
    assert machine.json("runs", "a")["state"] == "ready"


def test_with_the_wrong_state_folder_status_names_the_right_one(machine):
    machine.config()
    machine.launch("a")
    assert (
        str(machine.state) in machine.launch("status", code=3, env={"LAUNCH_STATE": f"{machine.folder}/other"}).stdout
    )


@pytest.mark.skipif(not shutil.which("haproxy", path=f"{os.environ['PATH']}:/usr/sbin"), reason="needs HAProxy")
def test_replicas_are_told_apart_in_pages_logs_and_the_incident(machine, pager):
    machine.config(
        "a", f"PORT={free_port()}", "LAUNCH_REPLICAS=2", f"LAUNCH_NOTIFY={pager.url}", "LAUNCH_STABLE_AFTER=1"
    )
    machine.launch("a")
    assert "lease:" not in machine.launch("status").stdout
    os.kill(machine.status()["replicas"][1]["processes"][0]["pid"], signal.SIGKILL)
    until(lambda: len(pager.heard) == 2)
    host = os.uname().nodename
    assert [page["title"] for page in pager.heard] == [
        f"a (replica 1) on {host} {what}" for what in ("crashed", "has recovered")
    ]
    account = machine.launch("incident").stdout
    for expected in ("(replica 1)", "**Downtime:** none", "**Failed requests:** 0 at the door"):
        assert expected in account
    logs = machine.launch("logs").stdout
    assert [logs.count(f"replica {number} | --- started") for number in (0, 1)] == [1, 2]


@pytest.mark.skipif(not shutil.which("haproxy", path=f"{os.environ['PATH']}:/usr/sbin"), reason="needs HAProxy")
def test_replicas_that_crash_together_are_one_page_and_one_recovery(machine, pager):
    machine.config(
        "a", f"PORT={free_port()}", "LAUNCH_REPLICAS=4", f"LAUNCH_NOTIFY={pager.url}", "LAUNCH_STABLE_AFTER=1",
        "LAUNCH_MAX_RESTARTS=50",
    )  # fmt: skip
    machine.launch("a")
    machine.knobs(fails="ValueError: not yet")
    for replica in machine.status()["replicas"]:
        os.kill(replica["processes"][0]["pid"], signal.SIGKILL)
    until(lambda: all(replica["restarts"] >= 2 for replica in machine.status()["replicas"]))
    machine.knobs()
    until(lambda: any(page["type"] == "success" for page in pager.heard), timeout=90)
    assert [page["type"] for page in pager.heard] == ["failure", "success"]
    assert pager.heard[1]["title"].startswith("a (replicas 0, 1, 2, 3) on ")


def test_a_supervisor_found_dead_and_a_rollback_are_paged(machine, pager):
    machine.config("a", f"PORT={free_port()}", f"LAUNCH_NOTIFY={pager.url}", "LAUNCH_STABLE_AFTER=3")
    machine.launch("a")
    os.kill(machine.pid("supervisor"), signal.SIGKILL)
    machine.launch("ensure", "a")
    until(lambda: len(pager.heard) == 2)
    machine.launch("a", "--replace", "--set", "FAKE_FAILS=ValueError: too long", code=1)
    until(lambda: len(pager.heard) == 3)
    assert pager.told() == ["lost its supervisor", "has recovered", "was rolled back"]
    account = machine.launch("incident").stdout
    assert "ValueError: too long" in account.partition("## First cause")[2].partition("##")[0]
    assert "variables: FAKE_FAILS" in account


def test_after_a_power_cut_the_downtime_is_a_lower_bound(machine):
    machine.config()
    machine.launch("a")
    machine.power_cut()
    account = machine.launch("incident").stdout
    assert ("**Downtime:** at least" in account, "`launch ensure a`" in account) == (True, True)
    machine.launch("ensure", "a")
    assert "**Downtime:** at least" in machine.launch("incident").stdout


def test_the_incident_of_a_run_that_the_release_recorded(machine, tmp_path):
    state = shutil.copytree(REPO / "tests/fixtures/state", tmp_path / "old")
    for run in state.glob("runs/*"):
        assert run.name in machine.launch("incident", run.name, env={"LAUNCH_STATE": str(state)}).stdout
