"""`launch tune` beside a grid, and a sweep's first round beside its others. The engine is that of `after_a_crash`.

The engine is eager, so that a start is short. With BENCH_FOLDER and BENCH_DEADLINE, such as 8m, a step that takes
longer ends there, and the same command goes on from there.
"""

import itertools
import json
import os
import subprocess
from statistics import median

import grid
from after_a_crash import ON_GPU, ROUNDS, set_up
from timing import show

STARTS = os.environ.get("BENCH_STARTS", "20")
LENGTHS = (2048, 32) if ON_GPU else (64, 16)
CLIENTS = 32 if ON_GPU else 12
OBJECTIVE = os.environ.get(
    "BENCH_OBJECTIVE", "p99_ttft_ms<=800 median_tpot_ms<=50" if ON_GPU else "p99_ttft_ms<=2500 median_tpot_ms<=250"
)
KEYS = ("MAX_NUM_SEQS", "MAX_NUM_BATCHED_TOKENS")
THROUGHPUT_GRID = ((16, 64), (2048, 8192, 32768)) if ON_GPU else ((32,), (256, 2048))
LATENCY_GRID = ((32, 128), (2048, 4096, 16384)) if ON_GPU else ((32,), (256, 2048))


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


def _beside_a_grid(machine, name, settings, sizes, *load):
    set_up(machine)
    machine.write(f"configs/{name}.env", f"LAUNCH_USE=vllm\nENFORCE_EAGER=1\n{settings}\n")
    _sweep_file(machine, "load", *load, "SWEEP_VARY_ENFORCE_EAGER=1")
    tuned = _launch(machine, "tune", name, "--sweep", "load", "--starts", STARTS, "--save", f"{name}_tuned")
    print({key: tuned[key] for key in ("verdict", "settings", "change", "interval", "starts")}, flush=True)

    points = {"tuned": list(map("=".join, tuned["settings"].items())) if tuned["profile"] else []}
    points |= {str(values): list(map("{}={}".format, KEYS, values)) for values in itertools.product(*sizes)}
    _sweep_file(machine, "grid", *load, f"SWEEP_ARMS={name}")
    means = grid.measure(machine, name, points, "tuned")
    ours = means.pop("tuned")
    print("The grid, as shares of the tuned settings:", {label: round(mean / ours, 3) for label, mean in means.items()})
    show("The grid's best", {"grid": max(means.values()), "tuned": ours}, "", "tuned", 1.05)


def tune_poor(machine):
    poor = f"MAX_NUM_SEQS={CLIENTS // 4}\nMAX_NUM_BATCHED_TOKENS=512"
    _beside_a_grid(machine, "poor", poor, THROUGHPUT_GRID, f"SWEEP_CONCURRENCY={CLIENTS}", "SWEEP_PROMPTS=4")


def tune_latency(machine):
    load = (f"SWEEP_OBJECTIVE='{OBJECTIVE}'", f"SWEEP_CONCURRENCY=2-{4 * CLIENTS}", "SWEEP_PROMPTS=2")
    _beside_a_grid(machine, "defaults", "LAUNCH_UNSET=MAX_NUM_SEQS", LATENCY_GRID, *load)


def first_round(machine):
    """It begins with empty caches of kernels. An eager vLLM compiles each when it is first needed."""
    set_up(machine)
    caches = (f"{name}={machine.folder / name}" for name in ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"))
    load = (f"SWEEP_CONCURRENCY={CLIENTS}", "SWEEP_PROMPTS=2", "SWEEP_METRIC=p99_itl_ms", f"SWEEP_ROUNDS={ROUNDS}")
    load += ("SWEEP_QUALITY_MARGIN=off",)  # Its checks would warm the engine too.
    _sweep_file(machine, "s", "SWEEP_ARMS=vllm", "ENFORCE_EAGER=1", *load, *caches)
    cells = _launch(machine, "sweep", "s")["cells"]
    for metric in ("p99_itl_ms", "p99_ttft_ms"):
        first, *later = (cell["metrics"][metric] for cell in cells)
        show(metric, {"the first round": first, "the others": median(later)}, "ms", "the others", 1.2)
