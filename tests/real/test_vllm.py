import hashlib
import json
import os
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from harness import REPO, until
from standbys import crash_into_the_standby

from launcher.config import names
from launcher.config.expansion import fill
from launcher.engines.dspark import variables as dspark
from launcher.engines.registry import QUIET
from launcher.plan.compose import compose
from launcher.plan.machine import demo_dir

MAIN = "D-kv6-async-pack"
START = 400
PYTHON = demo_dir() / "bin/python"
PACKAGES = next(demo_dir().glob("lib/*/site-packages"), demo_dir())
# With a trailing space, the next token would be a near tie that the CPU's rounding decides.
REPEATING = {"prompt": " ".join(["red green blue"] * 6), "max_tokens": 48, "temperature": 0, "ignore_eos": True}


def metric(machine, name, run):
    return sum(map(float, re.findall(rf"^vllm:{name}\S* (\S+)", machine.get("/metrics", run).text, re.MULTILINE)))


def core(machine, run):
    return next(child.pid for child in psutil.Process(machine.pid(name=run)).children() if "Core" in child.name())


def test_the_main_job(demo):
    demo.launch(MAIN)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    answer = demo.post("/v1/chat/completions", MAIN, messages=question, max_tokens=20, temperature=0).json()
    assert "Paris" in answer["choices"][0]["message"]["content"]
    sockets = (link for process in demo.processes() for link in process.net_connections())
    assert {link.laddr.ip for link in sockets if link.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    engine, proxy = demo.pid(name=MAIN), demo.pid("proxy", MAIN)
    os.kill(proxy, signal.SIGKILL)
    until(lambda: demo.story(MAIN)[2:4] == ["degraded", "ready"])
    assert (demo.pid(name=MAIN), demo.pid("proxy", MAIN) != proxy) == (engine, True)
    before = metric(demo, "spec_decode_num_accepted_tokens_total", MAIN)
    demo.post(name=MAIN, **REPEATING)
    assert metric(demo, "spec_decode_num_accepted_tokens_total", MAIN) > before + 20
    os.kill(engine, signal.SIGKILL)
    demo.reaches("ready", MAIN, START, restarts=1)
    assert demo.post(name=MAIN, **REPEATING).status_code == 200
    demo.launch("stop")
    demo.assert_clean()
    story = demo.launch("runs", MAIN).stdout
    assert re.search(r"degraded: proxy was killed.*ready.*restarting: engine was killed.*ready.*stopped", story, re.S)
    record = demo.json("runs", MAIN)
    assert (record["engine"]["version"], record["kv_cache_tokens"] > 200_000, len(record["model_revision"])) == (
        "0.33.0",
        True,
        40,
    )


def test_faults_that_health_hides(demo):
    run = "D-small"
    demo.launch(run, "--gpus", "none", "--set", "LAUNCH_HEALTH_TIMEOUT=8", "--set", "LAUNCH_DRAIN_TIMEOUT=0")
    demo.launch("hold")
    os.kill(demo.pid("proxy", run), signal.SIGSTOP)
    assert demo.post(name=run, **REPEATING).status_code == 200
    until(lambda: "circuit breaker open" in demo.status(run)["reason"])
    demo.launch("release")
    demo.reaches("ready", run, 90, restarts=0)

    with ThreadPoolExecutor() as pool:
        request = pool.submit(demo.post, name=run, prompt="Tell a story.", max_tokens=150, ignore_eos=True)
        until(lambda: metric(demo, "generation_tokens_total", run) and metric(demo, "kv_cache_usage_perc", run) > 0.003)
        demo.launch("restart")
        assert request.result().json()["usage"]["completion_tokens"] == 150

    os.kill(core(demo, run), signal.SIGSTOP)
    assert demo.get("/health", run).status_code == 200
    demo.reaches("ready", run, START, restarts=2)
    os.kill(core(demo, run), signal.SIGKILL)
    demo.reaches("ready", run, START, restarts=3)
    engine = demo.pid(name=run)
    os.kill(demo.pid("supervisor", run), signal.SIGKILL)
    demo.launch("ensure", run)
    assert demo.pid(name=run) == engine


def test_an_engine_from_a_standby_gives_the_same_tokens(demo):
    demo.launch(run := "D-small-standby", "--set", "DTYPE=float32")
    parked = crash_into_the_standby(demo, run, lambda: os.kill(core(demo, run), signal.SIGKILL))
    assert core(demo, run) in parked


@pytest.mark.long
def test_a_standby_has_the_overlay(demo, patched_core):
    overlay = f"LAUNCH_OVERLAYS=root/core.py={patched_core}"
    demo.launch(run := "vllm-small-standby", "--set", "DTYPE=float32", "--set", overlay)
    crash_into_the_standby(demo, run, lambda: os.kill(core(demo, run), signal.SIGKILL))
    assert demo.launch("logs", "-n", "0").stdout.count("Initializing a patched engine") == 2


def test_a_failed_start_names_the_cause_and_the_setting(demo):
    error = demo.launch("A-1m", code=1).stderr
    assert "greater than the derived max_model_len" in error
    assert "profiles/1m.env:2: MAX_MODEL_LEN=1048576" in error


@pytest.mark.long
def test_an_overlay_shows_inside_the_engine_core(demo, patched_core):
    def hashes():
        return {path: hashlib.sha256(path.read_bytes()).digest() for path in PACKAGES.glob("vllm/**/*.py")}

    target, patched, before = patched_core, demo.root / "core.py", hashes()
    labels = ["--label", f"a/{target}", "--label", f"b/{target}"]
    patch = demo.write(
        "core.patch",
        subprocess.run(["diff", "-u", *labels, PACKAGES / target, patched], capture_output=True, text=True).stdout,
    )
    demo.launch("overlay", "lock", demo.root / "lock.json", "--patch", patch)
    demo.write("profiles/mine.env", "LAUNCH_OVERLAY_LOCK=lock.json\n")
    runs = []
    for name in ("vllm", "vllm-mine"):
        demo.launch(name)
        runs.append(demo.status(name)["run_id"])
        is_patched = re.search(
            r"\(EngineCore pid=\d+\).*Initializing a patched engine", demo.launch("logs", "-n", "0").stdout
        )
        assert bool(is_patched) == (name == "vllm-mine")
        demo.launch("stop", "--now")
    assert hashes() == before
    assert [row["name"] for row in demo.json("diff", *runs) if row["section"].endswith("files")] == [target]

    demo.launch("overlay", "build", demo.root / "lock.json", "--out", demo.root / "built")
    built = ("vllm", "--set", "LAUNCH_OVERLAYS=root/built")
    other_engine = demo.root / "upgraded"
    (other_engine / "vllm/v1/engine").mkdir(parents=True)
    (other_engine / "vllm/__init__.py").touch()
    (other_engine / target).write_text((PACKAGES / target).read_text() + " ")
    assert f"{target} has drifted" in demo.launch(*built, "--set", f"PYTHONPATH={other_engine}", code=2).stderr
    for path, launch in ((patch, ("vllm-mine",)), (demo.root / "built/overlay" / target, built)):
        path.write_text(path.read_text() + " ")
        assert f"{path.name} has drifted" in demo.launch(*launch, code=2).stderr


@pytest.mark.long
def test_the_demo_sweep_in_a_bare_environment(demo):
    bare = {"PATH": None}
    report = demo.json("sweep", "demo", "--set", "SWEEP_ROUNDS=2", env=bare, code=0)
    assert [cell["ok"] for cell in report["cells"]] == [True] * 8
    for cell in report["cells"]:
        metrics = cell["metrics"]
        assert metrics["prefix_cache_hit_rate"] == 0
        assert ("acceptance" in metrics) == (cell["arm"] == "D")
        assert metrics["ms_per_round"] >= metrics["mean_tpot_ms"] > 0


def test_the_real_parser_accepts_every_config_with_every_profile(demo, monkeypatch):
    monkeypatch.setenv("LAUNCH_STATE", str(demo.state))
    commands = []
    for config in names.configs(REPO):
        for name in (config, *(f"{config}-{profile}" for profile in names.profiles(REPO))):
            composition = compose(names.Source(name, str(REPO), names.find_site(REPO)))
            assert composition.installation.catalogue
            errors = [finding.message for finding in composition.findings if finding.level == "error"]
            is_refused = name.endswith("-failover") and dspark.REMOTE in composition.plan.server.env
            assert ["can evict the first" in error for error in errors] == [True] * is_refused, (name, errors)
            commands.append([fill(word, {"LAUNCH_PORT": "8000"}) for word in composition.plan.server.argv[1:]])
    script = (
        "import json, sys; from vllm.entrypoints.cli import serve; parser = serve.FlexibleArgumentParser(); "
        "serve.ServeSubcommand().subparser_init(parser.add_subparsers()); "
        "print(len([parser.parse_args(words) for words in json.load(sys.stdin)]))"
    )
    said = subprocess.check_output(
        [PYTHON, "-c", script], input=json.dumps(commands), env=os.environ | QUIET, text=True
    )
    assert int(said.split()[-1]) == len(commands) > 80


@pytest.fixture(scope="session")
def divisible_model():
    """A folder with a model whose attention heads divide over two ranks."""
    script = (
        "from huggingface_hub import snapshot_download; print(snapshot_download('distilbert/distilgpt2', "
        "allow_patterns=['config.json', 'model.safetensors', 'tokenizer*', 'vocab.json', 'merges.txt']))"
    )
    return subprocess.check_output([PYTHON, "-c", script], env=os.environ | QUIET, text=True).strip()


@pytest.fixture
def two_ranks(divisible_model, private_network, demo, nodes):
    """In a network of its own, since torch listens for the other ranks on every address."""
    profile = (
        f"MODEL={divisible_model}\nMAX_MODEL_LEN=512\nVLLM_CPU_OMP_THREADS_BIND=nobind\nGPU_MEMORY_UTILIZATION=0.2\n"
    )
    demo.write("profiles/gpt.env", profile + "LAUNCH_UNSET=VLLM_ENABLE_V1_MULTIPROCESSING\n")
    return "vllm-nodes-gpt"


@pytest.mark.long
def test_two_ranks_over_ssh(two_ranks, demo):
    demo.launch(run := two_ranks)
    assert demo.post(name=run, prompt="Hello", max_tokens=8, ignore_eos=True).json()["usage"]["completion_tokens"] == 8
    os.kill(demo.pid("rank1", run), signal.SIGKILL)
    demo.reaches("ready", run, START, restarts=1)
    assert "restarting: rank1 on node1: was killed" in demo.launch("runs", run).stdout
    assert demo.post(name=run, prompt="Hello", max_tokens=8).status_code == 200
    demo.launch("stop")
    demo.assert_clean()


@pytest.mark.long
def test_each_rank_has_a_standby_on_its_node(two_ranks, demo):
    demo.launch(run := f"{two_ranks}-standby", "--set", "DTYPE=float32")
    parked = crash_into_the_standby(demo, run, lambda: os.kill(demo.pid("rank1", run), signal.SIGKILL))
    for rank in ("engine", "rank1"):
        workers = re.findall(r"Worker_TP\d pid=(\d+)", demo.launch("logs", "--process", rank, "-n", "0").stdout)
        assert int(workers[-1]) in parked
