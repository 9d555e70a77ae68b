"""Several settings of one engine, measured in turn, as a peer for `launch tune`.

All are started at once, each with a fixed share of the memory, and idle between their turns. So a round costs no
start, and there is time for enough rounds to see through a machine's noise.
"""

import os
import subprocess
from contextlib import closing
from itertools import count
from statistics import geometric_mean
from types import SimpleNamespace

from after_a_crash import ON_GPU, wait_for_token
from harness import free_port

from launcher.config.names import Source
from launcher.state import runs
from launcher.sweep.judge import capacity, objective
from launcher.sweep.run.arms import Arms
from launcher.sweep.run.bench import Bench
from launcher.sweep.spec import Cell, Spec
from launcher.sweep.store import Sweep

ROUNDS = int(os.environ.get("BENCH_ROUNDS", "6"))
# On the GPU, this is room for 90 of the load's requests.
SHARE = ("KV_CACHE_MEMORY_BYTES=6G", "GPU_MEMORY_UTILIZATION=0.1") if ON_GPU else ("GPU_MEMORY_UTILIZATION=0.1",)
CONTENDING = 0.8  # Settings below this share of the best are measured no further.


def _started(machine, name, settings):
    port = free_port()
    shown = machine.json("show", name, *(f"--set={setting}" for setting in (*settings, *SHARE, f"PORT={port}")))
    with open(machine.folder / f"grid-{port}.log", "w") as log:
        subprocess.Popen(shown["argv"], env=machine.env | shown["env"], stdout=log, stderr=log, start_new_session=True)
    return f"http://127.0.0.1:{port}"


class Yardstick:
    """It sends the load of the sweep `grid`, with the benchmark that a sweep would use."""

    def __init__(self, machine):
        os.environ.update(machine.env)
        self.spec = Spec.load(Source("grid", str(machine.root), str(machine.root / "configs/site.env")))
        arms = Arms.prepare(self.spec)
        self.plan, self.seeds = arms.control.plan, count()
        self.bench = Bench(Sweep(runs.new_id()), self.spec, arms.control, arms.composition.installation, machine.folder)
        self.bench.preload()

    def close(self):
        self.bench.close()

    def cell(self, url, clients):
        engine = SimpleNamespace(plan=self.plan, placement=SimpleNamespace(url=url))
        cell = Cell("", next(self.seeds), clients, self.spec.input_tokens[0])
        measured = self.bench.measure(engine, cell, self.spec.cell_timeout, lambda: None)
        assert not (measured.short or measured.numbers["failed"]), measured
        return measured.numbers

    def score(self, url, last):
        if not self.spec.searches:
            return self.cell(url, self.spec.concurrency[0])[self.spec.metric]
        ladder, met = capacity.Ladder(min(self.spec.concurrency), max(self.spec.concurrency)), {}
        while clients := ladder.next_probe(met, last):
            met[clients] = objective.is_met(self.spec.objective, self.cell(url, clients))
        return capacity.answer(met) or 1


def measure(machine, name, points, kept):
    """Return the mean score of each of the `points`, which map labels to settings. `kept` stays in to the end."""
    urls = {label: _started(machine, name, settings) for label, settings in points.items()}
    scores, contenders, means = {label: [] for label in points}, list(points), {}
    with closing(Yardstick(machine)) as yardstick:
        for url in urls.values():
            wait_for_token(url)
        for number in range(ROUNDS):
            for label in contenders[:: -1 if number % 2 else 1]:
                earlier = scores[label] or scores[kept]
                scores[label].append(yardstick.score(urls[label], earlier[-1] if earlier else None))
                print(f"Round {number + 1}, {label}: {scores[label][-1]:.4g}", flush=True)
            # An engine's first round pays for its first-time costs.
            means = {label: geometric_mean(values[1:] or values) for label, values in scores.items()}
            least = max(means.values()) * CONTENDING ** (1 if number else 2)
            contenders = [label for label in contenders if label == kept or means[label] >= least]
    return means
