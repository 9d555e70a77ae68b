"""A Compose project of several files gives what Compose itself makes of it."""

import shutil
import subprocess

import pytest
from import_tools import imported

MAIN = """\
name: stack
services:
  llm:
    extends: {file: common/base.yaml, service: base}
    cap_add: [SYS_NICE]
    env_file: engine.env
    environment: [NCCL_B=own]
    volumes: [./own:/models]
    deploy: {resources: {limits: {memory: "1024"}}}
"""
PROJECT = {
    ".env": "LEVEL=WARN\nSEED=7\n",
    "engine.env": "NCCL_DEBUG=${LEVEL}\nNCCL_C=${NCCL_A}-${NONE:-more}\n",
    "common/base.env": "NCCL_A=base\n",
    "common/base.yaml": """\
services:
  base:
    image: vllm/vllm-openai:v1
    command: m --seed 1
    cap_add: [IPC_LOCK]
    env_file: [base.env]
    environment: {NCCL_B: base, NCCL_D: base}
    ulimits: {memlock: -1}
    volumes: [./models:/models, {type: bind, source: ../cache, target: /cache, read_only: true}]
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["3"], capabilities: [gpu]}]}}}
""",
    "compose.override.yaml": """\
services:
  llm:
    command: [m, --seed, "${SEED}"]
    environment: {NCCL_D: override}
    ports: ["127.0.0.1:9000:8000"]
    ulimits: {stack: 64}
""",
}
OPTIONS = {
    "--cap-add IPC_LOCK", "--cap-add SYS_NICE", "-v HERE/own:/models", "-v HERE/cache:/cache:ro",
    "--ulimit memlock=-1", "--ulimit stack=64", "--memory 1024",
}  # fmt: skip
EXPECTED = {
    "LAUNCH_IMAGE": "vllm/vllm-openai:v1", "LAUNCH_ENGINE_CMD": "vllm", "MODEL": "m", "SEED": "7", "LAUNCH_GPUS": "3",
    "NCCL_A": "base", "NCCL_B": "own", "NCCL_C": "base-more", "NCCL_D": "override", "NCCL_DEBUG": "WARN",
    "HOST": "127.0.0.1", "PORT": "9000", "LAUNCH_CONTAINER_ARGS": OPTIONS,
}  # fmt: skip


def in_any_order(result):
    words = result.values["LAUNCH_CONTAINER_ARGS"].split()
    return result.values | {"LAUNCH_CONTAINER_ARGS": set(map(" ".join, zip(words[::2], words[1::2], strict=True)))}


def test_extends_env_files_and_the_override(tmp_path):
    assert in_any_order(imported(tmp_path, MAIN, "compose.yaml", PROJECT)) == EXPECTED


def test_a_file_of_another_name_has_no_override(tmp_path):
    assert imported(tmp_path, MAIN, "other.yaml", PROJECT).values["SEED"] == "1"


def test_an_include_is_listed(tmp_path):
    assert "docker compose config" in imported(tmp_path, f"include: [more.yaml]\n{MAIN}", beside=PROJECT).said


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="It needs Compose 2 or later, but no engine.")
def test_compose_agrees(tmp_path):
    imported(tmp_path, MAIN, "compose.yaml", PROJECT)
    theirs = subprocess.check_output(["docker-compose", "config"], cwd=tmp_path, text=True)
    assert in_any_order(imported(tmp_path, theirs, "resolved.yaml")) == EXPECTED


def test_a_base_takes_the_place_of_the_env_file_beside_it(tmp_path):
    text = "services: {a: {image: vllm/vllm-openai, command: '${M} --seed ${SEED:-1}'}}"
    result = imported(tmp_path, text, beside={".env": "M=a\nSEED=2", "b.env": "M=b"}, base=tmp_path / "b.env")
    assert (result.values["MODEL"], result.values["SEED"]) == ("b", "1")
