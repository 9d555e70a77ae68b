"""Health that never kills a healthy engine, and misses no sick one. On the stand-in."""

import contextlib
import json
import os
import re
import signal
import threading
from pathlib import Path

import httpx
import pytest
from harness import is_alive, until

IMPATIENT = ("LAUNCH_HEALTH_TIMEOUT=1", "LAUNCH_HEALTH_FAILURES=2")
SLOW_REAPER = "FAKE_REAPS_AFTER=1"  # before Linux 6.15, only the zombie tells its signal
http = httpx.Client(trust_env=False, verify=False, timeout=30)


def stored(machine):
    """The status without a command's cost."""
    return json.loads(max(machine.state.glob("runs/*/status.json")).read_text())


def health(machine):
    return stored(machine).get("health") or {}


def read(path):
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""


def facts(url):
    return http.get(f"{url}/facts").json()


def requests(url):
    return facts(url)["requests"]


def checks_pass(url, count=3):
    """A check reads the metrics at most twice."""
    goal = requests(url).get("/metrics", 0) + 2 * count
    until(lambda: requests(url).get("/metrics", 0) >= goal)


@contextlib.contextmanager
def busy(machine, url, **body):
    def work():
        while not done.wait(0.01):
            with contextlib.suppress(httpx.HTTPError):
                machine.post(url=url, max_tokens=5, pause=0.02, **body)

    done = threading.Event()
    threading.Thread(target=work, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def restart_reason(machine):
    until(lambda: stored(machine)["restarts"])
    return next(event["reason"] for event in machine.json("runs", "a")["events"] if event.get("state") == "restarting")


def up(machine, *lines):
    machine.config("a", *lines)
    machine.launch("a")
    return stored(machine)["url"]


@pytest.mark.parametrize(("down", "wake"), [("/sleep", "/wake_up"), ("/pause", "/resume"), ("/sleep", "/resume")])
def test_a_sleeper_is_left_alone_and_shown(machine, down, wake):
    url = up(machine, "VLLM_SERVER_DEV_MODE=1", *IMPATIENT)
    machine.post(down, url=url)
    until(lambda: health(machine).get("asleep"))
    probes = requests(url)["/v1/completions"]
    checks_pass(url)
    assert (requests(url)["/v1/completions"], health(machine)["serving"]) == (probes, False)
    machine.post(wake, url=url)
    until(lambda: health(machine)["serving"] and not health(machine)["asleep"])
    assert stored(machine)["restarts"] == 0


@pytest.mark.parametrize(
    ("kind", "path", "old_errors"),
    [
        ("rerank", "/v1/rerank", ""),
        ("rerank", "/v1/rerank", "1"),
        ("embed", "/v1/embeddings", "1"),
        ("classify", "/classify", ""),
        ("reward", "/pooling", ""),
        ("speech", "/v1/audio/transcriptions", ""),
    ],
)
def test_each_kind_of_model_is_made_to_compute(machine, kind, path, old_errors):
    url = up(machine, f"FAKE_KIND={kind}", f"FAKE_OLD_ERRORS={old_errors}", "LAUNCH_WARMUP=2")
    until(lambda: requests(url)[path] > 6)
    assert (stored(machine)["state"], stored(machine)["live_warnings"]) == ("ready", {})
    machine.knobs(status=500)
    until(lambda: f"{path} answered 500" in stored(machine)["reason"])


def test_an_unknown_kind_falls_back_to_health_with_a_warning(machine):
    url = up(machine, "FAKE_KIND=weather")
    until(lambda: requests(url).get("/health", 0) > 4)
    assert stored(machine)["state"] == "ready"
    assert "Only /health is checked" in stored(machine)["live_warnings"]["probe"]


def test_a_text_model_that_refuses_is_not_taken_for_an_unknown_kind(machine):
    machine.config("a", "FAKE_STATUS=400")
    assert "/v1/completions answered 400" in machine.launch("a", code=1).stderr


def test_without_metrics_a_working_engine_is_spared_and_a_still_one_is_not(machine):
    url = up(machine, "DISABLE_LOG_STATS=1", *IMPATIENT)
    with busy(machine, url):
        machine.knobs(probes_wait=60)
        checks_pass(url, 3)
        assert (stored(machine)["restarts"], stored(machine)["state"]) == (0, "ready")
    assert "no metrics" in stored(machine)["live_warnings"]["metrics"]
    assert "no token in 2 probes" in restart_reason(machine)


def test_a_frozen_rank_is_seen_beside_a_busy_one(machine):
    url = up(machine, "FAKE_RANKS=2", 'FAKE_GAUGES={"kv_cache_usage_perc": 0.6}', *IMPATIENT)
    assert until(lambda: health(machine).get("kv_usage")) == 0.6
    with busy(machine, url, rank=0):
        machine.knobs(frozen_rank=1)
        assert "data-parallel rank 1: /v1/completions gave no answer" in restart_reason(machine)


def test_a_rank_that_probes_cannot_reach_degrades_when_its_requests_stand_still(machine):
    url = up(machine, "FAKE_RANKS=2", "FAKE_IGNORES_RANK=1", "FAKE_FROZEN_RANK=1")
    checks_pass(url)
    assert stored(machine)["state"] == "ready"
    with busy(machine, url, rank=1):
        until(lambda: "rank 1: it has requests and makes no progress" in stored(machine)["reason"])
        machine.knobs(frozen_rank=None)
        until(lambda: stored(machine)["state"] == "ready")


@pytest.mark.parametrize(
    "knobs", [{"gauges": '{"num_requests_running": "+Inf"}'}, {"drips": "body"}, {"drips": "headers"}], ids=str
)
def test_no_reply_can_break_a_stop(machine, knobs):
    up(machine, "LAUNCH_DRAIN_TIMEOUT=1", "LAUNCH_HEALTH_TIMEOUT=2")
    engine = stored(machine)["processes"][0]["pid"]
    machine.knobs(**knobs)
    assert machine.begin("stop").wait(30) == 0
    assert (is_alive(engine), stored(machine)["state"]) == (False, "stopped")


def test_health_checks_go_on_while_metrics_drip(machine):
    url = up(machine, "LAUNCH_HEALTH_TIMEOUT=0.5", "LAUNCH_HEALTH_FAILURES=99")
    machine.knobs(drips="body")
    goal = requests(url)["/v1/completions"] + 3
    until(lambda: requests(url)["/v1/completions"] >= goal)


def signal_core(url, number):
    checks_pass(url, 1)
    os.kill(core := facts(url)["core"], number)
    return core


@pytest.mark.parametrize(
    ("number", "lingers", "how"),
    [
        (signal.SIGKILL, 0, "killed by signal 9, not from the kernel's OOM killer"),
        (signal.SIGSEGV, 600, "killed by signal 11 (Segmentation fault)"),
    ],
)
def test_a_killed_core_is_named_without_waiting_for_probes(machine, number, lingers, how):
    url = up(machine, f"FAKE_OUTLIVES_CORE={lingers}", SLOW_REAPER, "LAUNCH_HEALTH_FAILURES=999")
    core = signal_core(url, number)
    assert restart_reason(machine).startswith(f"the engine's core (pid {core}) was {how}")


def test_a_core_that_is_killed_while_it_loads_is_named(machine):
    machine.config("a", "FAKE_DELAY=600", SLOW_REAPER)
    start = machine.begin("a")
    log = until(lambda: next(machine.state.glob("runs/*/engine.log"), None))
    core = int(until(lambda: re.search(r"core (\d+)", log.read_text()))[1])
    watched = Path(f"/proc/{stored(machine)['supervisor']['pid']}/fdinfo")
    until(lambda: any(f"Pid:\t{core}\n" in read(info) for info in watched.iterdir()))
    os.kill(core, signal.SIGKILL)
    assert f"the engine's core (pid {core}) was killed by signal 9" in start.communicate()[1]


def test_a_stopped_core_ends_serving_without_waiting_for_probes(machine):
    url = up(machine, "LAUNCH_HEALTH_TIMEOUT=600")
    assert health(machine).get("serving", True)
    core = signal_core(url, signal.SIGSTOP)
    until(lambda: health(machine).get("serving") is False)
    assert restart_reason(machine).startswith(f"the engine's core (pid {core}) is stopped")
    until(lambda: health(machine)["serving"])


def test_under_a_hold_a_stopped_core_only_degrades_until_it_goes_on(machine):
    url = up(machine, "LAUNCH_HEALTH_TIMEOUT=600")
    machine.launch("hold")
    core = signal_core(url, signal.SIGSTOP)
    until(lambda: stored(machine)["state"] == "degraded" and not health(machine)["serving"])
    os.kill(core, signal.SIGCONT)
    until(lambda: stored(machine)["state"] == "ready" and health(machine)["serving"])
    assert stored(machine)["restarts"] == 0


def test_serving_ends_with_the_first_failed_probe(machine):
    up(machine, "LAUNCH_HEALTH_FAILURES=999")
    machine.knobs(status=500)
    until(lambda: stored(machine)["state"] == "degraded")
    until(lambda: health(machine).get("serving") is False)
    machine.knobs()
    until(lambda: health(machine)["serving"])


def test_latency_leaves_our_probes_out(machine):
    url = up(machine)
    checks_pass(url)
    assert (health(machine)["ttft_ms"], health(machine)["tpot_ms"]) == (None, None)
    until(lambda: machine.post(url=url, max_tokens=3, pause=0.02, ttft=50) and health(machine)["ttft_ms"])
    checks_pass(url)
    assert (health(machine)["ttft_ms"], health(machine)["tpot_ms"]) == (50_000, 20)


def test_a_start_without_progress_says_so(machine):
    machine.config("a", "FAKE_DELAY=600", "FAKE_SAYS=vLLM is using nccl==2.27", "LAUNCH_START_TIMEOUT=12")
    start = machine.begin("a")
    until(lambda: list(machine.state.glob("runs/*/status.json")))
    warning = until(lambda: stored(machine).get("live_warnings", {}).get("stall"))
    for said in (warning, start.communicate()[1]):
        assert "no output, CPU or I/O for over 3" in said
        assert "vLLM is using nccl==2.27" in said
        assert "NCCL_DEBUG=INFO" in said


@pytest.mark.parametrize("line", ["FAKE_TOKEN_IDS=0", "FAKE_TOKEN_IDS=5 0 0 0 0 0 0 0", "FAKE_WORD=!"])
def test_an_engine_that_answers_only_exclamation_marks_fails_its_start(machine, line):
    machine.config("a", line)
    assert "!!!!" in machine.launch("a", code=1).stderr.replace(" ", "")


@pytest.mark.parametrize(
    ("kind", "knobs", "sign"), [("generate", {"token_ids": "0"}, "!!!!"), ("embed", {"nan": 1}, "NaN")]
)
def test_garbage_that_sets_in_later_degrades_until_it_passes(machine, kind, knobs, sign):
    up(machine, f"FAKE_KIND={kind}")
    machine.knobs(**knobs)
    until(lambda: sign in stored(machine)["reason"])
    machine.knobs()
    until(lambda: stored(machine)["state"] == "ready")
    assert stored(machine)["restarts"] == 0


def test_repetition_is_an_alarm_only_where_this_plan_did_better(machine):
    for ids in ("7", "1 2 3 4 5", "5 4 3 9"):
        machine.knobs(token_ids=ids)
        checks_pass(up(machine), 1)
        assert stored(machine)["state"] == "ready"
        machine.launch("stop", "--now")
    machine.knobs(token_ids="7")
    reason = machine.launch("a", code=1).stderr
    assert "w7 w7" in reason
    assert "w1 w2" in reason


def test_an_engine_that_answers_without_its_key_fails_its_start(machine):
    machine.config("a", "API_KEY=hunter2-hunter2", "FAKE_IGNORES_KEY=1")
    assert "answers without its API key" in machine.launch("a", code=1).stderr


def test_the_warm_up_can_have_a_long_prompt(machine):
    url = up(machine, "LAUNCH_WARMUP_PROMPT=4500")
    assert facts(url)["longest_prompt"] == 4500
    assert "warm-up with a long prompt" in stored(machine)["timings"]
