"""Faults for a run on the stand-in, shared by the fault tests and scripts/faults."""

import contextlib
import os
import random
import signal

import psutil
from harness import PROXY, until

VICTIMS = ("engine", "core", "proxy", "supervisor")
STATES = ("starting", "ready", "degraded", "restarting", "stopping")
SIGNALS = (signal.SIGKILL, signal.SIGSTOP)
_SETTINGS = ("LAUNCH_HEALTH_TIMEOUT=0.7", "LAUNCH_HEALTH_FAILURES=2", "LAUNCH_START_TIMEOUT=6", "LAUNCH_MAX_RESTARTS=9")
_SLOW_START = 2


def bring_to(machine, state):
    """Each state is held long enough for a fault to land in it."""
    machine.config("a", PROXY, *_SETTINGS, "LAUNCH_DRAIN_TIMEOUT=3", "LAUNCH_STOP_TIMEOUT=1")
    machine.knobs(delay=_SLOW_START * (state == "starting"))
    machine.launch("a", *(["--no-wait"] if state == "starting" else []))
    if state == "degraded":
        machine.knobs(log_line="remote DSpark circuit breaker open")
    elif state == "restarting":
        machine.knobs(delay=_SLOW_START)
        machine.launch("restart", "--no-wait", "--now")
    elif state == "stopping":
        machine.knobs(no_metrics=1)
        stopper = machine.begin("stop")
        machine.reaches(state)
        stopper.kill()
        stopper.communicate()
        return
    machine.reaches(state, **({"phase": "configuring"} if state.endswith("starting") else {}))


def strike(machine, victim, number):
    with contextlib.suppress(ProcessLookupError, psutil.Error, KeyError):
        if pid := machine.pid(victim):
            os.kill(pid, number)


def recover(machine, state):
    """With `ensure` alone, as under cron. Then everything has to stop cleanly."""

    def is_well():
        machine.launch("ensure", "a", code=None)
        if state == "stopping":
            return machine.status()["state"] == "stopped" and not machine.processes()
        running = machine.processes()
        with contextlib.suppress(psutil.Error):
            is_whole = len(running) == 4 and all(process.status() != psutil.STATUS_STOPPED for process in running)
            return is_whole and machine.status()["state"] == "ready"
        return False

    machine.knobs(**({"no_metrics": 1} if state == "stopping" else {}))
    until(is_well, timeout=90)
    if state != "stopping":
        assert machine.post(max_tokens=2).status_code == 200
        machine.launch("stop")
    machine.assert_clean()


def random_cycle(machine, seed):
    rng = random.Random(seed)
    state = rng.choice(STATES)
    faults = [(rng.choice(VICTIMS), rng.choice(SIGNALS)) for _ in range(rng.randint(1, 3))]
    bring_to(machine, state)
    for victim, number in faults:
        strike(machine, victim, number)
    recover(machine, state)
    return f"{state}: " + ", ".join(f"{number.name} {victim}" for victim, number in faults)
