"""`status --hosts` for fifty hosts beside one."""

import json
import os
from statistics import median

from harness import Machine
from timing import show, timed

HOSTS, ROUNDS, ROUND_TRIP = 50, 7, 0.2


def fifty_hosts(machine: Machine) -> None:
    """The ssh waits, then gives a real run's answer: the hosts' own work is not this machine's."""
    machine.config()
    machine.launch("a")
    answer = machine.write("answer", "launch-status\n" + machine.launch("status", "--json").stdout)
    machine.launch("stop")
    ssh = machine.write("bin/ssh", f"#!/bin/sh\nsleep {ROUND_TRIP}\nexec cat {answer}\n")
    ssh.chmod(0o755)

    def ask(count: int) -> None:
        hosts = ",".join(f"host{number}" for number in range(count))
        said = machine.launch("status", "--json", "--hosts", hosts, env={"PATH": f"{ssh.parent}:{os.environ['PATH']}"})
        assert [row["state"] for row in json.loads(said.stdout)] == ["ready"] * count

    rounds = [(timed(ask, HOSTS), timed(ask, 1)) for _ in range(ROUNDS)]
    many, one = map(median, zip(*rounds, strict=True))
    show("status --hosts", {f"{HOSTS} hosts": many, "one host": one}, "s", "one host", 3)
