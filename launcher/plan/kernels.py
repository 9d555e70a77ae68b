"""One folder for Triton's kernels. Left alone, vLLM compiles them into one, and the next start looks in another."""

import os
from collections.abc import Mapping
from pathlib import Path

from launcher.engines.kinds import VLLM
from launcher.plan.model import Plan
from launcher.plan.mounts import can_be_made

_FOLDER = "TRITON_CACHE_DIR"


def lasting_cache(plan: Plan, seen: Mapping[str, str]) -> dict[str, str]:
    """For a rank on this machine's GPUs, whose variables are `seen`."""
    if plan.kind is not VLLM or _FOLDER in (*seen, *plan.unset):
        return {}
    usual = os.path.join(seen.get("XDG_CACHE_HOME") or "~/.cache", "vllm")
    root = Path(plan.folder, os.path.expanduser(seen.get("VLLM_CACHE_ROOT") or usual))
    folder = root / "torch_compile_cache/triton"  # so that it is cleared with the rest
    return {_FOLDER: str(folder)} if can_be_made(folder / "kernel") else {}  # an eager engine needs no writable root
