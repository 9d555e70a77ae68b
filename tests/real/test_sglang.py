"""SGLang's real argument parser, on top of the demo's PyTorch. Its server needs a GPU, and is not run."""

import json
import os
import re
import subprocess

import pytest
from harness import REPO

from launcher.engines.catalogue import bundled
from launcher.engines.registry import QUIET
from launcher.engines.sglang.engine import SGLANG
from launcher.plan.machine import demo_dir

PYTHON = demo_dir() / "bin/python"
PARSE = """
import argparse, json, sys
from sglang.srt.server_args import ServerArgs
ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
parsed = [parser.parse_args(words) for words in json.load(sys.stdin)]
print(json.dumps([[one.model_path, one.node_rank, one.disaggregation_mode] for one in parsed]))
"""


@pytest.fixture(scope="module")
def package(uv, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sglang")
    wanted = (f"sglang=={bundled('sglang')['version']}", "meteorjson", "ipython")
    uv("pip", "install", "--no-deps", "--python", PYTHON, "--target", folder, *wanted)
    return folder


def test_its_parser_accepts_our_ranks_and_the_documented_example(machine, package):
    example = re.search(
        r"```sh\n(# configs/pd\.env.*?)```", (REPO / "docs/reference/deployment.md").read_text(), re.DOTALL
    )[1]
    machine.write("configs/pd.env", example)
    machine.config(
        "a", "LAUNCH_ENGINE=sglang", "LAUNCH_ENGINE_CMD=sglang", "TENSOR_PARALLEL_SIZE=2", "CONTEXT_LENGTH=4096"
    )
    ranks = machine.json("show", "a", "--set", "LAUNCH_NODES=n0 n1", "--set", "LAUNCH_MASTER_ADDR=n0")["ranks"]
    shown = machine.json("show", "pd")
    commands = [entry["argv"] for entry in (*ranks, shown, *shown["services"]) if entry["argv"][1] == "serve"]
    env = os.environ | QUIET | {"PYTHONPATH": str(package)}
    said = subprocess.check_output(
        [PYTHON, "-c", PARSE], input=json.dumps([words[2:] for words in commands]), env=env, text=True
    )
    parsed = json.loads(said.splitlines()[-1])
    assert [entry[:2] for entry in parsed[:2]] == [["tiny", 0], ["tiny", 1]]
    assert {"prefill", "decode"} <= {entry[2] for entry in parsed[2:]}


def test_check_asks_the_installed_parser(machine, package):
    machine.config(
        "a", "LAUNCH_ENGINE=sglang", f"LAUNCH_ENGINE_CMD={PYTHON} -m sglang.cli.main", f"PYTHONPATH={package}"
    )
    error = machine.launch("check", "a", "--set", "EXTRA_ARGS=--kv-cache-memory-bytes 1", code=2).stderr
    assert "--kv-cache-memory-bytes in EXTRA_ARGS is not a SGLang 1.0.1 flag" in error


def test_its_source_has_our_metrics_and_phases(package):
    source = "".join(path.read_text() for path in package.glob("sglang/srt/**/*.py"))
    assert [text for text in (*SGLANG.metrics.values(), *SGLANG.phases) if text not in source] == []
