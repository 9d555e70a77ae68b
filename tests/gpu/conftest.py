"""Real vLLM on a real, idle GPU: `scripts/test --gpu VLLM MODEL`. Everything listens on loopback.

GPU_TEST_SETTINGS   more lines for each config, such as ATTENTION_BACKEND=TRITON_ATTN
GPU_TEST_INDEX      the GPU to use; 0 by default
GPU_TEST_KEEP       a folder that receives the runs' logs and records, and replies of /metrics
GPU_TEST_PYTHON     an interpreter that has the launcher and pytest already, for a machine that is offline
"""

import os
import shutil
from pathlib import Path

import pytest
from harness import Machine, free_port


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.gpu)
            item.add_marker(pytest.mark.timeout(1800))


class Box(Machine):
    """The shipped configs, with the user's vLLM and model in the demo's place."""

    def __init__(self, folder):
        super().__init__(folder)
        own = {name: value for name, value in self.env.items() if name.startswith(("LAUNCH_", "TEST_"))}
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("LAUNCH_")} | own
        self.index = int(os.environ.get("GPU_TEST_INDEX", "0"))
        self.kept = Path(os.environ.get("GPU_TEST_KEEP") or folder / "kept")
        self.kept.mkdir(parents=True, exist_ok=True)
        self.launch("init", self.root)
        with (self.root / "configs/site.env").open("a") as site:
            site.write(
                "LAUNCH_USE=sites/demo\n"
                f"LAUNCH_ENGINE_CMD={os.environ['GPU_TEST_VLLM']}\n_MODEL={os.environ['GPU_TEST_MODEL']}\n"
                f"LAUNCH_GPUS={self.index}\nPORT={free_port()}\nLAUNCH_HEALTH_INTERVAL=0.5\n"
                f"{os.environ.get('GPU_TEST_SETTINGS', '')}\n"
            )

    def card(self):
        return next(card for card in self.json("gpus") if card["index"] == self.index)

    def metrics(self, name, keep_as=None):
        text = self.get("/metrics", name).text
        if keep_as:
            (self.kept / f"{keep_as}.metrics").write_text(text)
        return text


@pytest.fixture(scope="session")
def box(tmp_path_factory):
    if "GPU_TEST_VLLM" not in os.environ:
        pytest.fail("Run these with: scripts/test --gpu VLLM MODEL", pytrace=False)
    box = Box(tmp_path_factory.mktemp("gpu"))
    box.idle = box.card()
    assert not box.idle["pids"], f"GPU {box.index} is in use. Choose another with GPU_TEST_INDEX."
    yield box
    try:
        box.launch("stop", "--all", "--now")
        box.assert_clean()
    finally:
        box.power_cut()
        for run in box.state.glob("runs/*"):
            shutil.copytree(run, box.kept / run.name, ignore=shutil.ignore_patterns("*.sock", "overlay"))
