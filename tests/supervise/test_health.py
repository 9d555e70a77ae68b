import json
import os
import signal
import subprocess
import threading
from pathlib import Path

import pytest
from harness import PROXY, free_port, until

from launcher.engines.dspark.health import DraftHealth

OWN_PROXY = (
    PROXY,
    "SERVICE_PROXY_CMD=",
    "FAKE_OWN_PROXY=1",
    "VLLM_DSPARK_REMOTE_STATS_FILE=${LAUNCH_RUN_DIR}/stats.json",
)


def checks_pass(machine, count=5):
    """Returns once the supervisor has probed this many more times."""
    goal = machine.facts()["counters"]["request_success_total"] + count
    until(lambda: machine.facts()["counters"]["request_success_total"] >= goal)


def degrades_under_load(machine):
    url = machine.status()["url"]
    return until(lambda: machine.post(url=url, max_tokens=100) and machine.status()["reason"])


@pytest.mark.parametrize("victim", ["core", "engine"])
def test_a_frozen_engine_is_restarted_with_evidence(machine, victim):
    # A core without its title is left to the probes, as one that hangs is.
    machine.config("a", "LAUNCH_HEALTH_TIMEOUT=1", "LAUNCH_HEALTH_FAILURES=2", "FAKE_CORE_TITLE=python")
    machine.launch("a")
    os.kill(frozen := machine.pid(victim), signal.SIGSTOP)
    machine.reaches("ready", restarts=1)
    evidence = json.loads(Path(machine.json("runs", "a")["evidence"][0]).read_text())
    assert "no token in 2 probes" in evidence["reason"] or f"server (pid {frozen}) is stopped" in evidence["reason"]
    assert [entry["state"] for entry in evidence["processes"] if entry["pid"] == frozen] == ["T"]
    assert "Resolved architecture: StandIn" in evidence["logs"]["engine"]


def test_a_busy_engine_is_never_restarted(machine):
    machine.config("a", "LAUNCH_HEALTH_TIMEOUT=2", "LAUNCH_HEALTH_FAILURES=1")
    machine.launch("a")
    request = threading.Thread(target=machine.post, kwargs={"max_tokens": 14, "pause": 0.3})
    request.start()
    until(lambda: machine.facts()["counters"]["num_requests_running"])
    machine.knobs(probes_wait=5)
    until(lambda: machine.facts()["counters"]["generation_tokens_total"] > 12)
    machine.knobs()
    request.join()
    assert machine.story() == ["starting", "ready"]


def test_probes_work_with_a_key_and_tls_and_ignore_proxies(machine):
    key, certificate = machine.folder / "key.pem", machine.folder / "cert.pem"
    request = f"openssl req -x509 -newkey ed25519 -nodes -subj /CN=gpu1 -keyout {key} -out {certificate}"
    subprocess.run(request.split(), check=True, capture_output=True)
    machine.config("a", "API_KEY=hunter2", f"SSL_KEYFILE={key}", f"SSL_CERTFILE={certificate}")
    machine.launch("a", env=dict.fromkeys(("https_proxy", "ALL_PROXY"), f"http://127.0.0.1:{free_port()}"))
    checks_pass(machine, 2)
    assert machine.status()["url"].startswith("https://")
    assert machine.post(max_tokens=1).status_code == 401
    assert "127.0.0.1" in machine.facts()["env"]["no_proxy"]


@pytest.mark.parametrize("lacking", ["", "request_success_total"])
def test_an_idle_engine_and_our_probes_raise_no_alarm(machine, lacking):
    machine.config("a", PROXY, "FAKE_NO_DRAFTS=1", f"FAKE_LACKS_METRIC={lacking}", "LAUNCH_HEALTH_INTERVAL=0.02")
    machine.launch("a")
    checks_pass(machine, 60)
    assert machine.story() == ["starting", "ready"]


@pytest.mark.parametrize(
    ("knobs", "reason"),
    [
        ({"no_drafts": 1}, "drafts have stopped"),
        ({"rejects_drafts": 1}, "acceptance has collapsed"),
        ({"log_line": "remote DSpark circuit breaker open"}, "circuit breaker open"),
    ],
)
def test_drafter_trouble_degrades_and_passes_by_itself(machine, knobs, reason):
    machine.config("a", *OWN_PROXY)
    machine.launch("a")
    machine.knobs(**knobs)
    assert reason in degrades_under_load(machine)
    machine.launch("status", code=1)
    machine.knobs()
    assert machine.reaches("ready")["restarts"] == 0
    until(lambda: "20% accepted" in machine.launch("status").stdout or not machine.post(max_tokens=100))


def test_a_frozen_proxy_degrades_and_is_replaced(machine):
    machine.config("a", PROXY, "LAUNCH_HEALTH_TIMEOUT=3", "LAUNCH_HEALTH_FAILURES=2")
    machine.launch("a")
    engine = machine.pid()
    os.kill(proxy := machine.pid("proxy"), signal.SIGSTOP)
    until(lambda: machine.story()[2:] == ["degraded", "ready"])
    assert "proxy is frozen" in machine.launch("runs", "a").stdout
    assert machine.pid() == engine
    assert machine.pid("proxy") != proxy


def test_a_fall_back_at_the_start_degrades(machine):
    machine.config("a", *OWN_PROXY, "FAKE_SAYS=remote DSpark async mode off")
    machine.launch("a")
    checks_pass(machine, 2)
    assert "async mode off" in machine.reaches("degraded")["reason"]


def test_the_engines_own_proxy_is_watched_through_its_stats_file(machine):
    machine.config("a", *OWN_PROXY)
    machine.launch("a")
    stats = Path(machine.json("runs", "a")["dir"], "stats.json")
    proxy = machine.begin("600", command=("sleep",))
    good = {
        "rounds": 9,
        "counters": {"hellos": 1, "rounds_ok": 9},
        "async_proxy": {"mode": "process", "pid": proxy.pid},
    }
    stats.write_text(json.dumps(good))
    until(lambda: "rounds_ok 9" in machine.launch("status").stdout)
    proxy.send_signal(signal.SIGSTOP)
    assert "frozen" in machine.reaches("degraded")["reason"]
    proxy.send_signal(signal.SIGCONT)
    machine.reaches("ready")
    stats.write_text(json.dumps(good | {"disabled_reason": "identity mismatch"}))
    assert "identity mismatch" in machine.reaches("degraded")["reason"]
    proxy.kill()
    proxy.wait()


def test_short_requests_and_lookup_methods_are_given_room():
    model, lookup = DraftHealth("dspark"), DraftHealth("ngram")
    model.see_metrics({"generated": 500, "finished": 500})
    lookup.see_metrics({"generated": 100, "finished": 1})
    assert model.alarms == lookup.alarms == []
    lookup.see_metrics({"generated": 200, "finished": 1})
    assert lookup.alarms == ["tokens flow but drafts have stopped"]


@pytest.mark.parametrize(
    ("stats", "alarm"),
    [
        ({"rounds": 1024, "counters": {}}, "never connected"),
        ({"async_dead": True}, "is dead"),
        ({"counters": {"hellos": 1, "fallback_breaker": 3}}, "fail or fall back"),
    ],
)
def test_bad_stats(stats, alarm):
    health = DraftHealth("dspark", is_remote=True)
    health.see_stats(stats)
    assert alarm in health.alarms[0]
    health.see_stats({"rounds": 2048, "counters": {"hellos": 2, "rounds_ok": 5}})
    assert health.alarms == []


def test_logs_are_capped(machine):
    machine.config("a", "LAUNCH_LOG_MAX=20K", f"FAKE_LOG_LINE={'x' * 4000}", "LAUNCH_HEALTH_INTERVAL=0.02")
    machine.launch("a")
    checks_pass(machine, 30)
    machine.launch("stop")
    assert 0 < sum(path.stat().st_size for path in machine.state.glob("runs/*/engine.log*")) < 30_000
