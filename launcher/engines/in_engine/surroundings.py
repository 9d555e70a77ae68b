"""Reports what the engine would find around it: files, the folder for its sockets, and its CUDA build."""

from __future__ import annotations

import glob
import importlib.util
import os
import runpy
import tempfile
from typing import Any

from launcher.engines.in_engine.prelude import read_request, reply


def describe(path: str) -> dict[str, Any]:
    """Its `stamp` changes with the file, or with any file in the folder."""
    path = os.path.expanduser(path)
    try:
        members = [entry.path for entry in os.scandir(path)] if os.path.isdir(path) else [path]
        present = filter(os.path.exists, sorted(members))
        stamp = [(name, os.stat(name).st_size, os.stat(name).st_mtime_ns) for name in present]
        os.stat(path)
    except OSError as error:
        return {"problem": error.strerror}
    return {"stamp": stamp} if os.access(path, os.R_OK) else {"problem": "Permission denied"}


def cuda_build() -> str | None:
    """Return PyTorch's CUDA version, read without the seconds that its import takes."""
    spec = importlib.util.find_spec("torch")
    file = os.path.join(os.path.dirname(spec.origin), "version.py") if spec and spec.origin else ""
    return runpy.run_path(file).get("cuda") if os.path.isfile(file) else None


def has_cuda_compatibility(switch: str) -> bool:
    """Look for NVIDIA's libraries that let a newer CUDA run on an older driver."""
    is_asked_for = os.environ.get(switch, "0") != "0"
    is_on_the_path = "compat" in os.environ.get("LD_LIBRARY_PATH", "")
    return is_asked_for or is_on_the_path or bool(glob.glob("/usr/local/cuda*/compat/libcuda.so*"))


def main() -> None:
    request = read_request()
    chosen = os.environ.get(request["socket_variable"])
    variable, folder = (request["socket_variable"], chosen) if chosen else ("TMPDIR", tempfile.gettempdir())
    reply({
        "paths": {path: describe(path) for path in request["paths"]},
        "sockets": {"variable": variable, "folder": folder, "is_writable": os.access(folder, os.W_OK | os.X_OK)},
        "cuda": cuda_build(),
        "has_cuda_compatibility": has_cuda_compatibility(request["compatibility_variable"]),
    })  # fmt: skip


if __name__ == "__main__":
    main()
