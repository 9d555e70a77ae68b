import subprocess

import pytest
from harness import ENGINE, REPO, free_port


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_install_outside_the_checkout_does_the_main_job(machine, installed, uv, origin):
    if origin == "git":
        installed = machine.folder / "venv/bin/launch"
        uv("venv", machine.folder / "venv")
        commit = subprocess.check_output(["git", "-C", REPO, "rev-parse", "HEAD"], text=True).strip()
        uv("pip", "install", "--python", installed.with_name("python"), f"git+file://{REPO}@{commit}")
    options = {"command": (installed,), "env": {"LAUNCH_ROOT": None}}
    assert list(installed.parents[1].glob("lib/*/site-packages/launcher/demo/plugin/pyproject.toml"))
    stand_in = ("--set", f"LAUNCH_ENGINE_CMD={ENGINE}", "--set", "_MODEL=tiny")  # test_main_job.py has the real one.
    started = machine.launch("D-kv6-async-pack", "--set", f"PORT={free_port()}", *stand_in, **options)
    assert "launcher/shipped, site demo" in started.stderr
    assert "extra `bench`" in machine.launch("sweep", "demo", *stand_in, code=2, **options).stderr
    assert "LaunchDown" in machine.launch("export", "alerts", **options).stdout
    assert "none is recorded" in machine.launch("incident", **options).stdout
    paged = ("vllm", "--set", "LAUNCH_NOTIFY=json://127.0.0.1:1", *stand_in)
    for command in ("check", "notify"):
        refused = machine.launch(command, *paged, code=2, **options)
        assert "extra `notify`" in refused.stdout + refused.stderr
    machine.launch("stop", **options)
    machine.launch("init", "mine", **options)
    assert (machine.folder / "mine/profiles/pack.env").read_text() == (REPO / "profiles/pack.env").read_text()
