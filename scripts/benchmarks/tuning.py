"""`launch tune` beside a grid, and a sweep's first round beside its others. The engine is that of `after_a_crash`.

The engine is eager, so that a start is short. With BENCH_FOLDER and BENCH_DEADLINE, such as 8m, a step that takes
longer ends there, and the same command goes on from there.
"""

import itertools
import json
import os
import subprocess
from statistics import median

from after_a_crash import ON_GPU, set_up
from timing import show

STARTS = os.environ.get("BENCH_STARTS", "20")
LENGTHS = (1024, 64) if ON_GPU else (64, 16)
CLIENTS = 64 if ON_GPU else 12
OBJECTIVE = "p99_ttft_ms<=400 median_tpot_ms<=15" if ON_GPU else "p99_ttft_ms<=2500 median_tpot_ms<=250"
GRID = {
    "MAX_NUM_SEQS": (16, 64, 256) if ON_GPU else (4, 8, 32),
    "MAX_NUM_BATCHED_TOKENS": (1024, 4096, 16384) if ON_GPU else (256, 2048),
}


def _launch(machine, *arguments):
    """Progress shows as it comes."""
    deadline = f"SWEEP_DEADLINE={os.environ.get('BENCH_DEADLINE', '')}"
    process = machine.begin(*arguments, "--resume", "--no-deep", "--json", "--set", deadline, stderr=None)
    printed = process.communicate()[0]
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, arguments)
    return json.loads(printed)


def _sweep_file(machine, name, *lines):
    lengths = "SWEEP_INPUT_TOKENS={}\nSWEEP_OUTPUT_TOKENS={}".format(*LENGTHS)
    machine.write(f"configs/sweeps/{name}.env", "\n".join([lengths, *lines, ""]))


def _beside_a_grid(machine, name, settings, *load):
    set_up(machine)
    machine.write(f"configs/{name}.env", f"LAUNCH_USE=vllm\nENFORCE_EAGER=1\n{settings}\n")
    _sweep_file(machine, "load", *load, "SWEEP_VARY_ENFORCE_EAGER=1")
    tuned = _launch(machine, "tune", name, "--sweep", "load", "--starts", STARTS, "--save", f"{name}_tuned")
    print({key: tuned[key] for key in ("verdict", "settings", "change", "interval", "starts")}, flush=True)

    arms = [f"{name}-{name}_tuned" if tuned["profile"] else name]
    for values in itertools.product(*GRID.values()):
        profile = "_".join(map(str, ("grid", *values)))
        machine.write(f"profiles/{profile}.env", "".join(map("{}={}\n".format, GRID, values)))
        arms.append(f"{name}-{profile}")
    rest = ("SWEEP_ROUNDS=1", "SWEEP_ALLOW_SAME=1", "SWEEP_QUALITY_MARGIN=off")
    _sweep_file(machine, f"{name}_grid", *load, f"SWEEP_ARMS={' '.join(arms)}", *rest)
    rows = _launch(machine, "sweep", f"{name}_grid")["comparisons"]
    grid = {row["arm"]: 1 + row["change"] for row in rows if row["concurrency"] is None}
    print("The grid, as shares of the tuned settings:", {arm: round(share, 3) for arm, share in grid.items()})
    show("The grid's best", {"grid": max(grid.values()), "tuned": 1}, "", "tuned", 1.05)


def tune_poor(machine):
    _beside_a_grid(machine, "poor", "MAX_NUM_SEQS=2\nMAX_NUM_BATCHED_TOKENS=512", f"SWEEP_CONCURRENCY={CLIENTS}")


def tune_latency(machine):
    load = (f"SWEEP_OBJECTIVE='{OBJECTIVE}'", f"SWEEP_CONCURRENCY=1-{4 * CLIENTS}", "SWEEP_PROMPTS=2")
    _beside_a_grid(machine, "defaults", "LAUNCH_UNSET=MAX_NUM_SEQS", *load)


def first_round(machine):
    """It begins with empty caches of kernels, and lists what vLLM says that it compiled while it served."""
    set_up(machine)
    caches = (f"{name}={machine.folder / name}" for name in ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"))
    load = (f"SWEEP_CONCURRENCY={CLIENTS}", "SWEEP_METRIC=p99_itl_ms", "SWEEP_ROUNDS=3")
    _sweep_file(machine, "s", "SWEEP_ARMS=vllm", "ENFORCE_EAGER=1", "JIT_MONITOR_VERBOSE=1", *load, *caches)
    cells = _launch(machine, "sweep", "s")["cells"]
    for cell in cells:
        log = machine.launch("logs", cell["run_id"], "-n", "0").stdout
        print(f"Round {cell['round']}:", *(line for line in log.splitlines() if "during inference" in line), sep="\n  ")
    for metric in ("p99_itl_ms", "p99_ttft_ms"):
        first, *later = (cell["metrics"][metric] for cell in cells)
        show(metric, {"the first round": first, "the others": median(later)}, "ms", "the others", 1.2)
