"""The launcher beside supervisor, honcho and s6, all running the same stand-in engine."""

import json
import os
import random
import shutil
import signal
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import psutil
from harness import ENGINE, LAUNCH, Machine, free_port, until
from timing import show, timed

ROUNDS, IDLE_SECONDS, RESTARTS, PAST_RUNS = 21, 120, 1000, 10_000
SETTLED = 2  # supervisord counts a child as started after a second


class Contest:
    def __init__(self, machine: Machine) -> None:
        if not shutil.which("s6-supervise"):
            raise SystemExit("s6 is one of the peers. Install it, as with: apt-get install s6")
        self.machine, self.stamps, folder = machine, machine.folder / "stamps", machine.folder
        child = machine.write("child", f'#!/bin/bash\necho $$ $EPOCHREALTIME >> {self.stamps}\nexec {ENGINE} "$@"\n')
        command = f"{child} serve tiny --host 127.0.0.1 --port {(port := free_port())}"
        machine.write("configs/a.env", f"LAUNCH_ENGINE_CMD={child}\nMODEL=tiny\nPORT={port}\n")
        supervisor = machine.write(
            "supervisord.conf",
            f"[supervisord]\nlogfile={folder}/log\npidfile={folder}/pid\nchildlogdir={folder}\n"
            f"[unix_http_server]\nfile={folder}/socket\n[supervisorctl]\nserverurl=unix://{folder}/socket\n"
            "[rpcinterface:supervisor]\nsupervisor.rpcinterface_factory=supervisor.rpcinterface:make_main_rpcinterface\n"
            f"[program:a]\ncommand={command}\nautorestart=true\n",
        )
        service = machine.write("s6/run", f"#!/bin/sh\necho >&3\nexec {command}\n")
        machine.write("s6/notification-fd", "3\n")  # or s6 waits a second before each restart
        for script in (child, service):
            script.chmod(0o755)
        self.jitter = random.Random(0)  # so that no kill always meets the same moment of supervisord's tick
        # How each starts, and how it is asked for its status. honcho has no status, and restarts nothing.
        self.entrants: dict[str, tuple[list[object], list[object]]] = {
            "launch": ([LAUNCH, "a"], [LAUNCH, "status"]),
            "supervisor": (["supervisord", "-n", "-c", supervisor], ["supervisorctl", "-c", supervisor, "status"]),
            "honcho": (["honcho", "-f", machine.write("Procfile", f"a: {command}\n"), "start"], []),
            "s6": (["s6-supervise", service.parent], ["s6-svstat", service.parent]),
        }

    def child(self, number: int) -> tuple[int, float]:
        lines = until(lambda: self.stamps.exists() and self.stamps.read_text().splitlines()[number:])
        return int(lines[0].split()[0]), float(lines[0].split()[1])

    def start(self, name: str) -> tuple[psutil.Process, float]:
        """The process that stays, and the seconds until the child ran."""
        self.stamps.unlink(missing_ok=True)
        began = time.time()
        process = self.machine.begin(*self.entrants[name][0], command=())
        took = self.child(0)[1] - began
        time.sleep(SETTLED + self.jitter.random())
        return psutil.Process(self.machine.pid("supervisor") if name == "launch" else process.pid), took


def peers(machine: Machine) -> None:
    contest, samples = Contest(machine), defaultdict[str, dict[str, list[float]]](lambda: defaultdict(list))
    for _ in range(ROUNDS):
        for name, (_, status) in contest.entrants.items():
            samples["start"][name].append(contest.start(name)[1])
            if status:
                samples["status"][name].append(timed(machine.launch, *status, command=()))
                pid, killed = contest.child(0)[0], time.time()
                os.kill(pid, signal.SIGKILL)
                samples["respawn"][name].append(contest.child(1)[1] - killed)
            machine.power_cut()
        machine.launch("a", env={"FAKE_DELAY": f"{0.6 + len(samples['ready']['launch']) * 0.007}"})
        returned, facts = time.time(), machine.facts()
        samples["ready"]["launch"].append(returned - facts["listening_at"])
        machine.launch("stop")
    medians = {
        kind: {name: median(times) * 1000 for name, times in by_name.items()} for kind, by_name in samples.items()
    }
    show("Status command", medians["status"], "ms", "supervisor", 0.8)
    show("Command to engine process running", medians["start"], "ms", "supervisor", 0.4)
    # supervisord respawns at once or after a second, as a race in its loop falls, so it is no yardstick here.
    show("Engine killed to its successor running", medians["respawn"], "ms", "s6", 6)
    show(
        "Engine healthy to launch returning, token included", medians["ready"] | {"polling": 500}, "ms", "polling", 0.1
    )


def idle(machine: Machine) -> None:
    contest, memory = Contest(machine), {}
    for name in contest.entrants:
        process = contest.start(name)[0]
        if name == "launch":
            before = sum(process.cpu_times()[:2])
            time.sleep(IDLE_SECONDS)
            load = (sum(process.cpu_times()[:2]) - before) / IDLE_SECONDS * 100
        memory[name] = process.memory_info().rss / 2**20
        machine.power_cut()
    show("Idle memory", memory, "MiB", "supervisor", 1.7)
    show("Idle CPU", {"launch": load, "a core": 100}, "%", "a core", 0.002)


def soak(machine: Machine) -> None:
    """Python's own tables grow early on, so the ratio is that of the second half."""
    machine.config("a", "LAUNCH_STABLE_AFTER=1ms", "LAUNCH_HEALTH_INTERVAL=20ms")
    machine.launch("a")
    supervisor, path = psutil.Process(machine.pid("supervisor")), Path(machine.json("runs", "a")["dir"], "status.json")
    memory, files = {}, {}
    for restarts in range(RESTARTS + 1):
        settled = {"state": "ready", "streak": 0, "restarts": restarts}.items()
        status = until(lambda settled=settled: settled <= (now := json.loads(path.read_text())).items() and now)
        if restarts % (RESTARTS // 10) == 0:
            memory[f"after {restarts}"], files[restarts] = supervisor.memory_info().rss / 2**20, supervisor.num_fds()
        os.kill(status["processes"][0]["pid"], signal.SIGKILL)
    show("Memory over restarts", dict(reversed(memory.items())), "MiB", f"after {RESTARTS // 2}", 1.01)
    print(f"  open files: {files}")


def history(machine: Machine) -> None:
    machine.config()
    states = {}
    for count in (PAST_RUNS, 10):
        states[f"{count} runs"] = env = {"LAUNCH_STATE": str(machine.folder / str(count))}
        machine.launch("a", env=env)
        machine.launch("stop", env=env)
        (past,) = Path(env["LAUNCH_STATE"], "runs").iterdir()
        for number in range(count - 1):
            shutil.copytree(past, past.with_name(f"20200101-{number:06}-0000000"), copy_function=os.link)
        machine.launch("a", env=env)
    for command in ("status", "runs"):
        times = [{name: timed(machine.launch, command, env=env) for name, env in states.items()} for _ in range(ROUNDS)]
        show(
            f"launch {command}",
            {name: median(one[name] for one in times) * 1000 for name in states},
            "ms",
            "10 runs",
            1.3,
        )
