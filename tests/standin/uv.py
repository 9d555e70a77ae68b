"""A stand-in for `uv venv DIR` and `uv pip install --python DIR vllm==VERSION`, which installs the stand-in engine."""

import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def install(folder, version):
    (packages,) = Path(folder).glob("lib/*/site-packages")
    shutil.copytree(HERE / "askable", packages, dirs_exist_ok=True)
    shutil.copytree(HERE / "bench/vllm/benchmarks", packages / "vllm/benchmarks")
    for name in ("engine.py", "answers.py", "core.py", "middleware.py"):
        shutil.copy(HERE / name, packages)
    (info := packages / f"vllm-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    (command := Path(folder, "bin/vllm")).write_text(f"#!{folder}/bin/python\nimport engine\nengine.serve()\n")
    command.chmod(0o755)


match sys.argv[1:]:
    case ["venv", folder]:
        subprocess.run(["/usr/bin/python3", "-m", "venv", "--without-pip", folder], check=True)
    case ["pip", "install", "--python", folder, wanted]:
        install(folder, wanted.removeprefix("vllm=="))
    case _:
        sys.exit("The stand-in does not know these arguments.")
