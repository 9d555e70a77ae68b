"""LAUNCH_ROLES, as far as it shows before a start."""

import json
from itertools import pairwise

import pytest
from harness import PROXY, ROUTER

ROLES = "LAUNCH_ROLES='prefill=1 decode=1'"
SGLANG = ("LAUNCH_ENGINE=sglang", "LAUNCH_ENGINE_CMD=sglang")


def shown(machine, *lines):
    machine.config("a", ROLES, *lines)
    description = machine.json("show", "a")
    return {entry["name"]: entry for entry in (*description["ranks"], *description["services"])}


def flags(entry):
    return dict(pairwise(entry["argv"]))


def test_a_key_for_one_role_outranks_the_key_for_both(machine):
    lines = (
        "ROLE_PREFILL_MAX_NUM_SEQS=2",
        "MAX_NUM_SEQS=64",
        "SEED=7",
        "ROLE_DECODE_SEED=",
        "ROLE_DECODE_NCCL_DEBUG=INFO",
    )
    prefill, decode = map(shown(machine, *lines).get, ("prefill", "decode"))
    assert (flags(prefill)["--max-num-seqs"], flags(decode)["--max-num-seqs"]) == ("2", "64")
    assert (flags(prefill)["--seed"], flags(decode).get("--seed")) == ("7", None)
    assert (prefill["env"].get("NCCL_DEBUG"), decode["env"]["NCCL_DEBUG"]) == (None, "INFO")
    assert not [name for name in prefill["env"] if name.startswith("ROLE_")]


def test_vllm_gets_its_transfer_settings_beside_the_users(machine):
    found = shown(machine, "LAUNCH_ROLES='decode=2, prefill'", 'KV_TRANSFER_CONFIG={"kv_buffer_device":"cpu"}')
    router, engines = found.pop("router")["argv"], found.values()
    configs = {name: json.loads(flags(entry)["--kv-transfer-config"]) for name, entry in found.items()}
    roles = {"prefill": "kv_producer", "decode": "kv_consumer", "decode-2": "kv_consumer"}
    assert configs == {
        n: {"kv_connector": "NixlConnector", "kv_buffer_device": "cpu", "kv_role": r} for n, r in roles.items()
    }
    ports = [port for one in engines for port in (flags(one)["--port"], one["env"]["VLLM_NIXL_SIDE_CHANNEL_PORT"])]
    assert len(set(ports)) == 6
    assert {(f"--{one['role']}", f"http://127.0.0.1:{flags(one)['--port']}") for one in engines} <= set(
        pairwise(router)
    )


def test_sglangs_router_knows_the_bootstrap_port(machine):
    found = shown(machine, *SGLANG, "LAUNCH_ROUTER_CMD=sglang-router --policy=cache_aware")
    prefill, router = flags(found["prefill"]), found["router"]["argv"]
    at = router.index("--prefill")
    assert router[at + 1 : at + 3] == [
        f"http://127.0.0.1:{prefill['--port']}",
        prefill["--disaggregation-bootstrap-port"],
    ]
    assert flags(found["decode"])["--disaggregation-mode"] == "decode"
    assert router[1:3] == ["launch", "--policy=cache_aware"]
    assert "--policy" not in router


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["LAUNCH_GPUS=3,1"], ("3", "1")),
        (["LAUNCH_GPUS=0-2", "ROLE_DECODE_TENSOR_PARALLEL_SIZE=2"], ("0", "1,2")),
        (["LAUNCH_GPUS=0", "ROLE_DECODE_LAUNCH_GPUS=2,3", "ROLE_DECODE_TENSOR_PARALLEL_SIZE=2"], ("0", "2,3")),
        (["LAUNCH_GPUS=1", "LAUNCH_GPU_SHARE=1", "GPU_MEMORY_UTILIZATION=0.4"], ("1", "1")),
        (["LAUNCH_GPUS=0", "LAUNCH_NODES=n0 n1", "HOST=0.0.0.0"], ("0", "0")),
    ],
)
def test_named_gpus_are_divided(machine, lines, expected):
    found = shown(machine, *lines)
    assert tuple(found[role]["env"]["CUDA_VISIBLE_DEVICES"] for role in ("prefill", "decode")) == expected


@pytest.mark.parametrize("line", ["API_KEY=key-of-clients", "HOST=0.0.0.0"])
def test_a_router_faces_nobody_else_without_the_door(machine, line):
    assert flags(shown(machine, line)["router"])["--host"] == "127.0.0.1"
    assert "door" in machine.json("show", "a")


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["ROLE_DECODE_MODEL=other"], "a.env:9: The roles cannot pair: MODEL is tiny for prefill and other for decode"),
        (["ROLE_PREFILL_BLOCK_SIZE=32"], "BLOCK_SIZE is 32 for prefill and the default for decode"),
        (["ROLE_PREFILL_EXTRA_ARGS=--kv-cache-dtype fp8"], "KV_CACHE_DTYPE is fp8 for prefill"),
        ([*SGLANG, "ROLE_DECODE_PAGE_SIZE=16"], "PAGE_SIZE is the default for prefill and 16 for decode"),
        ([*SGLANG, "DISAGGREGATION_MODE=decode"], "gives each engine its role"),
        (["ROLE_DECODE_MAX_NUM_SEQ=4"], "Did you mean MAX_NUM_SEQS?"),
        (["ROLE_DECODER_SEED=4"], "names no role"),
        (["ROLE_DECODE_PORT=9"], "PORT cannot differ"),
        (["ROLE_DECODE_API_KEY=key-of-decode"], "API_KEY cannot differ"),
        (["LAUNCH_ROLES=prefill=2"], "expected both roles"),
        (["LAUNCH_ROLES='prefill=0 decode=1'"], "LAUNCH_ROLES=prefill=0"),
        (["LAUNCH_ROLES='prefill=99999 decode=1'"], "at most 32"),
        (["LAUNCH_ROLES=", "ROLE_DECODE_SEED=1"], "does nothing without LAUNCH_ROLES"),
        (["MASTER_PORT=29501"], "cannot share port 29501. Give each role its own, as in ROLE_DECODE_MASTER_PORT"),
        ([PROXY], "cannot share a drafter"),
        (["LAUNCH_REPLICAS=2"], "raise the numbers in LAUNCH_ROLES"),
        (["SERVICE_ROUTER_CMD=true"], "starts that program itself"),
        (["LAUNCH_GPUS=0"], "1 GPUs are named, but the engines need 2 (prefill 1, decode 1)"),
        (["ROLE_PREFILL_LAUNCH_GPUS=0", "ROLE_DECODE_LAUNCH_GPUS=0"], "decode shares a GPU with prefill"),
        (["LAUNCH_NODES=n0 n1 n2"], "Name one node for each engine"),
        (["ROLE_DECODE_LAUNCH_NODES=n0"], "Name one node for each engine"),
        (["LAUNCH_NODES=n0 n1"], "Set API_KEY"),
        (["HOST=0.0.0.0", "LAUNCH_DOOR=0"], "Other clients need the door"),
    ],
)
def test_what_cannot_pair_is_refused(machine, lines, message):
    machine.config("a", ROLES, *lines)
    error = machine.launch("show", "a", code=2).stderr
    assert error.count(message) == 1, error
    assert "key-of-decode" not in error


def test_a_missing_router_is_named_before_anything_starts(machine):
    machine.config("a", ROLES, "LAUNCH_ROUTER_CMD=/nowhere/vllm-router")
    assert "Set LAUNCH_ROUTER_CMD to its path" in machine.launch("a", code=2).stderr
    assert not list(machine.state.glob("runs/*"))


def test_a_key_that_a_role_overrides_is_no_knob(machine):
    load = ("--input-tokens=1024", "--output-tokens=64", "--concurrency=32", "--set=SWEEP_BENCH_CMD=true")
    for line, is_a_knob in (("MAX_NUM_SEQS=2", True), ("ROLE_DECODE_MAX_NUM_SEQS=2", False)):
        machine.config("a", "LAUNCH_ROLES=prefill decode", f"LAUNCH_ROUTER_CMD={ROUTER}", line)
        assert ("MAX_NUM_SEQS" in machine.launch("tune", "a", "--dry-run", "--no-deep", *load).stdout) == is_a_knob
