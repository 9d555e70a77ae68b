"""The dgx-spark site against the deployment that it stands for, its checks, and its example hook."""

import subprocess

import pytest
from harness import PROXY, REPO

from launcher.config.names import Source
from launcher.plan.compose import compose

R = "VLLM_DSPARK_REMOTE"
DEPTH = "VLLM_DSPARK_DEPTH_POLICY=conf"
HOOK = "configs/hooks/dgx-spark-before-start"


@pytest.fixture
def on_site(composed):
    def of(name, *sets):
        return compose(Source(name, str(REPO), str(REPO / "configs/sites/dgx-spark.env"), sets), to_run=False)

    return of


def test_each_rank_gets_what_their_scripts_add(machine):
    expected = set((REPO / "tests/fixtures/dgx-spark-variables.txt").read_text().split())
    shown = machine.json("show", "D-kv6-async-pack", "--root", REPO, "--site", "dgx-spark", env={"HOME": "/home/ops"})
    assert len(shown["ranks"]) == 2
    for words in (rank["container_argv"] for rank in shown["ranks"]):
        assert expected - set(words) == set()
        mounts = [word for word in words if ":/root/.cache" in word or ":/opt/" in word]
        assert mounts == ["/home/ops/.cache/dsv41-serve:/root/.cache", "/home/ops/CHANGE_ME:/opt/dsv41-ofl:ro"]
    assert shown["env"]["VLLM_ENGRAM_REMOTE"].count("rdma://") == 2


@pytest.mark.parametrize("name", ["A", "B", "C", "D", "D-kv6-async-pack", "D-kv6-async-pack-production"])
def test_only_placeholders_are_left_to_mend(on_site, name):
    composition = on_site(name, "API_KEY=hunter2")
    assert [finding for finding in composition.findings if "is a placeholder" not in finding.message] == []
    assert ("PYTHONPATH" in composition.plan.ranks[0].env) == (name[0] in "BD")


def test_remote_engram_needs_its_hook(on_site):
    findings = on_site("B", "_ENGRAM_REMOTE=rdma://10.0.0.3:1@10.0.0.1", "LAUNCH_UNSET=DSV41_ENGRAM_OVERLAY").findings
    (finding,) = (finding for finding in findings if "sitecustomize" in finding.message)
    assert finding.where.startswith("configs/B.env:")
    assert "needs DSV41_ENGRAM_OVERLAY." in finding.message


@pytest.mark.parametrize(
    ("lines", "error"),
    [
        ([DEPTH, f"{R}_POLICY=Capacity"], f"needs {R}_ROUND_MS and {R}_DRAFT_MS"),
        ([DEPTH, f"{R}_POLICY=resilience", f"{R}_ROUND_MS=1,2,3,4,5,6"], f"needs {R}_DRAFT_MS"),
        ([DEPTH, f"{R}_POLICY=capacity", f"{R}_ROUND_MS=1,2", f"{R}_DRAFT_MS=0"], "need 6"),
        ([DEPTH, f"{R}_POLICY=CAPACITY", f"{R}_ROUND_MS=1,2,3,4,5,6", f"{R}_DRAFT_MS=0"], ""),
        ([DEPTH, f"{R}_POLICY=shadow", f"{R}_ROUND_MS=1,2"], ""),
        ([f"{R}_POLICY=capacity"], ""),
    ],
)
def test_a_depth_policy_needs_its_two_costs(composed, lines, error):
    errors = [finding.message for finding in composed(PROXY, *lines).findings if finding.level == "error"]
    assert [error in message for message in errors] == ([True] if error else [])


@pytest.fixture
def hook(machine):
    """As `init` copies it, on a node whose docker and sudo only note their arguments."""
    machine.launch("init", machine.root)
    for tool in ("docker", "sudo", "sync"):
        machine.write(f"bin/{tool}", f'#!/bin/sh\necho {tool} "$@" >> {machine.folder}/calls\n').chmod(0o755)
    (machine.root / "bin/sudo").write_text((machine.root / "bin/sudo").read_text() + "read -r value\n")
    for index, kind in ((2, "IB/RoCE v1"), (3, "RoCE v2")):
        machine.write(f"sys/roce0/ports/1/gids/{index}", "0000:0000:0000:0000:0000:ffff:0a00:00c9\n")
        machine.write(f"sys/roce0/ports/1/gid_attrs/types/{index}", f"{kind}\n")
    machine.write("checkout/offload/engram/spark/py/sitecustomize.py", "")
    env = {
        "PATH": f"{machine.root}/bin:/usr/bin:/bin",
        "HOME": str(machine.folder),
        "INFINIBAND_SYSFS": f"{machine.root}/sys",
        "NCCL_IB_HCA": "roce0,roce1",
        "NCCL_IB_GID_INDEX": "3",
        "VLLM_HOST_IP": "10.0.0.201",
        "VLLM_ENGRAM_REMOTE_ROOT": "/root/.cache/dsv41-offload",
        "EXL3_ROUTER": "1",
    }
    argv = [machine.root / HOOK, machine.root / "checkout", "image", "build", "all"]
    return lambda **changes: subprocess.run(argv, env=env | changes, capture_output=True, text=True)


def test_the_example_hook_prepares_a_node(hook, machine):
    wrong, down = hook(NCCL_IB_GID_INDEX="2"), hook(VLLM_HOST_IP="10.0.0.9")
    assert (wrong.returncode, down.returncode) == (1, 75)
    assert "has GID index 3, not 2" in wrong.stdout
    assert hook().returncode == 0
    assert (machine.folder / ".cache/dsv41-serve/dsv41-offload/offload/engram/spark/py/sitecustomize.py").exists()
    build, *dropping = (machine.folder / "calls").read_text().splitlines()
    assert build.endswith("/.cache/dsv41-serve:/root/.cache -e EXL3_ROUTER --entrypoint= image build all")
    assert dropping == ["sync", "sudo -n tee /proc/sys/vm/drop_caches"]
