import json
import os
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from harness import BASE, ENGINE, PROXY, free_port, is_alive, until


def in_flight(machine, pool, tokens=20):
    request = pool.submit(machine.post, max_tokens=tokens, pause=0.1)
    until(lambda: machine.facts()["counters"]["num_requests_running"])
    return request


def test_restart_keeps_the_running_plan_and_reload_reads_the_files(machine):
    machine.config("a", "SEED=1")
    machine.launch("a", "--set", "BLOCK_SIZE=16", env={"NCCL_DEBUG": "INFO", "ANY": "first"})
    before = machine.facts()
    machine.config("a", "SEED=2")
    assert "a.env changed" in machine.launch("restart", env={"NCCL_DEBUG": "WARN", "LAUNCH_ROOT": None}).stderr
    after = machine.facts()
    assert (after["argv"], after["env"]) == (before["argv"], before["env"])
    assert after["core"] != before["core"]
    machine.config("a", "SEED=two")
    machine.launch("restart", "--reload", code=2)
    assert machine.facts()["core"] == after["core"]
    machine.config("a", "SEED=2")
    machine.launch("restart", "--reload")
    assert "--block-size 16 --seed 2" in " ".join(machine.facts()["argv"])


def test_restart_checks_before_it_stops_anything(machine):
    (model := machine.folder / "model").mkdir()
    machine.config("a", f"MODEL={model}")
    machine.launch("a")
    engine = machine.pid()
    model.rmdir()
    assert "does not exist" in machine.launch("restart", code=2).stderr
    assert machine.pid() == engine


@pytest.mark.parametrize("verb", ["restart", "stop"])
@pytest.mark.parametrize(("drain", "own_drain", "finishes"), [(60, 0, True), (0, 60, True), (0, 0, False)])
def test_a_request_in_flight_finishes_by_either_drain(machine, verb, drain, own_drain, finishes):
    machine.config("a", f"LAUNCH_DRAIN_TIMEOUT={drain}", f"SHUTDOWN_TIMEOUT={own_drain}")
    machine.launch("a")
    with ThreadPoolExecutor() as pool:
        request = in_flight(machine, pool, tokens=40 if finishes else 600)
        machine.launch(verb)
        assert (request.exception() is None) == finishes


def test_now_does_not_wait(machine):
    machine.config("a", "LAUNCH_DRAIN_TIMEOUT=1h", "LAUNCH_STOP_TIMEOUT=1h")
    machine.launch("a")
    with ThreadPoolExecutor() as pool:
        request = in_flight(machine, pool, tokens=10**5)
        patient = machine.begin("stop")
        machine.reaches("stopping")
        machine.launch("stop", "--now")
        assert request.exception()
    assert patient.wait() == 0


def test_missing_metrics_are_not_idle(machine):
    machine.config("a", "FAKE_NO_METRICS=1", "LAUNCH_DRAIN_TIMEOUT=1")
    machine.launch("a")
    machine.launch("stop")
    assert "drain timed out" in machine.launch("runs", "a").stdout


def test_replace_and_rollback(machine):
    port = f"PORT={free_port()}"
    machine.config("a", port)
    machine.config("b", port)
    machine.launch("a")
    assert "is held by a (user" in machine.launch("b", code=75).stderr
    machine.launch("b", "--replace")
    assert machine.launch("ensure", "a").stdout == ""
    assert [row["name"] for row in machine.json("status")] == ["b"]
    machine.launch("rollback")
    machine.launch("ensure", "b")
    assert [(row["name"], row["state"]) for row in machine.json("status")] == [("a", "ready")]


@pytest.mark.parametrize(("candidate", "options"), [("a", ()), ("b", ()), ("b", ("--no-wait",))])
def test_a_failed_candidate_brings_the_last_good_plan_back(machine, candidate, options):
    port = f"PORT={free_port()}"
    machine.config("a", port, "SEED=1")
    machine.launch("a", env={"HF_TOKEN": "hunter2-hub"})
    first = machine.status()["run_id"]
    machine.config(candidate, port, "FAKE_FAILS=no")
    machine.launch(candidate, "--replace", *options, code=0 if options else 1)
    until(lambda: machine.status()["run_id"] != first and machine.status()["state"] == "ready")
    assert "--seed" in machine.facts()["argv"]
    assert machine.facts()["env"]["HF_TOKEN"] == "hunter2-hub"
    assert [row["name"] for row in machine.json("status")] == ["a"]


def test_a_slow_candidate_can_be_rolled_back_from_another_terminal(machine):
    port = f"PORT={free_port()}"
    machine.config("a", port)
    machine.config("b", port, "FAKE_DELAY=99")
    machine.launch("a")
    replacing = machine.begin("b", "--replace")
    machine.reaches("starting", "b", phase="configuring")
    machine.launch("rollback", "b")
    assert replacing.wait() == 1
    assert [(row["name"], row["state"]) for row in machine.json("status")] == [("a", "ready")]


def test_ensure_does_not_bring_back_a_failed_run_that_was_replaced(machine):
    port = f"PORT={free_port()}"
    machine.config("a", port, "FAKE_FAILS=no")
    machine.config("b", port)
    machine.launch("a", code=1)
    machine.launch("b", "--replace")
    assert machine.launch("ensure", "a").stderr == ""


def test_another_root_replaces_only_when_told(machine):
    port = f"PORT={free_port()}"
    machine.config("a", port)
    other = machine.write("other/configs/b.env", BASE + port).parent.parent
    machine.launch("a")
    assert "--root or --site" in machine.launch("b", "--replace", env={"LAUNCH_ROOT": None}, cwd=other, code=2).stderr
    packaged = ("ensure", "vllm", "--set", f"LAUNCH_ENGINE_CMD={ENGINE}")
    assert "--root or --site" in machine.launch(*packaged, env={"LAUNCH_ROOT": None}, code=2).stderr
    machine.launch("b", "--replace", "--root", other)
    assert f"root {other}" in machine.launch("b", env={"LAUNCH_ROOT": None}).stderr


def test_ensure_starts_once_is_silent_and_obeys_a_stop(machine):
    machine.config()
    machine.launch("ensure", "a")
    assert machine.status()["state"] == "ready"
    quiet = machine.launch("ensure", "a")
    assert quiet.stdout + quiet.stderr == ""
    assert "SEED is not applied" in machine.launch("ensure", "a", "--set", "SEED=1").stderr
    assert "LAUNCH_GPUS is not applied" in machine.launch("ensure", "a", "--gpus", "3").stderr
    machine.launch("stop")
    machine.launch("ensure", "a")
    assert machine.processes() == []


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP, "old version"])
def test_ensure_adopts_a_live_engine(machine, fault):
    machine.config("a", PROXY)
    machine.launch("a", env={"VLLM_API_KEY": "hunter2-key", "ANY": "first"})
    engine, supervisor = machine.pid(), machine.pid("supervisor")
    if fault == "old version":
        newer = machine.write("newer/sitecustomize.py", "import launcher\nlauncher.__version__ = '99'\n")
        machine.env["PYTHONPATH"] = f"{newer.parent}:{machine.env.get('PYTHONPATH', '')}"
    else:
        os.kill(supervisor, fault)
        assert machine.reaches("degraded")["supervisor_pid"] == (None if fault == signal.SIGKILL else supervisor)
    machine.launch("ensure", "a")
    assert machine.pid() == engine
    assert not is_alive(supervisor)
    os.kill(engine, signal.SIGKILL)
    machine.reaches("ready", restarts=1)
    assert (machine.facts()["env"]["ANY"], machine.facts()["env"]["VLLM_API_KEY"]) == ("first", "hunter2-key")


def test_ensure_returns_only_when_an_adopted_run_serves_again(machine):
    machine.config()
    machine.launch("a")
    machine.knobs(delay=1)
    for pid in (machine.pid("supervisor"), machine.pid()):
        os.kill(pid, signal.SIGKILL)
    machine.launch("ensure", "a")
    assert [machine.status()[key] for key in ("state", "restarts")] == ["ready", 1]


def test_after_a_reboot_ensure_uses_the_stored_plan_and_spares_reused_pids(machine):
    config = machine.config("a", "SEED=1")
    machine.launch("a", env={"NCCL_DEBUG": "INFO"})
    path, pids = Path(machine.json("runs", "a")["dir"], "status.json"), (machine.pid(), machine.pid("supervisor"))
    machine.power_cut()
    config.unlink()
    with subprocess.Popen(["sleep", "600"]) as stranger:
        try:
            for pid in pids:
                path.write_text(path.read_text().replace(f'"pid": {pid}', f'"pid": {stranger.pid}'))
            assert machine.status()["state"] == "failed"
            machine.launch("ensure", "a", env={"NCCL_ALGO": "Tree"})
            assert stranger.poll() is None
        finally:
            stranger.kill()
    env = machine.facts()["env"]
    assert (env["NCCL_DEBUG"], env.get("NCCL_ALGO")) == ("INFO", None)


def test_ensure_retries_a_failed_run_only_once(machine):
    machine.config("a", "FAKE_FAILS=no")
    machine.launch("a", code=1)
    machine.launch("ensure", "a", code=1)
    assert "tried again in" in machine.launch("ensure", "a", code=1).stderr
    assert len(machine.json("runs")) == 2


@pytest.mark.parametrize("name", [("a",), ()])
def test_a_hold_keeps_everything_automatic_away(machine, name):
    machine.config()
    machine.launch("a")
    machine.launch("hold", *name, "--reason", "new driver")
    os.kill(machine.pid(), signal.SIGKILL)
    until(lambda: "not restarting while" in machine.launch("status", code=1).stdout)
    assert "new driver" in machine.launch("ensure", "a", code=75).stderr
    assert machine.pid() is None
    machine.launch("release", *name)
    machine.reaches("ready")
    machine.launch("hold", *name, "--for", "0.01s")
    machine.launch("ensure", "a")


def test_events_reach_a_command_that_cannot_block(machine):
    told = machine.folder / "told"
    machine.config("a", f"LAUNCH_ON_EVENT=sh -c 'echo $LAUNCH_NAME $LAUNCH_EVENT >> {told}; exec sleep 600'")
    machine.launch("a")
    os.kill(machine.pid(), signal.SIGKILL)
    machine.reaches("ready", restarts=1)
    until(lambda: told.read_text().split("\n")[:3] == ["a starting", "a ready", "a restarting"])


def test_events_reach_a_url(machine):
    heard = []

    class Listener(BaseHTTPRequestHandler):
        def do_POST(self):
            heard.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["state"])
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Listener) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        machine.config("a", f"LAUNCH_ON_EVENT=http://127.0.0.1:{server.server_port}/")
        machine.launch("a")
        assert 'launch_state{name="a",state="ready"} 1' in machine.launch("status", "--prometheus").stdout
        machine.launch("stop")
        server.shutdown()
    assert heard == ["starting", "ready", "stopping", "stopped"]


def test_runs_filters_and_prunes(machine):
    machine.config("a")
    machine.config("b")
    for _ in range(2):
        machine.launch("a")
        machine.launch("stop")
    for _ in range(2):
        machine.launch("a", "--set", "FAKE_FAILS=no", code=1)
    machine.launch("b")
    live, failed, _, good, _ = (run["run_id"] for run in machine.json("runs"))
    assert len(machine.json("runs", "--name", "a", "--state", "failed", "--since", "1h")) == 2
    assert machine.json("runs", "--until", "2020-01-01") == []
    machine.launch("runs", "--prune", "--keep", "0")
    assert [run["run_id"] for run in machine.json("runs")] == [live, failed, good]


AWKWARD = 'ODD=it\'s 100% "$HOME" \\% `x`'


@pytest.mark.parametrize("target", ["shell", "cron"])
def test_an_export_runs_in_a_bare_environment(machine, target):
    machine.config()
    text = machine.launch("export", target, "a", "--set", AWKWARD).stdout
    if target == "cron":
        text = text.splitlines()[-1].removeprefix("* * * * * ")
        assert "%" not in text.replace("\\%", "")
        text = text.replace("\\%", "%")
    bare = {name: value for name, value in machine.env.items() if name in ("TEST_MACHINE", "FAKE_NVML")}
    subprocess.run(["/bin/sh", "-c", text], env=bare, cwd="/", check=True)
    assert f"ODD={machine.facts()['env']['ODD']}" == AWKWARD


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_the_systemd_unit_verifies(machine):
    machine.config()
    unit = machine.write("launch-a.service", machine.launch("export", "systemd", "a", "--set", AWKWARD).stdout)
    checked = subprocess.run(["systemd-analyze", "verify", "--recursive-errors=no", unit], capture_output=True)
    assert (checked.returncode, checked.stderr) == (0, b"")
    assert r'''"ODD=it's 100%% \"$$HOME\" \\%% `x`"''' in unit.read_text()
