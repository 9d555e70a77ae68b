"""The launcher beside the demo's real vLLM."""

import json
import os
import shlex
import subprocess
import time
from datetime import datetime
from statistics import median

from harness import REPO, Machine, free_port
from timing import show, timed

from launcher.demo.install import MODEL
from launcher.engines.registry import QUIET
from launcher.plan.machine import demo_dir

VLLM = str(demo_dir() / "bin/vllm")


def _warm(machine: Machine) -> None:
    machine.env["LAUNCH_ROOT"] = str(REPO)
    machine.launch("check", "D")


def check(machine: Machine) -> None:
    _warm(machine)
    ours, theirs = [], []
    for _ in range(5):
        ours.append(timed(machine.launch, "check", "D-kv6-async-pack", "--set", "EXTRA_ARGS=--max-num-sqs 4", code=2))
        theirs.append(timed(machine.launch, "serve", MODEL, "--max-num-sqs", "4", command=(VLLM,), env=QUIET, code=2))
    show("Rejecting a bad flag", {"launch check": median(ours), "vllm serve": median(theirs)}, "s", "vllm serve", 0.03)


def share(machine: Machine) -> None:
    """Everything before the engine's process exists, the proxy's start included, and everything after its token."""
    _warm(machine)
    own, whole = [], []
    for _ in range(3):
        began = time.time()
        machine.launch("D-kv6-async-pack", "--set", "PORT=auto")
        whole.append(time.time() - began)
        events = machine.json("runs", "D-kv6-async-pack")["events"]
        engine, token = (
            next(datetime.fromisoformat(event["at"]).timestamp() for event in events if value in event.values())
            for value in ("engine", "first token")
        )
        own.append(whole[-1] - (token - engine))
        machine.launch("stop", "--now")
    show("Command to first token", {"the launcher's share": median(own), "all": median(whole)}, "s", "all", 0.02)


def sweep(machine: Machine) -> None:
    """Two engine starts with four cells each, on both sides."""
    _warm(machine)
    grid = "SWEEP_VARY_MAX_NUM_SEQS=2 4\nSWEEP_CONCURRENCY=1 2\nSWEEP_INPUT_TOKENS=32 64\nSWEEP_OUTPUT_TOKENS=32\n"
    file = machine.write("s.env", f"SWEEP_ARMS=vllm\n{grid}SWEEP_PROMPTS=2\nSWEEP_ROUNDS=1\nSWEEP_QUALITY_MARGIN=off\n")
    shown = machine.json("show", "vllm", "--set", f"PORT={(port := free_port())}")
    cells = [
        {"max_concurrency": clients, "num_prompts": 2 * clients, "random_input_len": length}
        for clients in (1, 2)
        for length in (32, 64)
    ]
    load = f"{VLLM} bench serve --model {MODEL} --port {port} --dataset-name random --random-output-len 32 --ignore-eos"
    theirs = [
        *(
            "bench",
            "sweep",
            "serve",
            "--serve-cmd",
            shlex.join(shown["argv"]),
            "--bench-cmd",
            f"{load} --temperature 0",
        ),
        *("--serve-params", machine.write("serve.json", json.dumps([{"max_num_seqs": 2}, {"max_num_seqs": 4}]))),
        *(
            "--bench-params",
            machine.write("bench.json", json.dumps(cells)),
            "--num-runs",
            1,
            "-o",
            machine.folder / "out",
        ),
    ]
    pandas = ["uv", "-q", "pip", "install", "--python", demo_dir() / "bin/python", "pandas"]  # its sweep needs it
    subprocess.run(pandas, env=os.environ | {"UV_SYSTEM_CERTS": "1"}, check=True)
    seconds = {"launch sweep": timed(machine.launch, "sweep", file)}
    seconds["vllm bench sweep"] = timed(machine.launch, *theirs, command=(VLLM,), env=shown["env"])
    assert len(list(machine.folder.glob("out/**/run=0.json"))) == len(machine.json("report")["cells"]) == 8
    show("The same sweep", seconds, "s", "vllm bench sweep", 0.8)
