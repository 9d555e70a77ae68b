"""What the checks add to a change, and to the recovery from a crash. The machine is chosen as in after_a_crash.py."""

import os
import signal
from statistics import median

from after_a_crash import ON_GPU, PATIENCE, ROUNDS, set_up
from harness import Machine

_TARGET = 5 if ON_GPU else 20


def _timings(machine: Machine) -> tuple[float, float]:
    record = machine.json("runs", "vllm")
    return record["timings"].get("verifying", 0), record["start_seconds"]


def checks(machine: Machine) -> None:
    set_up(machine)
    taken = []
    for number in range(ROUNDS + 1):
        said = machine.launch("vllm", "--replace", "--no-deep", "--set", f"SEED={number}").stderr
        taken.append(_timings(machine))
        summary = next(line for line in said.splitlines() if line.startswith("Verified"))
        print(
            f"{'change' if number else 'first start'}: {taken[-1][0]:.1f} s of {taken[-1][1]:.1f} s. {summary}",
            flush=True,
        )
    os.kill(machine.pid(name="vllm"), signal.SIGKILL)
    machine.reaches("ready", "vllm", PATIENCE, restarts=1)
    print("after a crash: {:.1f} s of {:.1f} s".format(*_timings(machine)))
    ours, whole = map(median, zip(*taken[1:], strict=True))
    verdict = "met" if ours <= _TARGET else "MISSED"
    print(
        f"The checks of a change: {ours:.1f} s\n  {ours / whole:.3f} x its whole start; target {_TARGET} s: {verdict}"
    )
