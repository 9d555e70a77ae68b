"""What the launcher makes of an engine's log lines and stats. The gpu-* logs are vLLM 0.33.0's, from an H200."""

import pytest
from harness import REPO

from launcher.engines.dspark.health import DraftHealth
from launcher.engines.vllm.log import diagnose

LOGS = REPO / "tests/fixtures/logs"
CACHE = "/home/ops/.cache/vllm/torch_compile_cache"
THROUGH_THE_CACHE = f'  File "{CACHE}/9be4407897/rank_0_0/inductor_cache/x.py", line 9, in call\n'
ECHO = "RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {}\n"
DRAFTS = {"generated": 24, "finished": 1, "drafts": 10, "drafted": 30, "accepted": 12}
EARLY = ["inspecting the model", "configuring", "starting the core", "setting up devices", "loading weights"]


@pytest.mark.parametrize(
    ("log", "later"),
    [
        ("gpu-compiled", ["compiling", "profiling memory", "capturing graphs", "warming up", "starting the server"]),
        ("gpu-eager", ["profiling memory", "warming up", "starting the server"]),
    ],
)
def test_the_phases_of_real_starts(machine, log, later):
    machine.config()
    machine.knobs(script=(LOGS / f"{log}.log").read_text(), delay=1)
    machine.launch("a")
    assert list(machine.json("runs", "a")["timings"]) == ["starting engine", *EARLY, *later, "verifying"]


def test_a_real_kv_cache_that_is_too_large():
    found = diagnose((LOGS / "gpu-kv-size.log").read_text())
    assert found.cause.startswith("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 279.60 GiB")
    assert "KV_CACHE_MEMORY_BYTES" in found.keys


@pytest.mark.parametrize(
    "prefix",
    [
        "",
        "(EngineCore pid=7) ERROR 12-25 08:24:43 [core.py:9] ",
        "\x1b[1;36m(VllmWorker rank=0 pid=7)\x1b[0;0m ERROR 12-25 08:24:43 [multiproc_executor.py:9] ",  # 0.10
    ],
    ids=["bare", "core", "worker"],
)
@pytest.mark.parametrize(
    ("log", "cause", "advice"),
    [
        (f"{THROUGH_THE_CACHE}KeyError: 'cubin'\n", "KeyError: 'cubin'", f"Delete {CACHE},"),
        (f"FileNotFoundError: No such file: '{CACHE}/9b/x.json'\n", "FileNotFoundError", f"Delete {CACHE},"),
        (f"{THROUGH_THE_CACHE}torch.OutOfMemoryError: CUDA out of memory\n", "torch.Out", "less memory"),
        (
            "torch.AcceleratorError: CUDA error: the provided PTX was compiled with an unsupported toolchain.\n",
            "torch.AcceleratorError",
            "driver is too old",
        ),
        ("Rank 0 scheduler is dead.\nExit code: -9\nEOFError: \n", "Exit code: -9", "Host memory"),
        ("Worker proc VllmWorker-1 died unexpectedly (exit code: -9), shutting down\n", "Worker proc", "Host memory"),
        (ECHO.replace("{}", "{'EngineCore_DP0': -9}"), "RuntimeError", "Host memory"),
    ],
    ids=["cache-frame", "cache-file", "memory-in-cache", "ptx", "sglang-worker", "worker", "core"],
)
def test_advice_for_failures_from_the_field(prefix, log, cause, advice):
    found = diagnose("".join(prefix + line for line in log.splitlines(keepends=True)) + ECHO)
    assert found.cause.startswith(cause)
    assert advice in found.advice


def test_a_cache_that_was_merely_used_is_not_blamed():
    found = diagnose((LOGS / "gpu-compiled.log").read_text() + "KeyError: 'rope'\n")
    assert (found.cause, found.advice) == ("KeyError: 'rope'", "")


@pytest.mark.parametrize("evidence", ["drafts", "line"])
def test_newer_evidence_outranks_an_unchanged_stats_file(evidence):
    health, stats = DraftHealth("dspark", is_remote=True), {"rounds": 9, "counters": {"hellos": 1}, "async_dead": True}
    health.see_stats(stats)
    assert (health.alarms, health.needs_traffic) == (["the engine's proxy process is dead"], True)
    if evidence == "drafts":
        health.see_metrics(DRAFTS)
    else:
        health.see_line("remote DSpark proxy process running")
    health.see_stats(dict(stats))
    assert health.alarms == []
    health.see_stats(stats | {"rounds": 1033})
    assert health.alarms == ["the engine's proxy process is dead"]


def test_local_drafts_do_not_vouch_for_the_remote_drafter():
    health = DraftHealth("dspark", is_remote=True, drafts_locally=True)
    health.see_stats({"rounds": 1024, "counters": {"rounds_failed": 1024}})
    health.see_metrics(DRAFTS)
    assert len(health.alarms) == 2


@pytest.mark.parametrize(("failed", "is_alarm"), [(400, False), (600, True)])
def test_a_failed_round_counts_once(failed, is_alarm):
    health = DraftHealth("dspark", is_remote=True)
    counters = {"hellos": 1, "rounds_ok": 1000 - failed, "rounds_failed": failed, "fallback_timeout": failed}
    health.see_stats({"rounds": 1000, "counters": counters})
    assert bool(health.alarms) == is_alarm


def test_the_repeated_hello_warning_is_an_alarm():
    health = DraftHealth("dspark", is_remote=True)
    health.see_line("WARNING [client.py:7] remote DSpark connect/HELLO still failing after 8 attempts")
    assert "still failing" in health.alarms[0]
