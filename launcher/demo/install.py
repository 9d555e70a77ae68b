"""vLLM in an environment of its own, with the demo's plugin and model."""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT

from launcher import storage, units
from launcher.config.names import SHIPPED, Source, find_site
from launcher.errors import ConfigError, LaunchError, Say
from launcher.plan.compose import compose
from launcher.preflight.fetch import fetch

VLLM = "vllm==0.33.0"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEEDED_BYTES = 12 * 2**30
_PLUGIN = Path(__file__).with_name("plugin")


def install(folder: Path, free_bytes: int, say: Say) -> None:
    """Install the demo. This is safe to repeat, and to interrupt."""
    _install_engine(folder, free_bytes, say)
    composition = compose(Source("vllm", str(SHIPPED), find_site(SHIPPED, "demo")))
    composition.findings.raise_errors()
    fetch(composition.plan, composition.variables.secret_values, say)
    say(f"The demo is installed in {folder}. Next: launch D-kv6-async-pack --site demo")


def _install_engine(folder: Path, free_bytes: int, say: Say) -> None:
    """The stamp that marks it complete is written last."""
    from uv import find_uv_bin  # An offline machine may do without uv, which only the demo needs.

    stamp, python = folder / "installed", str(folder / "bin/python")
    wanted = storage.digest([VLLM, MODEL, *(path.read_text() for path in sorted(_PLUGIN.glob("*.*")))])
    has_engine = (folder / "bin/vllm").exists() and os.path.exists(python)
    if has_engine and stamp.exists() and stamp.read_text() == wanted:
        return
    if platform.machine() != "x86_64":
        raise ConfigError("The demo needs Linux on x86-64. Elsewhere, name your own vLLM: see `launch init`.")
    if not has_engine and free_bytes < NEEDED_BYTES:
        raise LaunchError(
            f"The demo needs {units.gib(NEEDED_BYTES)} of disk space, and {folder} has {units.gib(free_bytes)}. "
            "Free some, or set LAUNCH_DEMO to a folder elsewhere."
        )
    folder.mkdir(parents=True, exist_ok=True)
    uv = find_uv_bin()
    pip = [uv, "pip", "install", "--python", python, "--compile-bytecode"]
    with storage.locked(folder), tempfile.TemporaryDirectory() as scratch:
        plugin = str(shutil.copytree(_PLUGIN, Path(scratch, "plugin")))  # Building writes beside the source.
        steps = {
            f"Making an environment in {folder}": [
                uv,
                "venv",
                "--allow-existing",
                "--python",
                sys.executable,
                str(folder),
            ],
            f"Installing {VLLM} (about 9 GB, which takes minutes)": [*pip, VLLM],
            "Installing the CPU kernels and the draft hook": [*pip, "--reinstall", plugin],
        }
        env = {**os.environ, "UV_SYSTEM_CERTS": "1", "DO_NOT_TRACK": "1"}
        for number, (title, argv) in enumerate(steps.items(), 1):
            say(f"[{number}/{len(steps)}] {title}")
            step = subprocess.run(argv, env=env, stdout=PIPE, stderr=STDOUT, stdin=DEVNULL, check=False)
            if step.returncode:
                say(step.stdout.decode(errors="replace").rstrip())
                raise LaunchError(f"{title} failed; the reason is above. `launch demo install` carries on from here.")
        stamp.write_text(wanted)
