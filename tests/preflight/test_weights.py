"""The same weights come back, and nothing is downloaded once something has been stopped."""

import json
import os
import shutil
import signal

import pytest
from imitation import REPOSITORY, Bench

from launcher.errors import ConfigError

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def bench(machine, composed):
    return Bench(machine, composed)


def served_commit(machine):
    argv = machine.facts()["argv"]
    assert argv[argv.index("--served-model-name") + 1] == "acme/tiny"
    return os.path.basename(argv[1])


def move_main(bench):
    """As the hub, and then another program that shares the cache, would."""
    bench.hub.write_text(json.dumps({"acme/tiny": REPOSITORY, "main": NEW}))
    folder = bench.cache / "models--acme--tiny"
    shutil.copytree(folder / "snapshots" / OLD, folder / "snapshots" / NEW)
    (folder / "refs/main").write_text(NEW)


def test_a_crash_a_restart_a_reboot_and_a_rollback_serve_the_same_commit_without_the_hub(bench, machine):
    bench.compose("MODEL=acme/tiny")
    machine.launch("a")
    assert served_commit(machine) == OLD
    move_main(bench)
    bench.hub.unlink()
    os.kill(machine.pid(), signal.SIGKILL)
    machine.reaches("ready", restarts=1)
    assert served_commit(machine) == OLD
    machine.launch("restart")
    assert served_commit(machine) == OLD
    machine.power_cut()
    machine.launch("ensure")
    assert served_commit(machine) == OLD
    assert f"commit {OLD[:12]} -> {NEW[:12]}" in machine.launch("restart", "--reload", "--no-deep").stderr
    assert served_commit(machine) == machine.json("runs", "a")["model_revision"] == NEW
    machine.launch("rollback", "--no-deep")
    assert served_commit(machine) == OLD


def test_a_restart_whose_weights_are_gone_fetches_them_first_or_stops_nothing(bench, machine):
    bench.compose("MODEL=acme/tiny")
    machine.launch("a")
    engine = machine.pid()
    shutil.rmtree(bench.cache)
    bench.hub.unlink()
    assert "acme/tiny" in machine.launch("restart", code=1).stderr
    assert machine.pid() == engine
    bench.hub.write_text(json.dumps({"acme/tiny": REPOSITORY, "main": NEW}))
    machine.launch("restart")
    assert served_commit(machine) == OLD


def test_an_adapter_is_fetched_whole(bench):
    adapter = {"adapter_config.json": 9, "adapter_model.safetensors": 9, "README.md": 9, ".gitattributes": 9}
    bench.hub.write_text(json.dumps({"acme/sql": adapter}))
    bench.fetch("ENABLE_LORA=1", "LORA_MODULES=sql=acme/sql")
    assert bench.fetched() == sorted(adapter)


def test_a_download_dir_is_refused_offline(bench):
    with pytest.raises(ConfigError, match="Use HF_HUB_CACHE"):
        bench.compose("MODEL=acme/tiny", "DOWNLOAD_DIR=/weights", "HF_HUB_OFFLINE=1")
