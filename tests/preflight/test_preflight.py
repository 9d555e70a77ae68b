"""The deep check, the fit and fetching, against a small imitation of vLLM. real/test_deep.py has vLLM itself."""

import json
import os

import pytest
from fake_nodes import FakeNodes
from imitation import GIB, SHARDS, Bench

from launcher.errors import ConfigError, Findings, LaunchError
from launcher.preflight import deep, fit, problems
from launcher.preflight.sandbox import harmless


@pytest.fixture
def bench(machine, composed):
    return Bench(machine, composed)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["MAX_MODEL_LEN=9000"], "error: configs/a.env:2: MAX_MODEL_LEN=9000: vLLM refuses it: max_model_len is"),
        (["EXTRA_ARGS=--max_model_len=9000"], "error: configs/a.env:2: MAX_MODEL_LEN=9000: vLLM refuses"),
        (["MAX_NUM_SEQS=2", "QUANTIZATION=awq"], "error: configs/a.env:3: QUANTIZATION=awq: vLLM refuses"),
        (["ENABLE_AUTO_TOOL_CHOICE=1", "TOOL_CALL_PARSER=qwen3-coder"], "Did you mean qwen3_coder?"),
        (["MODEL=acme/tyni"], "error: configs/a.env:2: MODEL=acme/tyni: it is no folder, and the hub answers 404"),
        (["LORA_MODULES=sql=/no/adapter", "ENABLE_LORA=1"], "a.env:2: LORA_MODULES=sql=/no/adapter: there is no such"),
        (["SSL_CERTFILE=none.pem"], "error: configs/a.env:2: SSL_CERTFILE=none.pem: the engine cannot read it"),
        (["VLLM_RPC_BASE_PATH=/no/folder"], "error: configs/a.env:2: VLLM_RPC_BASE_PATH=/no/folder: vLLM's sockets"),
        (["MAX_NUM_SEQS=64", "MAX_NUM_BATCHED_TOKENS=8"], "error: configs/a.env:3: MAX_NUM_BATCHED_TOKENS=8: vLLM"),
        (["ENABLE_SLEEP_MODE=1", "VLLM_TARGET_DEVICE=cpu"], "error: configs/a.env:2: ENABLE_SLEEP_MODE: vLLM refuses"),
        # What a GPU might take, and our own failures:
        (["ENABLE_SLEEP_MODE=1"], "warning: configs/a.env:2: ENABLE_SLEEP_MODE: only a start on the GPU can tell"),
        (["MAX_NUM_SEQS=4096"], "warning: configs/a.env:2: MAX_NUM_SEQS=4096: only a start on the GPU can tell"),
        (["SPECULATIVE_CONFIG__METHOD=dspark"], "warning: configs/a.env:2: SPECULATIVE_CONFIG="),
        (["HF_OVERRIDES=longer", "MAX_MODEL_LEN=9000"], "warning: configs/a.env:2: HF_OVERRIDES=longer: only"),
        (["FAKE_BUILD=dies"], "warning: The deep check was not finished: it was killed by signal 6"),
        (["FAKE_BUILD=imports"], "warning: The deep check was not finished: Cannot load"),
        (["MODEL=acme/tiny", "ENV_FAKE_HUB=/down"], "warning: configs/a.env:2: MODEL=acme/tiny: it is not here, and"),
    ],
)  # fmt: skip
def test_a_mistake_is_traced_to_its_line_and_only_a_certain_one_is_an_error(bench, lines, expected):
    (finding,) = bench.check(*lines)
    assert expected in finding


def test_what_needs_a_gpu_does_not_hide_a_mistake_behind_it(bench):
    findings = bench.check("ENABLE_SLEEP_MODE=1", "MAX_MODEL_LEN=9000")
    assert [finding.split(": ")[:2] for finding in findings] == [
        ["warning", "configs/a.env:2"],
        ["error", "configs/a.env:3"],
    ]


def test_the_engine_is_asked_with_its_own_variables_and_overlay_but_no_gpu_ray_or_leak(bench):
    source = (bench.packages / "vllm/config/whole.py").read_text()
    bench.machine.write("whole.py", source.replace("stock", "patched"))
    findings = bench.check(
        "LAUNCH_OVERLAYS=whole.py=vllm/config/whole.py", "SPECULATIVE_CONFIG__METHOD=any", "MINE=1",
        "DISTRIBUTED_EXECUTOR_BACKEND=ray", "API_KEY=hunter2-key",
    )  # fmt: skip
    assert "The patched model runner" in findings[0]
    args, env = bench.builds()[0].values()
    assert (env["MINE"], env["VLLM_API_KEY"], env["CUDA_VISIBLE_DEVICES"]) == ("1", "hunter2-key", "-1")
    assert args["distributed_executor_backend"] == "mp"
    assert env["VLLM_CACHE_ROOT"].startswith(str(bench.machine.state))
    assert bench.check("QUANTIZATION=awq", "API_KEY=hunter2-key")[0].endswith("otherwise. <secret>")
    assert os.listdir(bench.machine.state / "deep") == []


def test_a_pass_is_kept_until_anything_changes_and_a_refusal_is_not_kept(bench):
    assert bench.check("MAX_MODEL_LEN=4096") == bench.check("MAX_MODEL_LEN=4096") == []
    assert len(bench.builds()) == 1
    bench.check("MAX_MODEL_LEN=4096", "MINE=1")
    (bench.packages / "vllm/new.py").touch()
    bench.check("MAX_MODEL_LEN=4096")
    assert len(bench.builds()) == 3
    (bench.model / "config.json").write_text('{"longest": 2048}')
    assert "greater than 2048" in bench.check("MAX_MODEL_LEN=4096")[0]
    (bench.model / "config.json").write_text('{"longest": 4096}')
    assert bench.check("MAX_MODEL_LEN=4096") == []


def test_a_container_that_checks_takes_nothing_from_the_one_that_serves():
    given = "-p 80:80 --name=x -v /a:/a -p81:81 --gpus all -it --ip 10.0.0.2 --ipc host --privileged"
    assert " ".join(harmless(tuple(given.split()))) == "-v /a:/a --ipc host --privileged --interactive"


def test_each_node_is_checked_and_named(bench):
    nodes = FakeNodes(bench.machine)
    findings = bench.check("MAX_MODEL_LEN=9000", "LAUNCH_NODE_1_ENV_VLLM_RPC_BASE_PATH=/no/folder", name="a-nodes")
    assert findings[0].startswith("error: configs/a.env:2: MAX_MODEL_LEN=9000")
    assert findings[1].startswith("error: configs/a.env:3: On node node1: VLLM_RPC_BASE_PATH=/no/folder")
    composition = bench.compose(name="a-nodes")
    nodes.disconnect("node1")
    (finding,) = deep.check(composition.plan, {}, composition.settings.where)
    assert (finding.level, "node node1 is unreachable" in finding.message) == ("warning", True)


def test_an_engine_that_cannot_be_asked_is_said_to_be_unchecked(machine):
    machine.config()
    assert "--deep has checked nothing more" in machine.launch("check", "a", "--deep").stderr
    assert "nothing was fetched" in machine.launch("fetch", "a", code=1).stderr


def test_a_driver_older_than_the_engines_cuda(bench):
    bench.machine.gpus({}, driver="570.86")
    (finding,) = bench.doctor("LD_LIBRARY_PATH=/opt/cuda/compat")["findings"]
    assert "CUDA 13.0, which needs driver 580 or later; this one is 570.86" in finding["message"]
    levels = [problem.level for can in (False, True) for problem in problems.of_driver("570.86", "13.0", can)]
    assert levels == ["error", "warning"]
    assert list(problems.of_driver("570.86", "12.9", False)) == []


def test_doctor_says_what_is_needed_and_warns_without_refusing(bench):
    bench.machine.gpus({}, {})
    bench.weigh(70)
    report = bench.doctor("GPU_MEMORY_UTILIZATION=0.95")
    assert (report["estimate"]["tokens"], report["findings"]) == (4 * GIB // 2**17, [])
    assert report["fit"].startswith("needs 73.0 GiB of 76.0 GiB")
    (short,) = bench.doctor("KV_CACHE_MEMORY_BYTES=536870912", "MAX_MODEL_LEN=8000")["findings"]
    assert (short["level"], short["where"]) == ("warning", "configs/a.env:3")
    assert "holds about 4,096 tokens, and one request may have 8,000" in short["message"]
    assert "may not fit" in bench.doctor("GPU_MEMORY_UTILIZATION=0.5")["findings"][0]["message"]
    assert bench.doctor("GPU_MEMORY_UTILIZATION=0.5", "TENSOR_PARALLEL_SIZE=2")["findings"] == []


def test_the_advice_on_a_short_cache_names_the_engines_own_key(composed):
    composition, findings = composed("LAUNCH_ENGINE=sglang"), Findings()
    report = deep.Report(weights=GIB, context=8000, token_bytes=GIB, memory=80 * GIB)
    fit.judge(composition.plan, composition.installation.known_flags(), {"": report}, lambda key: "", findings)
    assert "Lower CONTEXT_LENGTH," in findings[0].message


def test_an_earlier_run_of_the_model_corrects_the_estimate(bench):
    bench.machine.gpus({})
    bench.compose("GPU_MEMORY_UTILIZATION=0.5")
    bench.machine.launch("a")
    run_id = bench.machine.status()["run_id"]
    bench.machine.launch("stop")
    estimate = bench.doctor("GPU_MEMORY_UTILIZATION=0.75")["estimate"]
    assert (estimate["tokens"], estimate["learnt_from"]) == (12345 + 20 * GIB // 2**17, run_id)
    bench.machine.gpus({"name": "Another"})
    assert bench.doctor()["estimate"]["learnt_from"] == ""


def test_a_model_that_keeps_less_for_a_token_is_learnt_too():
    guess = fit.Fit(80 * GIB, 40 * GIB, 8 * GIB, 2 * GIB, 0, 2**20, 8192)
    assert fit.corrected(guess, guess, 30 * 2**12, "r").tokens == 30 * 2**12
    fixed = fit.Fit(80 * GIB, 80 * GIB, 8 * GIB, 2 * GIB, GIB, 2**20, 8192)
    assert fit.corrected(guess, fixed, 2**13, "r").tokens == 30 * 2**13


def test_fetch_takes_one_copy_of_the_weights_resumes_and_then_needs_no_network(bench):
    with pytest.raises(LaunchError, match=r"could not be fetched \(ConnectionError: reset"):
        bench.fetch("MODEL=acme/tiny", "FAKE_BREAKS_AT=model-2.safetensors")
    bench.said.clear()
    bench.fetch("MODEL=acme/tiny")
    assert bench.said[0].startswith("Fetching acme/tiny: 0.2 GiB into")
    assert bench.fetched() == sorted(["config.json", "tokenizer.json", *SHARDS])
    bench.said.clear()
    bench.hub.unlink()
    bench.fetch("MODEL=acme/tiny")
    assert (bench.said, bench.check("MODEL=acme/tiny")) == ([], [])


def test_fetch_gets_a_gated_drafter_where_the_engine_will_look(bench):
    lines = ["SPECULATIVE_CONFIG__MODEL=acme/gated", f"DOWNLOAD_DIR={bench.machine.folder}/weights"]
    with pytest.raises(ConfigError, match="needs HF_TOKEN"):
        bench.fetch(*lines)
    bench.fetch(*lines, "HF_TOKEN=hf_letmein", "LORA_MODULES=sql=/made/by/a/hook", "ENABLE_LORA=1")
    assert bench.fetched(bench.machine.folder / "weights") == sorted(["config.json", "tokenizer.json", *SHARDS])


def test_fetch_refuses_what_cannot_be_had_before_it_writes(bench):
    bench.hub.write_text(json.dumps({"acme/huge": {"config.json": 9, "model.safetensors": 2**60}}))
    with pytest.raises(LaunchError, match="Make room"):
        bench.fetch("MODEL=acme/huge")
    with pytest.raises(ConfigError, match="HF_HUB_OFFLINE is set"):
        bench.fetch("MODEL=acme/huge", "HF_HUB_OFFLINE=1")
    assert bench.fetched() == []


def test_each_node_fetches_for_itself_and_shows_its_progress(bench):
    FakeNodes(bench.machine)
    other = bench.machine.folder / "other"
    bench.compose("MODEL=acme/tiny", f"LAUNCH_NODE_1_ENV_HF_HUB_CACHE={other}", "FAKE_SLOW=3", name="a-nodes")
    assert "`launch fetch a-nodes`" in bench.machine.launch("check", "a-nodes", "--deep").stderr
    result = bench.machine.launch("fetch", "a-nodes")
    assert result.stdout == "acme/tiny is on node node0.\nacme/tiny is on node node1.\n"
    assert "node node1: acme/tiny: 0.0 GiB of 0.5 GiB" in result.stderr
    assert bench.fetched(other) == bench.fetched() != []
