"""The demo's SGLang, on the CPU. PyTorch's store listens on every address, so each test has a network of its own."""

import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import until
from real_pairs import PATIENCE, a_request_in_prefill, complete, core_of, says_paris, url_of

from launcher.engines.catalogue import bundled
from launcher.engines.sglang.engine import SGLANG
from launcher.plan.machine import demo_dir

HOME = demo_dir() / "sglang"
KEY, ADMIN_KEY = "key-of-clients", "key-of-admins"
PARSE = """
import json, sys
from sglang.srt.server_args import prepare_server_args
print(json.dumps([prepare_server_args(words).node_rank for words in json.load(sys.stdin)]))
"""


def test_it_serves_behind_the_door_is_left_paused_and_loses_nothing_in_a_stop(offline_demo):
    machine, name = offline_demo, "sglang-door"
    keys = (f"--set=API_KEY={KEY}", f"--set=ADMIN_API_KEY={ADMIN_KEY}")
    machine.launch(name, "--no-verify", "--set=LAUNCH_HEALTH_FAILURES=2", "--set=LAUNCH_HEALTH_TIMEOUT=15", *keys)
    door, engine, pid = machine.status(name)["url"], url_of(machine, name, "engine"), machine.pid(name=name)
    assert says_paris(complete(door, key=KEY))
    assert complete(door).status_code == complete(engine).status_code == 401
    assert not any(KEY in line or ADMIN_KEY in line for line in machine.command_lines())

    def administer(url, path):
        return machine.post(path, url=url, headers={"Authorization": f"Bearer {ADMIN_KEY}"}).status_code

    assert administer(door, "/pause_generation") == 403
    assert administer(engine, "/pause_generation") == 200
    until(lambda: machine.status(name)["health"]["asleep"], PATIENCE)
    until(lambda: machine.launch("logs", name).stdout.count("GET /server_info") > 3, PATIENCE)
    assert machine.status(name)["health"]["asleep"]
    assert administer(engine, "/continue_generation") == 200
    assert says_paris(complete(door, key=KEY))
    assert (machine.pid(name=name), machine.status(name)["restarts"]) == (pid, 0)

    with a_request_in_prefill(machine, name, "engine", KEY):
        machine.launch("stop", name)


@pytest.mark.long
def test_a_killed_and_a_frozen_scheduler_cost_no_request(offline_demo):
    machine, name = offline_demo, "sglang-door"
    machine.launch(name, "--no-verify")
    url = machine.status(name)["url"]
    for restarts, number in enumerate((signal.SIGKILL, signal.SIGSTOP), 1):
        core_of(machine, name, "engine").send_signal(number)
        with ThreadPoolExecutor() as clients:
            assert all(map(says_paris, clients.map(complete, [url] * 3)))
        machine.reaches("ready", name, PATIENCE, restarts=restarts)


@pytest.mark.long
def test_without_a_door_a_restart_and_a_stop_wait_for_a_prompt_in_prefill(offline_demo):
    machine = offline_demo
    assert "8 passed" in machine.launch("sglang").stderr
    for verb in ("restart", "stop"):
        with a_request_in_prefill(machine, "sglang", "engine"):
            machine.launch(verb, "sglang")


@pytest.mark.long
def test_mistakes_show_with_their_cause(offline_demo):
    def refusal(setting):
        return offline_demo.launch("check", "sglang", "--deep", "--set", setting, code=2).stderr

    assert "CONTEXT_LENGTH=99999: SGLang refuses it" in refusal("CONTEXT_LENGTH=99999")
    assert "9 attention heads do not divide" in refusal("TP_SIZE=2")
    assert "not a SGLang 1.0.1 flag" in refusal("DISABLE_CUDA_GRAPH=1")
    assert offline_demo.launch("check", "sglang", "--deep").stderr == ""
    sets = ("--set=MEM_FRACTION_STATIC=0.001", "--set=MAX_TOTAL_TOKENS=")
    error = offline_demo.launch("sglang", *sets, code=1).stderr
    assert "ended after an error: ValueError: Loaded weights leave no GPU memory" in error
    assert "signal 9" not in error


def test_its_parser_accepts_our_ranks(machine):
    machine.config("a", "LAUNCH_ENGINE=sglang", "LAUNCH_ENGINE_CMD=sglang", "TP_SIZE=2", "CONTEXT_LENGTH=4096")
    ranks = machine.json("show", "a", "--set", "LAUNCH_NODES=n0 n1", "--set", "LAUNCH_MASTER_ADDR=n0")["ranks"]
    commands = json.dumps([rank["argv"][2:] for rank in ranks])
    said = subprocess.check_output([HOME / "bin/python", "-c", PARSE], input=commands, text=True)
    assert json.loads(said.splitlines()[-1]) == [0, 1]


def test_its_source_has_our_metrics_phases_and_flags():
    source = "".join(path.read_text() for path in HOME.glob("lib/*/site-packages/sglang/srt/**/*.py"))
    ours = (*SGLANG.metrics.values(), *SGLANG.phases, SGLANG.open_requests.name, SGLANG.usage.outputs)
    assert [text for text in ours if text not in source] == []
    assert set(SGLANG.pairing.same_flags) <= set(bundled("sglang")["flags"])
