"""The deep check and fetching on real vLLM. Each check imports it once, so mistakes come several at a time."""

from harness import STANDIN
from test_containers import podman  # noqa: F401

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def found(demo, *lines, code=2):
    """By line of the profile: the level and the message."""
    demo.write("profiles/p.env", "\n".join([*lines, ""]))
    findings = demo.json("check", "vllm-p", "--deep", code=code)
    assert all(finding["where"].startswith("profiles/p.env:") for finding in findings), str(findings)
    return {int(one["where"].rpartition(":")[2]): f"{one['level']}: {one['message']}" for one in findings}


def assert_says(findings, expected):
    assert findings.keys() == expected.keys(), findings
    for line, (level, text) in expected.items():
        assert findings[line].startswith(level) and text in findings[line], findings[line]


def test_mistakes_in_files_and_options(demo):
    (long := demo.folder / ("x" * 70)).mkdir()
    findings = found(
        demo, "CHAT_TEMPLATE=none.jinja", "SSL_CERTFILE=none.pem", "LORA_MODULES=sql=/no/adapter", "ENABLE_LORA=1",
        "ENABLE_AUTO_TOOL_CHOICE=1", f"TMPDIR={long}", "QUANTIZATION=awk",
    )  # fmt: skip
    texts = {1: "doesn't exist", 2: "cannot read", 3: "no such folder", 5: "--tool-call-parser", 6: "sockets", 7: "awk"}
    assert_says(findings, {line: ("error", text) for line, text in texts.items()})


def test_a_set_up_for_gpus_is_refused_only_for_what_holds_there_too(demo):
    findings = found(
        demo, "TENSOR_PARALLEL_SIZE=2", "MAX_MODEL_LEN=99999", "TOOL_CALL_PARSER=qwen3-coder", "ENABLE_SLEEP_MODE=1",
        "ENABLE_AUTO_TOOL_CHOICE=1", "DISTRIBUTED_EXECUTOR_BACKEND=ray", "VLLM_TARGET_DEVICE=cuda",
    )  # fmt: skip
    expected = {1: ("error", "divisible"), 2: ("error", "8192"), 3: ("error", "Did you mean qwen3_coder?")}
    assert_says(findings, expected | {4: ("warning", "only a start on the GPU can tell")})


def test_a_model_is_fetched_once_and_a_misspelt_one_is_refused(demo):
    assert_says(found(demo, f"MODEL={MODEL[:-1]}"), {1: ("error", "Check the name")})
    cache = demo.folder / "cache"
    demo.write("profiles/p.env", f"HF_HUB_CACHE={cache}\n")
    assert f"Fetching {MODEL}: 0.3 GiB" in demo.launch("fetch", "vllm-p").stderr
    names = {path.name for path in cache.glob("*/snapshots/*/*")}
    assert {"model.safetensors", "config.json", "tokenizer.json"} <= names and "onnx" not in names
    assert demo.launch("fetch", "vllm-p", "--set", "HF_HUB_OFFLINE=1").stderr == ""


def test_in_an_image_it_sees_the_images_files_and_fetches_into_the_hosts_cache(machine, podman):  # noqa: F811
    podman.make_image("unused")
    shared = machine.write("shared/hub.json", '{"acme/tiny": {"config.json": 9, "a.safetensors": 9}}')
    machine.write("whole.py", "def build(args, context):\n    raise ValueError('The patch was here.')\n")
    machine.config(
        "a", "LAUNCH_USE=box", "LAUNCH_ENGINE_CMD=/usr/bin/python3 /opt/engine.py", "MODEL=acme/tiny",
        f"LAUNCH_CONTAINER_ARGS+=' -v {STANDIN}/askable:/askable:ro -v {shared.parent}:/shared'", "PYTHONPATH=/askable",
        "FAKE_HUB=/shared/hub.json", "FAKE_BUILDS=/shared/builds", f"HF_HUB_CACHE={machine.folder}/cache",
        "LAUNCH_OVERLAYS=whole.py=vllm/config/whole.py",
    )  # fmt: skip
    machine.launch("fetch", "a")
    assert len(list(machine.folder.glob("cache/*/snapshots/*/*"))) == 2
    errors = machine.launch("check", "a", "--deep", "--set", f"SSL_CERTFILE={shared}", code=2).stderr
    assert "It has to be in the image" in errors and "The patch was here" in errors
    assert podman("ps", "--all", "--quiet") == ""
