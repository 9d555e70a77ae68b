"""Env files, Compose files, units, workloads, recipes and llama-swap configs."""
# ruff: noqa: E501  (a case to a line)

import json
import random
import shlex

import pytest
import yaml
from import_tools import imported

from launcher.errors import ConfigError

DEPTH, METHOD = "SPECULATIVE_CONFIG__NUM_SPECULATIVE_TOKENS", "SPECULATIVE_CONFIG__METHOD"
IMAGE = {"LAUNCH_IMAGE": "vllm/vllm-openai:v1", "LAUNCH_ENGINE_CMD": "vllm"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("VLLM_EXTRA_ARGS=--max-num-seqs 8 --own 'a b' # why", {"MAX_NUM_SEQS": "8", "EXTRA_ARGS": "--own 'a b'"}),
        ('SPECULATIVE_CONFIG={"method": "ngram"}\nSEED=$((1+1))', {"SPECULATIVE_CONFIG": '{"method": "ngram"}', "SEED": "2"}),
        ("PORT = 9\nHF_ENDPOINT=http://h/?a&b\nSERVED_NAME=a (b)", {"PORT": "9", "HF_ENDPOINT": "http://h/?a&b", "SERVED_MODEL_NAME": "a (b)"}),
        ("SERVER_PORT=9\nMEM_FRACTION=0.7\nMAX_CONCURRENT_REQUESTS=8", {"PORT": "9", "GPU_MEMORY_UTILIZATION": "0.7", "MAX_NUM_SEQS": "8"}),
        ("LLM_CTX_SIZE=4096\nUSE_PREFIX_CACHE=true\nKV_DTYPE=fp8", {"MAX_MODEL_LEN": "4096", "ENABLE_PREFIX_CACHING": "true", "KV_CACHE_DTYPE": "fp8"}),
        ("ADDITIONAL_ARGS=--enforce-eager\nVLLM_OPTS='--seed 1'", {"ENFORCE_EAGER": "1", "SEED": "1"}),
        ("PORT=3000\nVLLM_PORT=9\nDEFAULT_MODEL=x:7b\nVLLM_MODEL=m", {"MODEL": "m", "PORT": "9"}),
        ("MTP_NUM_TOKENS=3", {DEPTH: "3", METHOD: "mtp"}),
        ("EAGER=--enforce-eager\nTOOL_FLAGS=--seed 1\nBENCH=--seed 2 --rate 3 --burst 4", {"ENFORCE_EAGER": "1", "SEED": "1", "BENCH": "--seed 2 --rate 3 --burst 4"}),
        ("VLLM_CMD=vllm serve m --api-key hunter2 --seed 1\nTOKENIZER=it's", {"MODEL": "m", "SEED": "1", "TOKENIZER": "it's"}),
        ("DOCKER_ARGS=-e NCCL_DEBUG=INFO -e API_KEY=hunter2 --init", {"NCCL_DEBUG": "INFO", "LAUNCH_CONTAINER_ARGS": "--init"}),
        ("MTP_NUM_TOKENS=0", {"SPECULATIVE_CONFIG": ""}),
        ("SGLANG_PORT=9\nCONTEXT_LENGTH=4096\nDISABLE_CUDA_GRAPH=1", {"LAUNCH_ENGINE": "sglang", "PORT": "9", "CONTEXT_LENGTH": "4096", "DISABLE_CUDA_GRAPH": "true"}),
        ("LAUNCH_ENGINE=sglang\nCONTEXT_LENGTH=9\nGPU_MEM_UTIL=0.5", {"LAUNCH_ENGINE": "sglang", "CONTEXT_LENGTH": "9", "MEM_FRACTION_STATIC": "0.5"}),
        ("EXP_DOCKER_ENV='VLLM_ENGRAM_REMOTE=rdma://127.0.0.1:1@127.0.0.2'", {"VLLM_ENGRAM_REMOTE": "rdma://127.0.0.1:1@127.0.0.2"}),
        ("LABEL=x\nFAB_IF=fab0", {f"{user}_SOCKET_IFNAME": "fab0" for user in ("NCCL", "GLOO", "TP")}),
        ("HF_HOME=~/hf\nFLAG_OWN=1\nLAUNCH_WARMUP=1", {"HF_HOME": "/home/op/hf", "FLAG_OWN": "1", "LAUNCH_WARMUP": "1"}),
    ],
)  # fmt: skip
def test_env_files(tmp_path, text, expected):
    assert imported(tmp_path, text).values == expected


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("WEBUI_PORT=${WEBUI_PORT:-3000}", "WEBUI_PORT: nothing reads it. If it is meant as the setting PORT"),
        ("NUM_GPUS=2", "the setting TENSOR_PARALLEL_SIZE"),
        ("MODEL_NAME=chat", "MODEL_NAME: MODEL_PATH sets MODEL too"),
        ("MEM_UTIL=lots", "its value does not fit"),
        ("IMAGE_SIZE=224", "IMAGE_SIZE: nothing reads it"),
        ("ENABLE_TOOLS=true", "the setting ENABLE_AUTO_TOOL_CHOICE"),
        ("SWAP_SPACE=4", "has no such flag"),
        ("DB_PASS=hunter2-hunter2\nURL=x/$DB_PASS", "URL holds a secret"),
        ("LOGIN=hf_hunter2Hunter2Hunter2", "LOGIN holds a secret"),
        ("EXTRA_ARGS=--admin-api-key hunter2", "ADMIN_API_KEY is a secret"),
        ("mkdir x", "`mkdir`, not run"),
    ],
)
def test_what_an_env_file_loses_is_listed(tmp_path, line, said):
    result = imported(tmp_path, f"MODEL_PATH=m\n{line}\n")
    assert result.values == {"MODEL": "m"}
    assert said in result.said
    assert "hunter2" not in result.said


def test_a_variable_that_nothing_reads_is_named(tmp_path):
    result = imported(tmp_path, "COLOUR=red\nVLLM_OWN=1\nNCCL_DEBUG=INFO")
    assert "Nothing is known to read COLOUR, VLLM_OWN." in result.said


def test_container_options_add_to_the_sites(tmp_path, composed):
    text = imported(tmp_path, 'EXTRA_DOCKER_ARGS="-v /a:/a"').text.replace("LAUNCH_USE=A", "")
    plan = composed("LAUNCH_IMAGE=i", "LAUNCH_CONTAINER_ARGS=--ipc host", text, to_run=False).plan
    assert plan.container.args == ("--ipc", "host", "-v", "/a:/a")


COMPOSE = """\
name: stack
x-common: &common
  image: vllm/vllm-openai:${TAG:-v1}
  restart: unless-stopped
  ipc: host
  ulimits: {memlock: {soft: -1, hard: -1}}
  env_file: [{path: engine.env}]
services:
  chat:
    <<: *common
    ports: ["${BIND:-127.0.0.1}:${CHAT_PORT}:8000"]
    volumes: [cache:/root/.cache, {type: bind, source: ./m, target: /m, read_only: true}]
    environment: {HF_TOKEN: "${TOKEN}", NCCL_P2P_DISABLE: 1}
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["2", "3"], capabilities: [gpu]}]}}}
    command: >
      --model ${MODEL:-${FALLBACK:-m}} --api-key ${TOKEN} \\
      --hf-overrides '{"a": 1}' --revision 1.10
  embed:
    <<: *common
    entrypoint: [/bin/sh, -c]
    environment: [SIZE=512]
    command:
      - |
        pip install extra
        exec vllm serve e --max-model-len $$SIZE \\
          --port 8001
  ui:
    image: open-webui
volumes: {cache: }
"""
BESIDE = {".env": "CHAT_PORT=9001\nTOKEN=hunter2-hunter2\n", "engine.env": "NCCL_DEBUG=WARN\n"}


def test_a_compose_file(tmp_path):
    chat = imported(tmp_path, COMPOSE, beside=BESIDE, service="chat")
    assert chat.values == IMAGE | {
        "MODEL": "m",
        "HF_OVERRIDES": '{"a": 1}',
        "REVISION": "1.10",
        "NCCL_DEBUG": "WARN",
        "NCCL_P2P_DISABLE": "1",
        "LAUNCH_GPUS": "2,3",
        "LAUNCH_CONTAINER_ARGS": "--ipc host -v stack_cache:/root/.cache -v HERE/m:/m:ro --ulimit memlock=-1:-1",
        "PORT": "9001",
        "HOST": "127.0.0.1",
    }
    assert all(word in chat.said for word in ("API_KEY", "HF_TOKEN", "restart", "ui: no engine", "embed: each engine"))
    assert "hunter2" not in chat.text + chat.said
    embed = imported(tmp_path, COMPOSE, beside=BESIDE, service="embed")
    assert embed.values.items() >= {"MODEL": "e", "MAX_MODEL_LEN": "512", "PORT": "8001"}.items()
    assert "`pip install`, not run" in embed.said


UNIT = r"""; The chat model
[Unit]
Description=chat
[Service]
User=llm
WorkingDirectory=/srv/llm
Environment="HF_HOME=%h/hf cache" HF_HUB_OFFLINE=1
Environment=OPTIONS="--seed 1 --enforce-eager"
EnvironmentFile=-/absent/chat.conf
ExecStartPre=-/usr/bin/docker rm old
ExecStart=/opt/env/bin/vllm serve ${NAME} $OPTIONS \
# --port 1 \
    --chat-template ./t.jinja --hf-overrides '{"a": "100%%"}'
"""
WORKLOAD = """\
apiVersion: v1
kind: ConfigMap
metadata: {name: settings}
data: {LENGTH: "4096"}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: chat}
spec:
  template:
    spec:
      volumes: [{name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}, {name: m, hostPath: {path: /data}}]
      containers:
        - {name: sidecar, image: envoy}
        - name: engine
          image: vllm/vllm-openai:v1
          command: [python3, -m, vllm.entrypoints.openai.api_server]
          args: [--model, m, --max-model-len=$(LENGTH), --port, 8080]
          envFrom: [{configMapRef: {name: settings}}]
          env: [{name: HF_TOKEN, valueFrom: {secretKeyRef: {name: hf, key: token}}}, {name: NCCL_DEBUG, value: INFO}]
          volumeMounts: [{name: shm, mountPath: /dev/shm}, {name: m, mountPath: /m, readOnly: true}]
          livenessProbe: {httpGet: {path: /health, port: 8080}}
"""
RECIPE = """\
name: tiny
model: m
container: vllm/vllm-openai:v1
mods: [fix-template]
defaults: {port: 8405, tensor_parallel: 2, spare: 1}
env: {NCCL_DEBUG: INFO}
command: |
  vllm serve {model} --port {port} -tp {tensor_parallel} \\
    --hf-overrides '{{"a": {{"b": {tensor_parallel}}}}}'
"""
LLAMA_SWAP = """\
healthCheckTimeout: 500
macros: {base: "/e/bin/vllm serve --port ${PORT}", length: 4096}
models:
  small: {cmd: "llama-server --port ${PORT}"}
  big:
    ttl: 60
    env: [CUDA_VISIBLE_DEVICES=1]
    cmd: |
      ${base} --model m
      # a comment
      --served-model-name ${MODEL_ID} --max-model-len ${length}
"""


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("text", "expected", "listed"),
    [
        (UNIT, {"LAUNCH_ENGINE_CMD": "/opt/env/bin/vllm", "SEED": "1", "ENFORCE_EAGER": "1", "CHAT_TEMPLATE": "/srv/llm/t.jinja", "HF_OVERRIDES": '{"a": "100%"}', "HF_HOME": "/home/op/hf cache", "HF_HUB_OFFLINE": "1"}, "User ExecStartPre"),
        (WORKLOAD, IMAGE | {"MAX_MODEL_LEN": "4096", "PORT": "8080", "NCCL_DEBUG": "INFO", "LAUNCH_CONTAINER_ARGS": "--shm-size 2g -v /data:/m:ro"}, "HF_TOKEN livenessProbe sidecar"),
        (RECIPE, IMAGE | {"PORT": "8405", "TENSOR_PARALLEL_SIZE": "2", "HF_OVERRIDES": '{"a": {"b": 2}}', "NCCL_DEBUG": "INFO"}, "mods spare"),
        (LLAMA_SWAP, {"LAUNCH_ENGINE_CMD": "/e/bin/vllm", "PORT": "5800", "SERVED_MODEL_NAME": "big", "MAX_MODEL_LEN": "4096", "CUDA_VISIBLE_DEVICES": "1"}, "ttl small healthCheckTimeout"),
        ("model: m\nruntime: vllm\ndefaults: {tensor_parallel: 2}", {"TENSOR_PARALLEL_SIZE": "2"}, "runtime"),
        ("services: {a: {build: ., command: [--model, m, --max-model-len 9]}}", {"LAUNCH_IMAGE": "CHANGE_ME", "LAUNCH_ENGINE_CMD": "vllm", "MAX_MODEL_LEN": "9"}, "build"),
        ("```yaml\nmodel-path: m\nmem-fraction-static: 0.8\napi-key: x\n```", {"LAUNCH_ENGINE": "sglang", "MEM_FRACTION_STATIC": "0.8"}, "API_KEY"),
    ],
    ids=["unit", "workload", "recipe", "llama-swap", "defaults", "build", "sglang"],
)  # fmt: skip
def test_a_form_is_told_from_its_content(tmp_path, text, expected, listed, newline):
    result = imported(tmp_path, text.replace("\n", newline), beside={"chat.conf": "NAME=m"})
    assert result.values == {"MODEL": "m"} | expected
    assert [word for word in listed.split() if word not in result.said] == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (COMPOSE, "--service: chat, embed"),
        ("# base\nFROM vllm/vllm-openai\nCMD vllm serve m", "Dockerfile"),
        ("kind: Pod\nimage: {{ .Values.image }}", "Helm template"),
        ("import os\nos.system('vllm serve m')", "Python program"),
        ("[tool.x]\nmodel = 'm'", "TOML"),
        ("route: {receiver: x}\nreceivers: []", r"unknown form \(its keys: route, receivers\)"),
        ("services:\n  db: {image: postgres}", "only db"),
        ("a: [hunter2\nb: 1", r"file:2: not YAML: [^\n]*\Z"),
        ("a: &a [x, x]\nb: &b [*b, *a]", "limit of"),
        ("Some notes on the weather.", "Found no"),
        ("\n", "is empty"),
    ],
)
def test_another_form_is_refused_by_name(tmp_path, text, message):
    with pytest.raises(ConfigError, match=message):
        imported(tmp_path, text)


def _unit(argv, env):
    def word(text):
        return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'

    lines = [f"Environment={word(f'{name}={value}')}" for name, value in env.items()]
    return "\n".join(["[Service]", *lines, "ExecStart=" + " ".join(word(text.replace("$", "$$")) for text in argv)])


def _compose(argv, env):
    service = {"image": "i", "entrypoint": argv[:2], "command": shlex.join(argv[2:]), "environment": env}
    return json.dumps({"services": {"llm": service}}).replace("$", "$$")


def _workload(argv, env):
    container = {"image": "i", "command": argv, "env": [{"name": name, "value": env[name]} for name in env]}
    return yaml.dump({"apiVersion": "v1", "kind": "Pod", "spec": {"containers": [container]}}).replace("$", "$$")


def _own_yaml(argv, env):
    groups = [group.split("\0") for group in "\0".join(["", "--model", *argv[2:]]).split("\0--")[1:]]
    return yaml.dump({name: values[0] if len(values) == 1 else values or True for name, *values in groups})


def _pairs(env):
    return [f"{name}={value}" for name, value in env.items()]


def _exports(env):
    return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in env.items())


FORMS = {
    "command": lambda argv, env: shlex.join(["env", *_pairs(env), *argv]),
    "script": lambda argv, env: f'{_exports(env)}A=({shlex.join(argv)})\nmain() {{ exec "$@"; }}\nmain "${{A[@]}}"',
    "docker": lambda argv, env: shlex.join(["docker", "run", *(f"--env={pair}" for pair in _pairs(env)), "i", *argv]),
    "env file": lambda argv, env: _exports(env | {"MODEL_ID": argv[2], "VLLM_ARGS": shlex.join(argv[3:])}),
    "unit": _unit,
    "compose": _compose,
    "workload": _workload,
    "recipe": lambda argv, env: yaml.dump({"env": env, "command": shlex.join(argv)}),
    "llama-swap": lambda argv, env: yaml.dump({"models": {"m": {"cmd": shlex.join(argv), "env": _pairs(env)}}}),
    "own YAML": _own_yaml,
}


def _random_config(rng):
    def text():
        return "x" + "".join(rng.choices("ab 1'\"$\\#%&;=*é`(", k=rng.randrange(8))) + "y"

    choices = {
        "MAX_MODEL_LEN": rng.choice(["4096", "32K"]),
        "GPU_MEMORY_UTILIZATION": f"0.{rng.randint(1, 9)}0",
        "SEED": str(rng.randint(-5, 5)),
        "ENFORCE_EAGER": rng.choice("01"),
        "ENABLE_PREFIX_CACHING": rng.choice("01"),
        "SERVED_MODEL_NAME": shlex.join(text() for _ in range(rng.randint(1, 3))),
        "CHAT_TEMPLATE": text(),
        "HF_OVERRIDES": json.dumps({"a": {"b": text()}, "c": [1, None]}),
        "EXTRA_ARGS": shlex.join(["--forks-own", text()]),
        "NCCL_DEBUG_FILE": text(),
        "ENV_SEED": text(),
    }
    chosen = dict(rng.sample(sorted(choices.items()), rng.randint(1, len(choices))))
    return _exports(chosen | {"MODEL": f"acme/{text()}", "PORT": str(rng.randint(1024, 65535))})


@pytest.mark.parametrize("seed", range(12))
def test_a_random_plan_comes_back_from_every_form(tmp_path, composed, seed):
    (first,) = composed(_random_config(random.Random(seed)), to_run=False).plan.ranks
    for form, render in FORMS.items():
        env = {name: value for name, value in first.env.items() if (form, name) != ("env file", "SEED")}
        again = composed(imported(tmp_path, render(["vllm", *first.argv[1:]], env)).text, to_run=False)
        assert not again.findings.failed, form
        assert again.plan.ranks[0].argv[1:] == first.argv[1:], form
        assert again.plan.ranks[0].env == ({} if form == "own YAML" else env), form
