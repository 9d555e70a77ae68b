"""Real vLLM with a standby that is of no use, and with a successor that imports ahead."""

import os
import signal

import psutil
import pytest
from harness import is_alive, until
from standbys import events, standby_pid

RUN, START = "vllm-small-standby", 400

pytestmark = pytest.mark.long


def parked(demo):
    return psutil.Process(standby_pid(demo, RUN, timeout=START))


def its_core(server):
    """A parked one has no title yet."""
    return max(server.children(), key=lambda child: child.memory_info().rss)


def answers(demo):
    return demo.post(name=RUN, prompt="Hello", max_tokens=8, ignore_eos=True).json()["usage"]["completion_tokens"] == 8


def test_a_spoilt_standby_costs_only_its_head_start(demo):
    spoilers = [
        lambda server: server.kill(),
        lambda server: server.suspend(),
        lambda server: its_core(server).suspend(),
        lambda server: demo.write("lib/new-1.0.dist-info/METADATA", "Name: new\nVersion: 1.0\n"),
    ]
    demo.write("lib/empty.py", "")
    demo.launch(RUN, "--set", f"PYTHONPATH={demo.root}/lib", "--set", "LAUNCH_MAX_RESTARTS=9")
    supervisor = demo.pid("supervisor", RUN)
    for restarts, spoil in enumerate(spoilers, 1):
        server, engine = parked(demo), demo.pid(name=RUN)
        core = its_core(server)
        os.kill(supervisor, signal.SIGSTOP)  # so that it has no time to make another
        spoil(server)
        os.kill(engine, signal.SIGKILL)
        os.kill(supervisor, signal.SIGCONT)
        demo.reaches("ready", RUN, START, restarts=restarts)
        assert answers(demo) and not is_alive(core.pid)
    demo.launch("stop")
    until(lambda: not demo.processes(), 3)


def test_a_successor_imports_while_the_engine_serves(demo):
    demo.launch(RUN)
    unused, old = parked(demo), demo.status(RUN)["run_id"]
    demo.launch(RUN, "--replace", "--set", "MAX_NUM_SEQS=3")
    assert answers(demo) and events(demo, "started from a standby", RUN) and not is_alive(unused.pid)
    core = its_core(psutil.Process(demo.pid(name=RUN)))
    assert core.create_time() < demo.json("runs", old)["down_since"]
