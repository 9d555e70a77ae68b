"""What a container is given, against a stand-in for Docker's client. tests/real has the real podman."""

import json
import os
import sys
from pathlib import Path

import pytest
from harness import STANDIN

from launcher.errors import Busy, ConfigError
from launcher.host import gpus
from launcher.host.containers import Container
from launcher.host.gpus import Gpu
from launcher.plan import placement
from launcher.plan.invocation import invocation

# Runs the command with only the variables that its options give, and notes what it saw.
DOCKER = """
import json, os, sys
words = sys.argv[1:]
if words[0] == "image":
    print("sha256:abc")
elif words[0] == "exec":
    os.execvp(words[2], words[2:])
elif words[0] == "run":
    options, command = words[: words.index("--entrypoint=")], words[words.index("--entrypoint=") + 2 :]
    given = lambda flag: [value for option, value in zip(options, options[1:]) if option == flag]
    lines = [line for path in given("--env-file") for line in open(path).read().splitlines()] + given("-e")
    env = dict(line.split("=", 1) if "=" in line else (line, os.environ.get(line, "")) for line in lines)
    outside = {mount.split(":")[1]: mount.split(":")[0] for mount in given("-v")}
    env["PYTHONPATH"] = ":".join(outside.get(path, path) for path in env.get("PYTHONPATH", "").split(":"))
    seen = {
        "modes": [os.stat(path).st_mode & 0o777 for path in given("--env-file")],
        "missing": [mount for mount in given("-v") if not os.path.exists(mount.split(":")[0])],
    }
    json.dump(seen, open(os.environ["TEST_MACHINE"] + "/seen.json", "w"))
    os.execve(command[0], command, env | {name: os.environ[name] for name in ("TEST_MACHINE", "LAUNCH_PROCESS")
        if name in os.environ})
"""
SUDO = '#!/bin/sh\nexec env -i PATH="$PATH" TEST_MACHINE="$TEST_MACHINE" LAUNCH_PROCESS="$LAUNCH_PROCESS" "$@"\n'


def script(machine, name, text):
    path = machine.write(f"bin/{name}", text)
    path.chmod(0o755)
    return path


@pytest.fixture
def options(composed, machine, monkeypatch):
    """The values of one of the client's options."""
    monkeypatch.setitem(machine.env, "HOME", str(machine.folder / "home"))
    monkeypatch.setenv("HOME", machine.env["HOME"])
    for name in [name for name in os.environ if name.startswith("HF_")]:
        monkeypatch.delenv(name)

    def of(flag, *lines):
        plan = composed("LAUNCH_IMAGE=engine", *lines, to_run=False).plan
        plan = plan.for_node(plan.ranks[0]) if plan.remote else plan
        argv = invocation(plan, plan.ranks[0], placement.Placement(), Path("/run/folder"), os.environ).argv
        return [argv[at + 1] for at, word in enumerate(argv) if word == flag]

    return of


def test_sudo_keeps_the_key_and_missing_caches_are_made(machine):
    docker = script(machine, "docker", f"#!{sys.executable}\n{DOCKER}")
    client = f"LAUNCH_CONTAINER_CMD={script(machine, 'sudo', SUDO)} {docker}"
    engine = f"LAUNCH_ENGINE_CMD={sys.executable} {STANDIN / 'engine.py'}"
    key = "hunter2 \"$x' #="
    machine.config("a", "LAUNCH_IMAGE=engine", client, engine, f"HF_HOME={machine.folder}/hub", "API_KEY=${KEY_SECRET}")
    machine.launch("a", env={"HOME": str(machine.folder / "home"), "KEY_SECRET": key, "HF_HOME": None})
    assert machine.post(max_tokens=1).status_code == 401
    assert machine.word(headers={"Authorization": f"Bearer {key}"})
    assert json.loads((machine.folder / "seen.json").read_text()) == {"modes": [0o600], "missing": []}
    assert (machine.folder / "hub").is_dir()
    assert (machine.folder / "home/.cache/huggingface").is_dir()
    assert not any("hunter2" in line for line in machine.command_lines())
    assert not any(b"hunter2" in path.read_bytes() for path in machine.state.rglob("*") if path.is_file())


def test_a_secret_that_sudo_would_drop_is_refused(composed):
    lines = ["LAUNCH_IMAGE=engine", 'TLS_KEY="one\ntwo"']
    assert not composed(*lines, to_run=False).findings.failed
    assert "TLS_KEY has a line break" in str(
        composed(*lines, "LAUNCH_CONTAINER_CMD=sudo docker", to_run=False).findings
    )


@pytest.mark.parametrize("key", ["HF_HOME", "HF_HUB_CACHE", "VLLM_CACHE_ROOT", "DOWNLOAD_DIR"])
def test_a_configs_cache_is_mounted(options, tmp_path, key):
    assert f"{tmp_path}/big:{tmp_path}/big" in options("-v", f"{key}={tmp_path}/big")
    assert f"{tmp_path}/home/.cache/own:/root/.cache/own" in options("-v", f"{key}=/root/.cache/own")
    assert not (tmp_path / "big").exists()  # only a start makes it


def test_the_callers_hub_settings_follow(options, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_CACHE", f"{tmp_path}/hub")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert {f"HF_HUB_CACHE={tmp_path}/hub", "HF_HUB_OFFLINE=1"} <= set(options("-e"))
    assert f"{tmp_path}/hub:{tmp_path}/hub" in options("-v")
    assert "HF_HUB_OFFLINE=1" not in options("-e", "LAUNCH_UNSET=HF_HUB_OFFLINE")


@pytest.mark.parametrize(
    "mount",
    [r"-v \$HOME/serve:/root/.cache", "--volume=serve:/root/.cache/:rw,z", "--mount type=bind,src=/srv,dst=/root"],
)
def test_the_users_own_cache_is_not_hidden(options, tmp_path, mount):
    (tmp_path / "home/.cache/vllm").mkdir(parents=True)
    assert f"{tmp_path}/home/.cache/vllm:/root/.cache/vllm" in options("-v")
    mounts = options("-v", f"LAUNCH_CONTAINER_ARGS={mount}", "TORCH_EXTENSIONS_DIR=/root/.cache/built")
    assert [mount for mount in mounts if ":/root/.cache/" in mount] == []


def test_a_snapshots_links_do_not_dangle(options, machine):
    repository = machine.write("hub/models--acme--tiny/blobs/abc", "{}").parents[1]
    (snapshot := repository / "snapshots/123").mkdir(parents=True)
    (snapshot / "config.json").symlink_to("../../blobs/abc")
    (snapshot / "extra.bin").symlink_to(extra := machine.write("elsewhere/extra.bin", ""))
    assert {f"{repository}/blobs:{repository}/blobs:ro", f"{extra}:{extra}:ro"} <= set(
        options("-v", f"MODEL={snapshot}")
    )
    (current := machine.root / "current").symlink_to(snapshot)
    assert f"{repository}/blobs:{machine.folder}/blobs:ro" in options("-v", f"MODEL={current}")


def test_shared_memory_goes_by_the_world_size(options):
    two_nodes = ["LAUNCH_NODES=a b", "LAUNCH_MASTER_ADDR=a", "TENSOR_PARALLEL_SIZE=2"]
    assert options("--ipc", *two_nodes) == ["host"]
    assert options("--ipc", *two_nodes, "LAUNCH_CONTAINER_ARGS=--shm-size 1g") == options("--ipc") == []


@pytest.mark.parametrize(
    ("said", "error", "advice"),
    [
        ("failed to connect to the docker API at unix:///run/docker.sock; check if the path is", Busy, "not up"),
        ("Cannot connect to the Docker daemon at unix:///run/docker.sock.", Busy, "not up"),
        ("Error response from daemon: No such image: engine:latest", ConfigError, "Pull it first"),
        ("Error: inspecting object: engine: image not known", ConfigError, "Pull it first"),
        ("permission denied while trying to connect to the docker API", ConfigError, "without a prompt"),
        ("sudo: a password is required", ConfigError, "without a prompt"),
    ],
)
def test_only_a_missing_image_is_to_be_pulled(machine, said, error, advice):
    client = script(machine, "docker", f"#!/bin/sh\necho '{said}' >&2; exit 1\n")
    with pytest.raises(error, match=advice):
        Container((str(client),), "engine").identify()


@pytest.mark.parametrize(
    ("client", "user", "is_pinned"),
    [("podman", 1000, False), ("podman", 0, True), ("sudo podman", 1000, True), ("docker", 1000, True)],
)
def test_rootless_podman_is_not_pinned_unasked(composed, monkeypatch, client, user, is_pinned):
    monkeypatch.setattr(gpus, "discover", lambda: [Gpu(0, "GPU-0", "card", cpus=(1,))])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(os, "geteuid", lambda: user)

    def cpus(*lines):
        plan = composed("LAUNCH_IMAGE=x", f"LAUNCH_CONTAINER_CMD={client}", "PORT=auto", *lines, to_run=False).plan
        return placement.place(plan, [], [], {}).cpus["engine"]

    assert cpus() == ((1,) if is_pinned else ())
    assert cpus("LAUNCH_CPUS=0") == (0,)
