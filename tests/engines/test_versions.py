"""Other versions of vLLM: what `scripts/versions` recorded from their parsers, and the inquiry when it goes wrong."""

import json
import sys
import time

import pytest
from harness import REPO

from launcher import storage
from launcher.engines.installation import Installation
from launcher.engines.location import Location
from launcher.plan.model import Plan

RECORDS = REPO / "tests/fixtures/versions"
CASES = json.loads((RECORDS / "cases.json").read_text())
VERSIONS = ("0.10.2", "0.17.1", "0.24.0", "0.35.0")
# As through 0.24: no GPU means no platform, whatever VLLM_TARGET_DEVICE says, and the parser needs one.
PLATFORMS = """
builtin_platform_plugins = {"cuda": lambda: None, "cpu": lambda: None}
def resolve_current_platform_cls_qualname():
    found = [plugin() for plugin in builtin_platform_plugins.values() if plugin()]
    return found[0] if found else "vllm.platforms.interface.UnspecifiedPlatform"
"""
SERVE = """
from vllm.platforms import resolve_current_platform_cls_qualname as platform
class ServeSubcommand:
    def subparser_init(self, subparsers):
        if "Unspecified" in platform():
            raise RuntimeError("Failed to infer device type")
        parser = subparsers.add_parser("serve")
        for flag in ("--host", "--port", "--task"):
            parser.add_argument(flag)
        parser.add_argument("--gpu-memory-utilization", type=float, default=0.85)
        return parser
"""
PARSER = "from argparse import ArgumentParser as FlexibleArgumentParser\n"
CRASH = "import os; os.kill(os.getpid(), 9)"


@pytest.fixture
def installed(machine):
    """A vLLM of some version, whose imports are counted. Returns the setting that names it."""

    def install(version, on_import="", parser_in="utils/__init__.py", has_gpu=False):
        files = {
            "__init__.py": f"print('x', end='', file=open({str(machine.folder / 'imports')!r}, 'a', 1), flush=True)\n"
            + on_import,
            "platforms.py": PLATFORMS.replace("lambda: None", "lambda: 'CudaPlatform'", has_gpu),
            "config.py": "",
            "envs.py": "environment_variables = {}",
            "entrypoints/cli/serve.py": SERVE,
            parser_in: PARSER,
            f"../vllm-{version}.dist-info/METADATA": f"Name: vllm\nVersion: {version}\n",
        }
        for name, text in files.items():
            machine.write(f"site/vllm/{name}", text)
        return f"LAUNCH_ENGINE_CMD={sys.executable} {machine.write('site/serve.py', '')}"

    return install


def recorded(monkeypatch, version):
    record = json.loads((RECORDS / f"{version}.json").read_text())
    monkeypatch.setattr(Location, "inspect", lambda _: Installation("vllm", version, catalogue=record))
    return record


@pytest.mark.parametrize("version", VERSIONS)
def test_command_lines_are_those_that_the_real_parser_took(composed, monkeypatch, version):
    accepted = recorded(monkeypatch, version)["accepted"]
    for name, sets in CASES.items():
        made = composed("MODEL=acme/tiny", "LAUNCH_STOP_TIMEOUT=30", sets=sets)
        assert (None if made.findings.failed else list(made.plan.server.argv[1:])) == accepted[name], name


@pytest.mark.parametrize(("version", "fraction"), list(zip(VERSIONS, (0.9, 0.9, 0.92, 0.92), strict=True)))
def test_the_default_memory_fraction_is_the_engines_own(composed, monkeypatch, version, fraction):
    assert composed("").plan.memory_fraction == 0.92  # of the bundled 0.33
    recorded(monkeypatch, version)
    assert composed("").plan.memory_fraction == fraction
    assert composed("GPU_MEMORY_UTILIZATION=0.5").plan.memory_fraction == 0.5


def test_another_versions_flag_is_never_passed_as_a_variable(composed, monkeypatch):
    flags = recorded(monkeypatch, "0.24.0")["flags"]
    for version in VERSIONS:
        for name in json.loads((RECORDS / f"{version}.json").read_text())["flags"].keys() - flags.keys():
            made = composed(f"{(key := name.upper().replace('-', '_'))}=1")
            assert made.findings.failed or key not in made.plan.server.env, name


def test_a_version_without_ranks_is_refused_several_nodes(composed, monkeypatch):
    recorded(monkeypatch, "0.10.2")
    findings = composed("LAUNCH_NODES=a b", "LAUNCH_MASTER_ADDR=a", "TENSOR_PARALLEL_SIZE=2").findings
    assert findings.failed
    assert "vLLM 0.10.2 has no --nnodes" in str(findings)


@pytest.mark.parametrize(("parser_in", "has_gpu"), [("utils/__init__.py", True), ("utils/argparse_utils.py", False)])
def test_an_old_version_is_asked_also_without_a_gpu(composed, installed, parser_in, has_gpu):
    made = composed(installed("0.11.0", parser_in=parser_in, has_gpu=has_gpu), "TASK=embed")
    assert made.findings == []
    assert made.plan.server.argv[-2:] == ("--task", "embed")
    assert made.plan.memory_fraction == 0.85


@pytest.mark.parametrize("on_import", ["raise ImportError('libcuda.so.1')", CRASH])
@pytest.mark.parametrize(("version", "has_flag"), [("0.17.1", False), ("0.18.0rc1", True)])
def test_shutdown_timeout_goes_by_the_version_when_the_inquiry_fails(composed, installed, on_import, version, has_flag):
    made = composed(installed(version, on_import), "TASK=embed")
    assert not made.findings.failed, made.findings
    assert ("--shutdown-timeout" in made.plan.server.argv) == has_flag
    assert made.plan.server.argv[-2:] == ("--task", "embed")


def test_a_wrapper_around_an_old_version_starts(machine):
    machine.config()
    refusal = 'case "$*" in *--shutdown-timeout*) echo unrecognized arguments; exit 2;; esac'
    wrapper = machine.write("old", f'#!/bin/sh\n{refusal}\nexec {sys.executable} {REPO}/tests/standin/engine.py "$@"\n')
    wrapper.chmod(0o755)
    machine.launch("a", "--set", f"LAUNCH_ENGINE_CMD={wrapper}")
    assert machine.status()["state"] == "ready"


def test_a_failure_is_said_and_paid_for_once(composed, installed, machine, monkeypatch):
    def imports_after_composing():
        findings = composed(setting).findings
        assert "vLLM 0.17.1 could not be asked" in str(findings)
        assert "killed by signal 9" in str(findings)
        return len((machine.folder / "imports").read_text())

    setting = installed("0.17.1", CRASH)
    assert [imports_after_composing(), imports_after_composing()] == [1, 1]
    tomorrow = time.time() + 25 * 3600
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    assert imports_after_composing() == 2
    assert composed(installed("0.17.1")).findings == []  # mended


def test_a_released_plan_keeps_its_essence():
    """Stored sweeps hold digests of it, and `launch NAME` compares it with the running Plan's."""
    (path,) = (REPO / "tests/fixtures/state").glob("runs/*/record.json")
    stored = json.loads(path.read_text())["plan"]
    identity = storage.decode(Plan, stored).identity()
    assert identity.keys() == stored.keys() - {"name", "source", "folder", "link"}
    assert identity["policy"].keys() == stored["policy"].keys()


def test_what_an_upgrade_learns_of_the_engine_is_no_change(composed):
    plan = composed("TENSOR_PARALLEL_SIZE=2").plan
    as_released = json.loads(storage.to_json(plan)) | {"memory_fraction": 0.9}
    as_released.pop("world_size", None)
    assert storage.decode(Plan, as_released).identity() == plan.identity()
    assert plan.identity()["memory_fraction"] == 0.9
    assert composed("TENSOR_PARALLEL_SIZE=2", "GPU_MEMORY_UTILIZATION=0.92").plan.identity() != plan.identity()
