"""How many GPUs a Plan needs, and what is said when it cannot have them."""

import os
import shutil
import subprocess

import pytest

from launcher.errors import Busy, ConfigError
from launcher.host import gpus
from launcher.host.gpus import Gpu
from launcher.plan import placement


@pytest.fixture
def placed(composed, monkeypatch):
    def place(*lines, **card):
        monkeypatch.setattr(gpus, "discover", lambda: [Gpu(0, "GPU-0", "card", **card)])
        composition = composed("PORT=auto", *lines)
        assert not composition.findings.failed, composition.findings
        return [gpu.index for gpu in placement.place(composition.plan, [], [], {}).gpus["engine"]]

    return place


@pytest.mark.parametrize(
    ("nodes", "tensor", "data", "local", "each"),
    [("a b", 2, 4, 2, 4), ("a b", 2, 4, "", 4), ("a b c d", 8, 2, 1, 4), ("", 2, 4, 2, 4), ("", 2, 4, 1, 2)],
)
def test_the_local_data_parallel_size_is_for_each_node(composed, nodes, tensor, data, local, each):
    sizes = [f"TENSOR_PARALLEL_SIZE={tensor}", f"DATA_PARALLEL_SIZE={data}", f"DATA_PARALLEL_SIZE_LOCAL={local}"]
    plan = composed(f"LAUNCH_NODES={nodes}", "LAUNCH_MASTER_ADDR=a", *sizes, to_run=False).plan
    assert {rank.gpus.count for rank in plan.ranks} == {each}


def test_the_engines_own_fraction_must_be_free(placed):
    with pytest.raises(Busy, match=r"the engine needs 92\.0 GiB"):
        placed(total=100 * 2**30, free=91 * 2**30)


def test_a_named_process_may_stay_on_the_gpu(placed, tmp_path):
    server = subprocess.Popen([shutil.copy(shutil.which("cat"), tmp_path / "nvidia-cuda-mps-server")], stdin=-1)
    try:
        with pytest.raises(Busy, match="LAUNCH_GPU_ALLOW"):
            placed("LAUNCH_GPU_SHARE=1", pids=(server.pid,))
        assert placed("LAUNCH_GPU_ALLOW=Xorg nvidia-cuda-mps-server", pids=(server.pid,)) == [0]
        with pytest.raises(Busy, match=f"in use by pid {os.getpid()} "):
            placed("LAUNCH_GPU_ALLOW=nvidia-*", pids=(server.pid, os.getpid()))
    finally:
        server.communicate()
    assert placed("LAUNCH_GPU_ALLOW=*", pids=(server.pid,)) == [0]  # as another namespace's is, it cannot be seen
    with pytest.raises(Busy, match=r"has 1\.0 GiB free"):
        placed("LAUNCH_GPU_ALLOW=*", pids=(server.pid,), total=2**33, free=2**30)


def test_a_service_that_has_the_only_gpu_is_named(placed):
    service = ["SERVICE_DRAFTER_CMD=sleep 1", "SERVICE_DRAFTER_GPUS=0"]
    with pytest.raises(ConfigError, match=r"GPU 0 is given to the service drafter \(SERVICE_DRAFTER_GPUS\)"):
        placed(*service)
    assert placed(*service, "LAUNCH_GPUS=0") == [0]
