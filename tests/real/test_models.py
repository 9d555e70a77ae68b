"""Real vLLM off the usual path: another kind of model, no metrics, a pause, and weights that are NaN."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from harness import until

from launcher.demo.install import MODEL
from launcher.engines.registry import QUIET
from launcher.plan.machine import demo_dir

RUN = "vllm"
FETCH = """
import os, sys; from huggingface_hub import hf_hub_download, list_repo_files
names = [name for name in list_repo_files(sys.argv[1]) if name.endswith((".json", ".txt", ".safetensors"))]
(folder,) = {os.path.dirname(hf_hub_download(sys.argv[1], name)) for name in names if "/" not in name}
"""
SPOIL = """
import shutil; from safetensors.torch import load_file, save_file
folder = shutil.copytree(folder, sys.argv[2])
weights = load_file(f"{folder}/model.safetensors")
weights["model.norm.weight"].fill_(float("nan"))
save_file(weights, f"{folder}/model.safetensors", {"format": "pt"})
"""


def in_demo(script, *arguments):
    command = [demo_dir() / "bin/python", "-c", f"{script}\nprint(folder)", *arguments]
    return subprocess.check_output(command, env=os.environ | QUIET, text=True).strip()


def start(demo, *settings, code=0):
    return demo.launch(RUN, "--gpus", "none", *(word for setting in settings for word in ("--set", setting)), code=code)


def test_a_reranker_is_probed_by_reranking(demo):
    start(demo, f"MODEL={in_demo(FETCH, 'cross-encoder/ms-marco-MiniLM-L6-v2')}", "MAX_MODEL_LEN=512", "DTYPE=float32")
    # The example of its model card, whose scores are 8.61 and -4.32.
    documents = [
        "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
        "Berlin is well known for its museums.",
    ]
    answer = demo.post("/v1/rerank", RUN, query="How many people live in Berlin?", documents=documents).json()
    assert [result["relevance_score"] for result in answer["results"]] == pytest.approx([8.61, -4.32], abs=0.05)
    log = next(demo.state.glob("runs/*/engine.log"))
    until(lambda: log.read_text().count('/v1/rerank?launch-probe HTTP/1.1" 200') > 4, 90)
    assert demo.story(RUN) == ["starting", "ready"]
    assert demo.json("runs", RUN)["live_warnings"] == {}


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
    core = next(child.pid for child in psutil.Process(demo.pid(name=RUN)).children() if "Core" in child.name())
    os.kill(core, signal.SIGKILL)
    assert demo.reaches("failed", RUN, 90)["reason"].startswith(
        f"the engine's core (pid {core}) was killed by signal 9"
    )


def test_weights_that_are_nan_fail_the_start(demo):
    failed = start(demo, f"MODEL={in_demo(FETCH + SPOIL, MODEL, demo.folder / 'spoilt')}", code=1)
    assert "as it does when its logits are NaN" in failed.stderr
