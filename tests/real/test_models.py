"""Real vLLM off the usual path: another kind of model, no metrics, and a pause."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import until
from real_vllm import core, fetched

RUN = "vllm"


def start(demo, *settings, code=0):
    return demo.launch(RUN, "--gpus", "none", *(word for setting in settings for word in ("--set", setting)), code=code)


def test_a_reranker_is_probed_by_reranking(demo):
    start(demo, f"MODEL={fetched('cross-encoder/ms-marco-MiniLM-L6-v2')}", "MAX_MODEL_LEN=512", "DTYPE=float32")
    # The example of its model card, whose scores are 8.61 and -4.32.
    documents = [
        "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
        "Berlin is well known for its museums.",
    ]
    answer = demo.post("/v1/rerank", RUN, query="How many people live in Berlin?", documents=documents).json()
    assert [result["relevance_score"] for result in answer["results"]] == pytest.approx([8.61, -4.32], abs=0.05)
    log = next(demo.state.glob("runs/*/engine.log"))
    probe = '/v1/rerank?launch-probe HTTP/1.1" 200'
    of_the_start = log.read_text().count(probe)
    until(lambda: log.read_text().count(probe) > of_the_start + 1, 90)
    until(lambda: demo.json("runs", RUN)["traffic"]["requests"] == 1, 90)
    assert demo.story(RUN) == ["starting", "ready"]
    record = demo.json("runs", RUN)
    assert record["live_warnings"] == {}
    assert [check["verdict"] for check in record["verification"]["checks"]] == ["passed", "passed"]


@pytest.mark.long
def test_without_metrics_it_may_be_busy_or_paused_and_a_killed_core_is_named(demo):
    settings = ("DISABLE_LOG_STATS=1", "MAX_NUM_SEQS=1", "VLLM_SERVER_DEV_MODE=1", "LAUNCH_MAX_RESTARTS=0")
    start(demo, *settings, "LAUNCH_HEALTH_TIMEOUT=3", "LAUNCH_HEALTH_FAILURES=2")
    assert list(demo.json("runs", RUN)["live_warnings"]) == ["metrics"]
    url, log = demo.status(RUN)["url"], next(demo.state.glob("runs/*/engine.log"))
    with ThreadPoolExecutor() as pool:
        pool.submit(demo.post, url=url, prompt="Tell a story.", max_tokens=2000, ignore_eos=True)
        goal = log.read_text().count("GET /metrics") + 10  # five checks, whose probes wait behind that request
        until(lambda: log.read_text().count("GET /metrics") >= goal, 120)
        assert demo.post("/pause", url=url).status_code == 200
    until(lambda: demo.status(RUN)["health"]["asleep"])
    demo.post("/resume", url=url)
    until(lambda: demo.status(RUN)["health"]["serving"])
    assert demo.status(RUN)["restarts"] == 0
    os.kill(killed := core(demo, RUN), signal.SIGKILL)
    assert demo.reaches("failed", RUN, 90)["reason"].startswith(
        f"the engine's core (pid {killed}) was killed by signal 9"
    )
