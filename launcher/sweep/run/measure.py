"""One cell: what was measured, and whether it can be trusted."""

import math
import time
from statistics import fmean

from launcher.engines.client import EngineClient
from launcher.engines.dspark import health
from launcher.engines.metrics import Metrics
from launcher.host import gpus
from launcher.state.runs import SERVING, Run
from launcher.storage import Json
from launcher.supervise import control
from launcher.sweep.run.bench import Bench, BenchFailed, Measured, Tick, TimedOut
from launcher.sweep.spec import Cell, Spec

_WHOLE_ENOUGH = 0.9  # A benchmark that counts the tokens of the text again gets a few more or fewer.
_GAUGES_SETTLE = 2.0


class BenchFault(str):
    """A reason that lies with the benchmark or its requests, and so will probably recur."""


class Overload(BenchFault):
    """Requests failed or never ended. To a search for capacity, that is an answer."""


class TooSlow(Overload):
    """The benchmark was ended before it was done."""


def _when_idle(api: EngineClient) -> Metrics:
    """The gauges lag a little behind the last response."""
    deadline = time.monotonic() + _GAUGES_SETTLE
    while ((metrics := api.metrics()).get("running") or metrics.get("waiting")) and time.monotonic() < deadline:
        time.sleep(0.05)
    return metrics


def measure(
    run: Run, api: EngineClient, bench: Bench, spec: Spec, cell: Cell, timeout: float, tick: Tick,
    is_repeat: bool = False,
) -> tuple[Json, list[str]]:  # fmt: skip
    """Return the metrics, and every reason not to use them."""
    cards, samples = cards_of(run), list[dict[str, float]]()

    def sample() -> None:
        samples.append({"at": time.time()} | gpus.telemetry(cards))

    def look() -> None:
        sample()
        tick()

    status_before, before = control.ask(run, "check") or {}, _when_idle(api)
    sample()
    try:
        measured = bench.measure(run, cell, timeout, look, is_repeat)
        faults = _request_faults(measured.numbers) or _length_faults(measured, spec, cell)
    except BenchFailed as failure:
        kind = TooSlow if isinstance(failure, TimedOut) else BenchFault
        measured, faults = Measured({}), [kind(f"{failure}; see {bench.log.path}")]
    result = measured.numbers
    sample()
    after, status = _when_idle(api), control.ask(run, "check") or {}
    change = {name: after[name] - before[name] for name in after.keys() & before.keys()}
    metrics = result | from_counters(result, change) | from_telemetry(result, samples, measured.ended)
    if not faults:
        faults += [BenchFault(f"no {name} was measured") for name in _absent(spec, metrics)]
    faults += _run_faults(status_before, status)
    if health.stalled(run.plan.speculation, change):
        faults.append("degraded drafter: tokens flowed without drafts")
    requests = max(measured.sent, result.get("completed", 0) + result.get("failed", 0))
    tokens = max(result.get("total_output_tokens", 0), requests * (cell.output_tokens or spec.output_tokens))
    extra = change["finished"] - requests if "finished" in change else change.get("generated", 0) - tokens
    if result and (extra > 0 or any(gauges.get(name) for gauges in (before, after) for name in ("running", "waiting"))):
        faults.append("foreign traffic: the engine served requests that were not the benchmark's")
    return metrics, faults


def _absent(spec: Spec, metrics: Json) -> list[str]:
    if spec.searches:
        return [bound.metric for bound in spec.objective if bound.metric not in metrics]
    is_there = spec.metric in metrics and (spec.metric == "goodput" or metrics[spec.metric] > 0)
    return [] if is_there else [spec.metric]


def cards_of(run: Run) -> list[gpus.Gpu]:
    """Rank 0 runs on this machine even where it is started as a node run."""
    server = run.read_status().process("engine")
    if run.placement.all_gpus or not (server and server.gpus):
        return run.placement.all_gpus
    return [gpu for gpu in gpus.discover() if gpu.index in server.gpus]


def _request_faults(result: Json) -> list[str]:
    """`vllm bench serve` exits 0 even when every request failed."""
    completed = result.get("completed", result.get("num_prompts"))
    failed = result.get("failed") or max(0, result.get("num_prompts", 0) - (completed or 0))
    if failed or completed == 0:
        return [Overload(f"{failed:g} requests failed, and {completed or 0:g} completed")]
    return [] if result else [BenchFault("the benchmark's result holds no numbers")]


def _length_faults(measured: Measured, spec: Spec, cell: Cell) -> list[str]:
    """A short reply is less work, and would make its arm look faster or slower than it is."""
    if measured.short is not None:
        return [f"{measured.short} replies were cut, or shorter than asked"] if measured.short else []
    asked, numbers = cell.output_tokens or spec.output_tokens, measured.numbers
    if not (spec.fixes_output_length and numbers.get("completed") and "total_output_tokens" in numbers):
        return []
    mean = numbers["total_output_tokens"] / numbers["completed"]
    return [f"replies were cut or short: {mean:.0f} of {asked} tokens"] if mean < _WHOLE_ENOUGH * asked else []


def _run_faults(before: Json, after: Json) -> list[str]:
    if after.get("restarts") != before.get("restarts") or after.get("state") not in SERVING:
        return [f"the engine restarted or ended: {after.get('reason') or 'no reason is known'}"]
    if "degraded" in (before["state"], after["state"]) or after.get("degradations") != before.get("degradations"):
        return [f"degraded: {after['reason'] or before['reason'] or after.get('last_degradation')}"]
    return []


def from_counters(result: Json, change: Metrics) -> Json:
    found = {}
    if change.get("drafted"):
        found["acceptance"] = change.get("accepted", 0) / change["drafted"]
    if change.get("cache_queries"):
        found["prefix_cache_hit_rate"] = change.get("cache_hits", 0) / change["cache_queries"]
    if "mean_tpot_ms" in result:
        # A round yields one token plus the accepted drafts. A request's first token comes from its prefill.
        decoded = change.get("generated", 0) - change.get("finished", 0)
        rounds = (
            max(decoded - change["accepted"], change.get("drafts", 0))
            if "accepted" in change
            else change.get("drafts") or decoded
        )
        found["ms_per_round"] = result["mean_tpot_ms"] * (decoded / rounds if decoded > 0 and rounds > 0 else 1)
    return found


def from_telemetry(result: Json, samples: list[dict[str, float]], ended: float | None = None) -> Json:
    """Summarise the samples within the benchmark's timed window, which closed at `ended`.

    Without that, from the first sample to the last.
    """
    import numpy

    tokens, times = result.get("total_output_tokens", 0), [sample.get("at", n) for n, sample in enumerate(samples)]
    duration = result.get("duration") or tokens / (result.get("output_throughput") or math.inf)
    start, end = (ended - duration, ended) if ended and duration else (times[0], times[-1])
    inside = [sample for at, sample in zip(times, samples, strict=True) if start < at < end]

    def under_load(name: str) -> list[float]:
        return [sample[name] for sample in inside or samples if name in sample]

    found = {}
    if memory := under_load("gpu_memory_bytes"):
        found["gpu_memory_bytes"] = max(memory)
    if clocks := under_load("sm_clock_mhz"):
        found["sm_clock_mhz"] = fmean(clocks)
    if power := under_load("power_mw"):
        found["power_watts"] = fmean(power) / 1000
    energy = {at: sample["energy_mj"] for at, sample in zip(times, samples, strict=True) if "energy_mj" in sample}
    if len(energy) > 1 and tokens:
        first, last = numpy.interp([start, end], list(energy), list(energy.values()))
        found["joules_per_token"] = float(last - first) / 1000 / tokens
    return found
