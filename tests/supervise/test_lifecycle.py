import hashlib
import os
import signal
import socket
import subprocess

import pytest
from harness import ENGINE, PROXY, free_port, is_alive, until


def test_start_serve_stop_and_the_record(machine):
    config = machine.config("a", PROXY, "SEED=7")
    for command in ("init -q", "add .", "-c user.name=t -c user.email=t@t commit -qm first"):
        subprocess.run(["git", *command.split()], cwd=machine.root, check=True)
    started = machine.launch("a")
    assert f"root {machine.root}, site none" in started.stderr
    status = machine.status()
    assert [(entry["name"], entry["state"]) for entry in status["processes"]] == [
        ("proxy", "ready"),
        ("engine", "ready"),
    ]
    assert len({os.getpgid(pid) for pid in (status["supervisor_pid"], machine.pid(), machine.pid("proxy"))}) == 3
    assert machine.facts()["counters"]["generation_tokens_total"] >= 1
    assert "already running" in machine.launch("a").stdout
    assert "--replace" in machine.launch("a", "--set", "SEED=8", code=75).stderr
    assert machine.status()["run_id"] == status["run_id"]
    machine.launch("stop")
    machine.assert_clean()
    machine.launch("status", code=3)
    machine.launch("stop", "a", code=3)
    assert "engine | Resolved architecture" in machine.launch("logs").stdout
    record = machine.json("runs", status["run_id"])
    assert machine.story() == ["starting", "ready", "stopping", "stopped"]
    assert record["layers"] == [
        {"path": str(config), "sha256": hashlib.sha256(config.read_bytes()).hexdigest(), "text": config.read_text()}
    ]
    assert (record["kv_cache_tokens"], record["git"]["dirty"]) == (12345, False)
    assert "starting engine" in record["timings"]
    assert all(path.stat().st_mode & 0o077 == 0 for path in (machine.state, *machine.state.rglob("*")))


@pytest.mark.parametrize("victim", ["engine", "core"])
def test_an_exit_after_ready_clears_the_tree_and_restarts(machine, victim):
    machine.config("a", "FAKE_BARE_CORE=1", "FAKE_STUBBORN_CORE=1")
    machine.launch("a")
    old = machine.pid(), machine.pid("core")
    os.kill(machine.pid(victim), signal.SIGKILL)
    machine.reaches("ready", restarts=1)
    assert not any(map(is_alive, old))
    assert len(machine.json("runs", "a")["evidence"]) == 1


def test_restarts_end_at_the_limit(machine):
    machine.config("a", "LAUNCH_MAX_RESTARTS=2")
    machine.launch("a")
    machine.knobs(fails="ValueError: no more")
    os.kill(machine.pid(), signal.SIGKILL)
    assert "ValueError: no more" in machine.reaches("failed", restarts=2)["reason"]
    machine.launch("status", code=1)


def test_a_stable_stretch_resets_the_count(machine):
    machine.config("a", "LAUNCH_MAX_RESTARTS=1", "LAUNCH_STABLE_AFTER=0.1")
    machine.launch("a")
    for restarts in (1, 2):
        until(lambda: machine.json("runs", "a")["streak"] == 0)
        os.kill(machine.pid(), signal.SIGKILL)
        machine.reaches("ready", restarts=restarts)


@pytest.mark.parametrize("required", [0, 1])
def test_a_service_restarts_alone_unless_it_is_required(machine, required):
    machine.config("a", PROXY, f"SERVICE_PROXY_REQUIRED={required}")
    machine.launch("a")
    engine, proxy = machine.pid(), machine.pid("proxy")
    os.kill(proxy, signal.SIGKILL)
    until(lambda: machine.story()[2:] == ["restarting" if required else "degraded", "ready"])
    assert machine.pid("proxy") != proxy
    assert (machine.pid() != engine) == bool(required)


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (
            ["MAX_NUM_SEQS=9", "FAKE_FAILS='torch.OutOfMemoryError: CUDA out of memory'"],
            "configs/a.env:8: MAX_NUM_SEQS=9",
        ),
        (["FAKE_STATUS=500"], "gives no token"),
        (["FAKE_MOST_TOKENS=0"], "without a token"),
        (["FAKE_DELAY=99", "LAUNCH_START_TIMEOUT=1"], "LAUNCH_START_TIMEOUT"),
        (
            ["SERVICE_P_CMD=sh -c 'echo no drafter; exit 3'", "SERVICE_P_READY=log:up"],
            "p exited with code 3: no drafter",
        ),
        (["LAUNCH_EXPECT_LOG='KV cache size: 12,345\nasync mode on'"], "never logged 'async mode on'"),
        (["LAUNCH_REJECT_LOG=Resolved", "FAKE_DELAY=99"], "LAUNCH_REJECT_LOG"),
        (["LAUNCH_BEFORE_START=sh -c 'echo swap is on; exit 1'"], "swap is on"),
        (["LAUNCH_WARMUP=1-3", "FAKE_MOST_TOKENS=1"], "1 of 16 tokens"),
    ],
)
def test_a_failed_start_says_why_and_is_not_retried(machine, lines, cause):
    machine.config("a", *lines)
    assert cause in machine.launch("a", code=1).stderr
    assert machine.story() == ["starting", "stopping", "failed"]
    machine.assert_clean()


def test_gates_that_hold_let_a_start_through(machine):
    hook = "LAUNCH_BEFORE_START=touch ${LAUNCH_RUN_DIR}/before"
    machine.config("a", hook, "LAUNCH_WARMUP=1 2", "LAUNCH_EXPECT_LOG='size: 12,\\d+'", "LAUNCH_REJECT_LOG=fell back")
    machine.launch("a")
    assert machine.facts()["counters"]["generation_tokens_total"] >= 1 + 3 * 16
    assert list(machine.state.glob("runs/*/before"))


@pytest.mark.parametrize("check", ["file:${LAUNCH_RUN_DIR}/up", "tcp://127.0.0.1:${_P}", "http://127.0.0.1:${_P}/"])
def test_the_engine_waits_for_a_service(machine, check):
    script = "sleep 0.5; touch ${LAUNCH_RUN_DIR}/up; exec ${LAUNCH_PYTHON} -m http.server -b 127.0.0.1 ${_P}"
    machine.config("a", f"_P={free_port()}", f'SERVICE_P_CMD=sh -c "{script}"', f"SERVICE_P_READY={check}")
    machine.launch("a")
    (made,) = machine.state.glob("runs/*/up")
    assert machine.json("runs", "a")["processes"][1]["started"] >= made.stat().st_mtime


@pytest.mark.parametrize("how", ["stop", signal.SIGINT, signal.SIGTERM])
def test_stopping_a_start_leaves_nothing(machine, how):
    machine.config("a", PROXY, "FAKE_DELAY=99", "FAKE_BARE_CORE=1", "FAKE_STUBBORN_CORE=1")
    launching = machine.begin("a")
    until(lambda: machine.status().get("phase") == "configuring")
    machine.launch("stop") if how == "stop" else launching.send_signal(how)
    assert launching.wait() == (1 if how == "stop" else 130)
    machine.assert_clean()


def test_foreground_tells_systemd_and_stops_on_sigterm(machine):
    machine.config()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0launch-test-{os.getpid()}")
        process = machine.begin("a", "--foreground", env={"NOTIFY_SOCKET": f"@launch-test-{os.getpid()}"})
        until(lambda: b"READY=1" in systemd.recv(1000))
    assert "NOTIFY_SOCKET" not in machine.facts()["env"]
    process.terminate()
    assert "Resolved architecture" in process.communicate()[0]
    assert process.returncode == 0
    machine.assert_clean()


def test_no_wait_returns_while_it_starts(machine):
    machine.config("a", "FAKE_DELAY=99")
    machine.launch("a", "--no-wait")
    assert machine.status()["state"] == "starting"


def test_a_strangers_listener_is_never_taken_for_ours(machine):
    machine.config("a", f"PORT={(port := free_port())}", "FAKE_DELAY=99")
    with socket.create_server(("127.0.0.1", port)):
        assert f"pid {os.getpid()}" in machine.launch("a", code=75).stderr
    launching = machine.begin("a")
    until(lambda: machine.status().get("phase") == "configuring")
    with socket.create_server(("127.0.0.1", port)):
        assert "not by our engine" in launching.communicate()[1]
    assert launching.returncode == 1


def test_an_embedding_model_is_ready_with_an_embedding(machine):
    machine.config("a", "FAKE_EMBEDS=1", "LAUNCH_WARMUP=2")
    assert "is ready" in machine.launch("a").stdout


def test_with_a_router_the_token_has_to_come_through_it(machine):
    router = f"SERVICE_ROUTER_CMD={ENGINE} serve tiny --host 127.0.0.1 --port {(port := free_port())}"
    machine.config(
        "a", router, f"LAUNCH_ROUTER_URL=http://127.0.0.1:{port}", "FAKE_STATUS=400", "SERVICE_ROUTER_ENV_FAKE_STATUS="
    )
    assert f"is ready at http://127.0.0.1:{port}" in machine.launch("a").stdout


def test_values_are_utf8_in_any_locale(machine):
    machine.config("a", "FAKE_SAYS=Geë 띄암")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "Geë 띄암" in machine.launch("show", "a", env=ascii_only).stdout
    machine.launch("a", env=ascii_only)
    assert "Geë 띄암" in machine.launch("logs").stdout


def test_dry_run_starts_nothing(machine):
    machine.config("a", "SEED=1")
    assert "--seed 1" in machine.launch("a", "--dry-run").stdout
    assert (machine.json("runs"), machine.processes()) == ([], [])


def test_secrets_reach_the_engine_and_nothing_else(machine):
    machine.write("secrets.env", "_RAW=hunter2-key\nAPI_KEY=${_RAW}\n# OLD_TOKEN=hunter2-old\n")
    machine.config("a", "LAUNCH_USE=../secrets.env", "DB=x://u:${DB_PASSWORD}@h", "FAKE_SAYS=key is ${API_KEY}")
    options, env = ("a", "--set", "MY_SECRET=hunter2-set"), {"HF_TOKEN": "hunter2-hub", "DB_PASSWORD": "hunter2-db"}
    results = [machine.launch(command, *options, env=env) for command in ("up", "show", "explain", "check")]
    seen = machine.facts()["env"]
    assert [seen[name] for name in ("VLLM_API_KEY", "HF_TOKEN", "MY_SECRET")] == [
        "hunter2-key",
        "hunter2-hub",
        "hunter2-set",
    ]
    assert "other settings" in machine.launch(*options, env=env | {"HF_TOKEN": "rotated"}, code=75).stderr
    command_lines = machine.command_lines()
    results += [machine.launch(*line.split(), env=env) for line in ("runs a --json", "logs", "export shell a", "stop")]
    stored = [path.read_text() for path in machine.state.rglob("*") if path.is_file()]
    for text in (*stored, *command_lines, *(result.stdout + result.stderr for result in results)):
        assert "hunter2" not in text
    assert "needs the secret" in machine.launch("restart", "a", code=2).stderr
    machine.launch("restart", "a", env=env | {"MY_SECRET": "again"})
    assert machine.facts()["env"]["VLLM_API_KEY"] == "hunter2-key"
