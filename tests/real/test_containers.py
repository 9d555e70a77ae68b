"""Under real podman. With no registry, the image holds only the engine, and borrows the host's /usr."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tarfile

import pytest
from harness import PROXY, ROUTER, STANDIN, free_port, until
from standbys import crash_into_the_standby, standby_pid

from launcher.plan.machine import demo_dir

LIMITS = "--ulimit nofile=4096:4096 --ulimit nproc=4096:4096 -v /usr:/usr:ro -v /etc:/etc:ro"


@pytest.fixture
def podman(machine, tmp_path_factory):
    store = tmp_path_factory.mktemp("podman")
    command = f"podman --root {store}/root --runroot /run/launch-test-{os.getpid()} --runtime runc --storage-driver vfs"
    command += " --cgroup-manager cgroupfs --events-backend file"
    tree = machine.write("image/opt/site-packages/vllm/__init__.py", "").parents[3]
    for name in ("bin", "lib", "lib64", "sbin"):
        (tree / name).symlink_to(f"usr/{name}")
    (tree / "tmp").mkdir()
    for name in ("engine.py", "answers.py", "core.py", "middleware.py"):
        shutil.copy(STANDIN / name, tree / "opt")

    def run(*arguments):
        return subprocess.check_output([*command.split(), *arguments], text=True, stderr=subprocess.DEVNULL)

    def make_image(word, env="PYTHONPATH=/opt/site-packages"):
        (tree / "opt/site-packages/vllm/words.py").write_text(f"WORD = {word!r}\n")
        with tarfile.open(store / "image.tar", "w") as archive:
            archive.add(tree, ".")
        run("import", "--change", f"ENV {env}", str(store / "image.tar"), "localhost/engine")

    run.make_image, run.command = make_image, command
    settings = f"LAUNCH_IMAGE=localhost/engine\nLAUNCH_CONTAINER_CMD={command}\nLAUNCH_CONTAINER_ARGS={LIMITS}\n"
    machine.write("profiles/box.env", settings)
    yield run
    try:
        machine.launch("stop", "--all", "--now")
        assert run("ps", "--all", "--quiet", "--filter", "label=launch.run") == ""
    finally:
        run("rm", "--all", "--force", "--time", "0")
        shutil.rmtree(f"/run/launch-test-{os.getpid()}", ignore_errors=True)


def boxed(machine, *lines):
    machine.config("a", "LAUNCH_USE=box", "LAUNCH_ENGINE_CMD=/usr/bin/python3 /opt/engine.py", *lines)


def test_start_overlay_crash_restart_and_stop(machine, podman):
    podman.make_image("stock")
    stranger = podman("run", "-d", "--network", "none", *LIMITS.split(), "localhost/engine", "/bin/sleep", "600")[:12]
    machine.write("words.py", "WORD = 'patched'\n")
    boxed(
        machine, "LAUNCH_OVERLAYS=words.py=/opt/site-packages/vllm/words.py", "API_KEY=hunter2-key", "ODD='a \"b\" $c'"
    )
    machine.launch("a")
    key = {"Authorization": "Bearer hunter2-key"}
    assert (machine.word(headers=key), machine.facts()["env"]["ODD"]) == ("patched", 'a "b" $c')
    assert not any("hunter2" in line for line in machine.command_lines())
    assert machine.post("/tokenize").status_code == 401
    ours = podman("ps", "--quiet", "--filter", "label=launch.run").strip()
    assert podman("inspect", "--format", "{{.HostConfig.LogConfig.Type}}", ours).strip() == "none"
    podman("kill", podman("ps", "--quiet", "--filter", "label=launch.run").strip())
    machine.reaches("ready", restarts=1)
    os.kill(machine.pid(), signal.SIGKILL)  # the client alone, which leaves its container behind
    machine.reaches("ready", restarts=2)
    machine.launch("restart")
    assert machine.word(headers=key) == "patched"
    machine.launch("stop")
    assert podman("ps", "--all", "--quiet").split() == [stranger]


def test_under_sudo_the_key_the_cache_and_a_snapshot_arrive(machine, podman):
    podman.make_image("stock")
    sudo = machine.write("sudo", '#!/bin/sh\nunset VLLM_API_KEY\nexec "$@"\n')
    sudo.chmod(0o755)
    snapshot = machine.write("models--acme--tiny/blobs/abc", "{}").parents[1] / "snapshots/1"
    snapshot.mkdir(parents=True)
    (snapshot / "config.json").symlink_to("../../blobs/abc")
    hub, client = machine.folder / "hub", f"LAUNCH_CONTAINER_CMD={sudo} ${{LAUNCH_CONTAINER_CMD}}"
    boxed(machine, client, "API_KEY='hunter2 \"$x #='", f"MODEL={snapshot}", f"HF_HOME={hub}", "TENSOR_PARALLEL_SIZE=2")
    machine.launch("a")
    assert machine.post(max_tokens=1).status_code == 401
    assert machine.word(headers={"Authorization": 'Bearer hunter2 "$x #='}) == "stock"
    inside = podman("ps", "--quiet").strip()
    podman("exec", inside, "/bin/sh", "-c", f'cp {snapshot}/config.json "$HF_HOME/kept"')
    assert (hub / "kept").read_text() == "{}"
    assert int(podman("exec", inside, "/bin/df", "--output=size", "-m", "/dev/shm").split()[-1]) > 160


def test_a_moved_tag_changes_no_restart_and_a_leftover_blocks_nothing(machine, podman):
    podman.make_image("first")
    boxed(machine)
    machine.launch("a")
    podman.make_image("second")
    machine.launch("restart")
    assert machine.word() == "first"
    machine.power_cut()
    machine.launch("a")
    assert machine.word() == "second"
    assert len(podman("ps", "--all", "--quiet").split()) == 1


def test_the_stats_file_is_read_from_outside(machine, podman):
    podman.make_image("stock")
    boxed(machine, PROXY, "VLLM_DSPARK_REMOTE_STATS_FILE=/tmp/stats.json")
    machine.launch("a")
    inside = podman("ps", "--quiet").strip()
    podman("exec", inside, "/bin/sh", "-c", """echo '{"disabled_reason": "wrong identity"}' > /tmp/stats.json""")
    until(lambda: "wrong identity" in machine.status()["reason"])


def test_a_stranger_that_takes_the_port_during_the_start_is_not_ready(machine, podman):
    podman.make_image("stock")
    boxed(machine, f"PORT={(port := free_port())}", "FAKE_DELAY=600")
    launch = machine.begin("a")
    until(lambda: "core" in machine.launch("logs", "a", code=None).stdout)
    with socket.create_server(("127.0.0.1", port)):
        assert "not by our engine" in launch.communicate()[1]
    assert launch.returncode == 1


def test_containers_on_two_nodes(machine, podman, nodes):
    """The shape of the dgx-spark site."""
    run = "a-nodes"
    podman.make_image("stock")
    machine.write("words.py", "WORD = 'patched'\n")
    remote = [line for line in PROXY.splitlines() if not line.startswith("SERVICE_")]
    stats = "VLLM_DSPARK_REMOTE_STATS_FILE=/tmp/stats.json"
    boxed(machine, "LAUNCH_OVERLAYS=words.py=vllm/words.py", "FAKE_OWN_PROXY=1", *remote, stats)
    machine.launch(run)
    assert machine.word(name=run) == "patched"
    podman.make_image("moved")
    podman("kill", podman("ps", "--quiet", "--filter", "name=rank1$").strip())
    machine.reaches("ready", run, 60, restarts=1)
    assert len(set(images := podman("ps", "--format", "{{.ImageID}}").split())) == 1 < len(images)
    assert podman("images", "--quiet", "localhost/engine").strip() not in images
    head = podman("ps", "--quiet", "--filter", "name=engine$").strip()
    podman("exec", head, "/bin/sh", "-c", """echo '{"async_dead": true}' > /tmp/stats.json""")
    assert "proxy process is dead" in machine.reaches("degraded", run)["reason"]
    machine.launch("restart")
    machine.sweep(run)
    assert machine.json("sweep", "s", "--replace", code=0)["cells"][0]["ok"]
    assert machine.word(name=run) == "patched"


@pytest.fixture
def boxed_vllm(demo, podman, patched_core):
    """The profile `real`: vLLM in a container, with an overlay."""
    podman.make_image("unused", f"PATH={demo_dir()}/bin:/usr/bin")
    mounts = "".join(f" -v {folder}:{folder}:ro" for folder in {demo_dir(), sys.base_prefix} - {"/usr"})
    settings = (
        f"LAUNCH_USE=box\nLAUNCH_CONTAINER_ARGS+='{mounts} --shm-size 1g'\nLAUNCH_ENGINE_CMD=vllm\nHF_HUB_OFFLINE=1\n"
    )
    demo.write("profiles/real.env", settings + f"LAUNCH_OVERLAYS=core.py={patched_core}\n")


def test_a_standby_waits_in_a_container_of_its_own(machine, podman):
    podman.make_image("stock")
    machine.write("words.py", "WORD = 'patched'\n")
    boxed(machine, "LAUNCH_OVERLAYS=words.py=/opt/site-packages/vllm/words.py", "LAUNCH_STANDBY=imported")
    machine.launch("a")
    arguments = machine.facts()["argv"]
    for restarts in (1, 2):
        parked = standby_pid(machine)
        assert len(podman("ps", "--quiet").split()) == 2
        os.kill(machine.pid(), signal.SIGKILL)
        machine.reaches("ready", restarts=restarts)
        assert (machine.pid(), machine.word(), machine.facts()["argv"]) == (parked, "patched", arguments)


@pytest.mark.long
def test_real_vllm_comes_back_from_a_standby_in_a_container(demo, boxed_vllm):
    demo.launch(run := "vllm-real-small-standby", "--set", "DTYPE=float32")
    crash_into_the_standby(demo, run, lambda: os.kill(demo.pid(name=run), signal.SIGKILL))
    assert demo.launch("logs", "-n", "0").stdout.count("Initializing a patched engine") == 2


def test_a_pair_has_a_container_for_each_engine_and_restarts_only_the_lost_one(machine, podman):
    podman.make_image("stock")
    machine.write("image/opt/site-packages/nixl-1.dist-info/METADATA", "Name: nixl\nVersion: 1\n")
    boxed(machine, "LAUNCH_ROLES='prefill=1 decode=1'", f"LAUNCH_ROUTER_CMD={ROUTER}")
    assert "lacks nixl" in machine.launch("a", code=2).stderr
    podman.make_image("stock")
    machine.launch("a")

    def container_of(role):
        return podman("ps", "--quiet", "--filter", f"name=-{role}$").strip()

    decode = container_of("decode")
    podman("kill", container_of("prefill"))
    machine.reaches("ready", restarts=1)
    assert (machine.word(), container_of("decode")) == ("stock", decode)
