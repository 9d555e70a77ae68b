"""Each guide as written, with the real daemons, on the stand-in engine and simulated GPUs.

`uv` and `docker pull` are stand-ins too, since a real vLLM has gigabytes.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from harness import STANDIN, until
from imitation import REPOSITORY
from manual import DOCS, Step, follow, steps_of
from test_containers import LIMITS, podman  # noqa: F401 - a fixture
from test_slurm import slurm  # noqa: F401 - a fixture
from test_systemd import NAMESPACES, systemctl  # noqa: F401 - a fixture

GUIDES = {page.stem: page for page in sorted(DOCS.glob("guides/*.md"))}
WITH_A_TEST_OF_THEIR_OWN = ("containers", "nodes", "slurm", "run-at-boot")
ON_GPUS = ("two-models", "replicas", "recover-in-seconds")
PATCH = "--- a/vllm/config/__init__.py\n+++ b/vllm/config/__init__.py\n@@ -1,0 +2 @@\n+FIXED = True\n"


class Reader:
    """Somebody who has followed the tutorial up to its step 3."""

    def __init__(self, machine):
        self.machine, self.engine = machine, machine.root / "engines/first"
        self.site = [f"LAUNCH_ENGINE_CMD={self.engine}/bin/vllm", f"HF_HUB_CACHE={machine.root}/hub"]
        self.site += ["ENV_FAKE_BUILDS=/dev/null", f"ENV_FAKE_HUB={self.engine}/hub.json"]
        self.program("uv", f'exec {sys.executable} {STANDIN}/uv.py "$@"')
        self.program("sudo", 'exec "$@"')
        for arguments in (["venv", self.engine], ["pip", "install", "--python", self.engine, "vllm==0.33.0"]):
            subprocess.run([machine.root / "bin/uv", *arguments], check=True)
        text = "".join(page.read_text() for page in (DOCS / "tutorial.md", *GUIDES.values()))
        models = re.findall(r"(?<=MODEL=)\w+/[\w.-]+", text)
        (self.engine / "hub.json").write_text(json.dumps(dict.fromkeys(models, REPOSITORY)))
        machine.write("adapters/sql/adapter_config.json", "{}")
        machine.write("adapters/sql/adapter_model.safetensors", "weights")
        machine.write("serving/patches/fix.patch", PATCH)

    def program(self, name, script):
        self.machine.write(f"bin/{name}", f"#!/bin/sh\n{script}\n").chmod(0o755)

    def follows(self, guide, first="launch chat", **options):
        tutorial = [step.command for step in steps_of(DOCS / "tutorial.md")]
        earlier = tutorial[: tutorial.index("launch restart chat --reload")]
        commands = [line for line in earlier if line.startswith(("launch init", "cd", "cat", "sed", "echo"))]
        site = self.machine.write("site.env", "\n".join([*self.site, ""]))
        steps = [Step(command, "") for command in (*commands, f"cp {site} configs/site.env", first)]
        home = str(self.machine.root)
        path = f"{home}/bin:{Path(sys.executable).parent}:{os.defpath}"
        env = self.machine.environment({"HOME": home, "PATH": path, "LAUNCH_ROOT": None})
        follow(steps + steps_of(GUIDES[guide]), env, **options)


@pytest.fixture
def reader(private_network, machine):
    (machine.root / "configs").rmdir()
    return Reader(machine)


@pytest.mark.parametrize("guide", [name for name in GUIDES if name not in WITH_A_TEST_OF_THEIR_OWN])
def test_a_guide(reader, guide):
    if guide in ON_GPUS:
        reader.machine.gpus(*[{}] * 4)
    reader.follows(guide)


def test_containers(reader, podman):  # noqa: F811
    podman.make_image("unused", f"PATH={reader.engine}/bin:/usr/bin")
    reader.program("docker", f'[ "$1" = pull ] && exec {podman.command} tag localhost/engine "$2"')
    mount = f"-v {reader.engine}:{reader.engine}:ro"
    reader.site += [f"LAUNCH_CONTAINER_CMD={podman.command}", f"LAUNCH_CONTAINER_ARGS={LIMITS} {mount}"]
    reader.follows("containers")


def test_nodes(reader, nodes):
    reader.site.append(f"LAUNCH_USE={reader.machine.root}/profiles/ssh.env")
    reader.follows("nodes")


def test_slurm(reader, slurm):  # noqa: F811
    reader.follows("slurm", first="true")
    until(lambda: not slurm("squeue", "--noheader") and not reader.machine.processes(), 120)


def test_run_at_boot(reader, systemctl):  # noqa: F811
    private = "mount --bind ~/units /etc/systemd/system && mount -t tmpfs tmpfs /var/spool/cron/crontabs"
    shell = ("nsenter", "--target", str(systemctl.init.pid), *NAMESPACES, "bash")
    reader.follows("run-at-boot", first=f"{private} && launch chat", shell=shell)
