"""The demo's engines, each in an environment of its own, and their model."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT
from typing import NamedTuple

from launcher import storage, units
from launcher.config.names import SHIPPED, Source, find_site
from launcher.errors import ConfigError, LaunchError, Say
from launcher.plan.compose import compose
from launcher.preflight.fetch import fetch

VLLM, SGLANG = "vllm==0.33.0", "sglang==1.0.1"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEEDED_BYTES = 12 * 2**30
_PLUGIN, _NO_KERNELS = Path(__file__).with_name("plugin"), Path(__file__).with_name("sglang_plugin")
# SGLang would bring another PyTorch and gigabytes of GPU kernels. On top of vLLM's packages, it imports only these.
_BESIDE_SGLANG = ("openai-harmony==0.0.4", "gguf==0.19.0", "meteorjson==3.13.0", "scipy", "soundfile")
_WITH_DEPENDENCIES = ("ipython", "xxhash", "zstandard", "distro", "easydict", "python-dateutil")
_FOR_PAIRS = {
    "vllm": ("vllm-router==0.1.17", "nixl==1.5.2", "nixl-cu13==1.5.2"),
    "sglang": ("sglang-router==0.3.2", "mooncake-transfer-engine-non-cuda==0.3.13.post1"),
}


class Step(NamedTuple):
    title: str
    arguments: tuple[str, ...]  # These are for `uv pip install`.
    source: Path | None = None  # This package of ours is built too.


def install(folder: Path, free_bytes: int, say: Say, engine: str = "vllm", pairs: bool = False) -> None:
    """Install the demo. This is safe to repeat, and to interrupt."""
    homes = {"vllm": folder, "sglang": folder / "sglang"}
    _install_vllm(folder, free_bytes, say)
    if engine == "sglang":
        _install_sglang(homes["sglang"], folder, say)
    for name, home in homes.items():
        if pairs and (home / "bin" / name).exists():
            step = Step(f"Installing {', '.join(_FOR_PAIRS[name])}", ("--no-deps", *_FOR_PAIRS[name]))
            _complete(home, "installed-pd", f"{name}-router", [step], say)
    composition = compose(Source("vllm", str(SHIPPED), find_site(SHIPPED, "demo")))
    composition.findings.raise_errors()
    fetch(composition.plan, composition.variables.secret_values, say)
    name = f"{engine}-pd" if pairs else "D-kv6-async-pack" if engine == "vllm" else engine
    say(f"The demo is installed in {folder}. Next: launch {name} --site demo")


def _install_vllm(folder: Path, free_bytes: int, say: Say) -> None:
    if platform.machine() != "x86_64":
        raise ConfigError("The demo needs Linux on x86-64. Elsewhere, name your own vLLM: see `launch init`.")
    if not (folder / "bin/vllm").exists() and free_bytes < NEEDED_BYTES:
        raise LaunchError(
            f"The demo needs {units.gib(NEEDED_BYTES)} of disk space, and {folder} has {units.gib(free_bytes)}. "
            "Free some, or set LAUNCH_DEMO to a folder elsewhere."
        )
    steps = [
        Step(f"Installing {VLLM} (about 9 GB, which takes minutes)", (VLLM,)),
        Step("Installing the CPU kernels and the draft hook", ("--reinstall",), _PLUGIN),
    ]
    _complete(folder, "installed", "vllm", steps, say)


def _install_sglang(home: Path, vllm_home: Path, say: Say) -> None:
    """It sees vLLM's packages behind its own, and vLLM sees none of SGLang's. Sweeps use vLLM's benchmark."""
    steps = [
        Step(f"Installing {SGLANG} (about 0.5 GB)", ("--no-deps", SGLANG, *_BESIDE_SGLANG)),
        Step("Installing what it imports", _WITH_DEPENDENCIES),
        Step("Installing a stand-in for its GPU kernels", ("--reinstall",), _NO_KERNELS),
    ]
    _complete(home, "installed", "sglang", steps, say)
    (_packages(home) / "vllm-demo.pth").write_text(f"{_packages(vllm_home)}\n")
    if not (benchmark := home / "bin/vllm").is_symlink():
        benchmark.symlink_to(vllm_home / "bin/vllm")


def _packages(home: Path) -> Path:
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(home)}))


def _complete(home: Path, stamp_name: str, program: str, steps: list[Step], say: Say) -> None:
    """The stamp that marks the steps as done is written last."""
    from uv import find_uv_bin  # An offline machine may do without uv, which only the demo needs.

    stamp, python = home / stamp_name, str(home / "bin/python")
    sources = (path.read_text() for step in steps if step.source for path in sorted(step.source.glob("*.*")))
    wanted = storage.digest([*(step.arguments for step in steps), *sources])
    if (home / "bin" / program).exists() and os.path.exists(python) and stamp.exists() and stamp.read_text() == wanted:
        return
    home.mkdir(parents=True, exist_ok=True)
    uv = find_uv_bin()
    with storage.locked(home), tempfile.TemporaryDirectory() as scratch:
        commands = {
            f"Making an environment in {home}": [uv, "venv", "--allow-existing", "--python", sys.executable, str(home)]
        }
        for step in steps:
            # Building writes beside the source.
            copy = [str(shutil.copytree(step.source, Path(scratch, "plugin")))] if step.source else []
            commands[step.title] = [
                uv,
                "pip",
                "install",
                "--python",
                python,
                "--compile-bytecode",
                *step.arguments,
                *copy,
            ]
        for number, (title, argv) in enumerate(commands.items(), 1):
            say(f"[{number}/{len(commands)}] {title}")
            _run(title, argv, say)
        stamp.write_text(wanted)


def _run(title: str, argv: list[str], say: Say) -> None:
    env = {**os.environ, "UV_SYSTEM_CERTS": "1", "DO_NOT_TRACK": "1"}
    done = subprocess.run(argv, env=env, stdout=PIPE, stderr=STDOUT, stdin=DEVNULL, check=False)
    if done.returncode:
        say(done.stdout.decode(errors="replace").rstrip())
        raise LaunchError(f"{title} failed; the reason is above. `launch demo install` carries on from here.")
