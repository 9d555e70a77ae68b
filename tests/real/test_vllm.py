import hashlib
import json
import os
import re
import signal
import subprocess

import pytest
from harness import REPO
from real_vllm import PYTHON, START, core
from standbys import crash_into_the_standby

from launcher.config import names
from launcher.config.expansion import fill
from launcher.engines.dspark import variables as dspark
from launcher.engines.registry import QUIET
from launcher.plan.compose import compose
from launcher.plan.machine import demo_dir

PACKAGES = next(demo_dir().glob("lib/*/site-packages"), demo_dir())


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
    for config in names.configs(REPO).keys() - {"sglang"}:
        for name in (config, *(f"{config}-{profile}" for profile in names.profiles(REPO))):
            composition = compose(names.Source(name, str(REPO), names.find_site(REPO)))
            assert composition.installation.catalogue
            errors = [finding.message for finding in composition.findings if finding.level == "error"]
            is_refused = name.endswith(("-failover", "-pd")) and dspark.REMOTE in composition.plan.ranks[0].env
            assert ["can evict the first" in error for error in errors] == [True] * is_refused, (name, errors)
            late = dict.fromkeys(("LAUNCH_PORT", "LAUNCH_PORT_DECODE"), "8000") | {"LAUNCH_DEVICE": "cpu"}
            commands.append([fill(word, late) for word in composition.plan.ranks[0].argv[1:]])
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
