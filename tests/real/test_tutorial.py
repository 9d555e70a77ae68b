import os
import sys
from pathlib import Path

import pytest
from manual import DOCS, follow, steps_of

from launcher.plan.machine import demo_dir


@pytest.mark.long
def test_the_tutorial_as_written_on_real_vllm(private_network, demo):
    (home := demo.folder / "home").mkdir()
    after_the_quickstart = {
        "HOME": str(home),
        "PATH": f"{Path(sys.executable).parent}:{os.defpath}",
        "LAUNCH_ROOT": None,
        "LAUNCH_DEMO": str(demo_dir()),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
    }
    follow(steps_of(DOCS / "tutorial.md"), demo.environment(after_the_quickstart))
