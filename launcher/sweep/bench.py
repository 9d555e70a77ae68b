"""The load on an arm: `vllm bench serve`, or the user's SWEEP_BENCH_CMD."""

import json
import math
import os
import select
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher import storage
from launcher.config.expansion import fill
from launcher.engines.installation import INQUIRY, QUIET, Installation
from launcher.errors import LaunchError
from launcher.host import containers, processes
from launcher.host.processes import MARKER, Identity
from launcher.operate.request import Request
from launcher.plan.invocation import with_mounts
from launcher.records.runs import Run
from launcher.storage import Json
from launcher.supervise.logs import Log
from launcher.sweep.spec import Cell, Spec
from launcher.sweep.store import Sweep

_SERVER = INQUIRY.with_name("bench_server.py")
_TICK = 0.5
_PERCENTILES = ("--percentile-metrics", "ttft,tpot,itl,e2el", "--metric-percentiles", "90,99")


class BenchFailed(LaunchError):
    pass


class Bench:
    """The control's installation measures every arm, so that all are held to one yardstick."""

    def __init__(self, sweep: Sweep, spec: Spec, control: Request, installation: Installation) -> None:
        self._sweep, self._spec, self._plan = sweep, spec, control.plan
        self._marker = f"sweep-{sweep.id}"
        self._key = control.plan.api_key(control.secrets)
        self._log = Log(sweep.dir / "bench.log", control.secrets.values())
        hub = {name: value for name, value in control.plan.ranks[0].env.items() if name.startswith("HF_")}
        self._env = QUIET | hub | {"no_proxy": "*", "NO_PROXY": "*"}
        self._secrets = control.plan.secret_env("", control.secrets) | (
            {"OPENAI_API_KEY": self._key} if self._key else {}
        )
        self._stays_loaded = not spec.bench_cmd and self._plan.engine == "vllm" and bool(installation.catalogue)
        self._process: subprocess.Popen[bytes] | None = None

    def preload(self) -> None:
        """Its imports take about as long as a small cell, and can overlap with an engine's start."""
        if self._stays_loaded and not (self._process and self._process.poll() is None):
            argv = [replace(self._plan.location, node="").interpreter() or "", "-c", _SERVER.read_text()]
            if container := self._plan.container:
                options = ["--interactive", "--label", containers.run_label(self._marker)]
                mounted = with_mounts(
                    replace(self._plan, overlay=None, programs=()), container, self._sweep.dir, os.environ
                )
                argv = mounted.wrap(argv, options, self._env, self._secrets)
            self._start(argv, {}, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def measure(self, run: Run, cell: Cell, timeout: float, tick: Callable[[], None]) -> Json:
        result = self._sweep.dir / "result.json"
        result.unlink(missing_ok=True)
        self._log.begin()
        # The same prompts for every arm of a round, and others for every cell, or a prefix cache would serve them.
        seed = int(storage.digest([self._sweep.id, cell.round, cell.concurrency, cell.input_tokens])[:7], 16)
        try:
            if self._stays_loaded:
                self._ask_server(self._arguments(run, cell, seed, result), timeout, tick)
            else:
                self._run_command(run, cell, seed, result, timeout, tick)
            answer = json.loads(result.read_bytes())
        except (OSError, ValueError) as error:
            raise BenchFailed(f"the benchmark left no result ({error}); see {self._log.path}") from None
        finally:
            self._log.new_lines()
            result.unlink(missing_ok=True)
        if not isinstance(answer, dict):
            raise BenchFailed("the benchmark's result is not a JSON object")
        return {key: value for key, value in answer.items() if type(value) in (int, float) and math.isfinite(value)}

    def _arguments(self, run: Run, cell: Cell, seed: int, result: Path) -> list[str]:
        options = {
            "base-url": run.placement.url,
            "model": run.plan.model,
            "served-model-name": run.plan.served_name,
            "dataset-name": "random",
            "random-input-len": cell.input_tokens,
            "random-output-len": self._spec.output_tokens,
            "max-concurrency": cell.concurrency,
            "num-prompts": cell.concurrency * self._spec.prompts,
            "seed": seed,
            "temperature": 0,
            "ready-check-timeout-sec": 0,
            "result-filename": result,
        }
        switches = ["--ignore-eos", "--disable-tqdm", "--save-result", *(["--insecure"] if run.plan.tls else [])]
        switches += ["--trust-remote-code"] if "--trust-remote-code" in run.plan.ranks[0].argv else []
        pairs = (word for name, value in options.items() for word in (f"--{name}", str(value)))
        return [*pairs, *switches, *_PERCENTILES, *self._spec.bench_args]

    def _ask_server(self, arguments: list[str], timeout: float, tick: Callable[[], None]) -> None:
        self.preload()
        assert self._process and self._process.stdin and self._process.stdout
        self._process.stdin.write(json.dumps(arguments).encode() + b"\n")
        self._process.stdin.flush()
        self._await(self._process.stdout.fileno(), timeout, tick)
        if problem := json.loads(self._process.stdout.readline() or '"it exited"'):
            raise BenchFailed(f"the benchmark failed: {problem[:300]}; see {self._log.path}")

    def _run_command(
        self, run: Run, cell: Cell, seed: int, result: Path, timeout: float, tick: Callable[[], None]
    ) -> None:
        late = run.placement.late_values("engine", run.dir)
        facts = {
            "ARM": cell.arm,
            "ROUND": cell.round,
            "CONCURRENCY": cell.concurrency,
            "INPUT_TOKENS": cell.input_tokens,
            "OUTPUT_TOKENS": self._spec.output_tokens,
            "PROMPTS": self._spec.prompts,
            "SEED": seed,
            "RESULT": result,
        }
        env = {f"SWEEP_{name}": str(value) for name, value in facts.items()} | {"LAUNCH_URL": run.placement.url}
        vllm = self._plan.command if self._plan.engine == "vllm" else ("vllm",)
        argv = [fill(word, late) for word in self._spec.bench_cmd] or [
            *vllm,
            "bench",
            "serve",
            *self._arguments(run, cell, seed, result),
        ]
        # With the arm's marker, it is cleared with the arm even if the sweep is killed.
        process = self._start(argv, env | {MARKER: f"{run.marker}bench"}, stdin=subprocess.DEVNULL)
        try:
            if (descriptor := processes.exit_descriptor(Identity.of(process.pid))) is not None:
                with open(descriptor, "rb"):
                    self._await(descriptor, timeout, tick)
            if code := process.wait():
                raise BenchFailed(f"the benchmark exited with code {code}; see {self._log.path}")
        finally:
            self.close(f"{run.marker}bench")

    def _start(self, argv: list[str], env: dict[str, str], **streams: Any) -> "subprocess.Popen[bytes]":
        env = {**os.environ, **self._env, **self._secrets, MARKER: self._marker, **env}
        with open(storage.open_append(self._log.path), "ab") as log:
            streams = {"stdout": log, "stderr": log} | streams
            self._process = subprocess.Popen(argv, env=env, cwd=self._plan.folder, start_new_session=True, **streams)
        return self._process

    def _await(self, descriptor: int, timeout: float, tick: Callable[[], None]) -> None:
        deadline = time.monotonic() + timeout
        while not select.select([descriptor], [], [], max(0, min(_TICK, deadline - time.monotonic())))[0]:
            tick()
            if time.monotonic() >= deadline:
                self.close()
                raise BenchFailed(f"the benchmark did not end within {timeout:.0f} s")

    def close(self, marker: str = "") -> None:
        if process := self._process:
            leader = [Identity.of(process.pid)] if process.poll() is None else []
            for member in processes.family(marker or self._marker, leader):
                member.signal(signal.SIGKILL)
            process.wait()
            if self._stays_loaded and self._plan.container:
                with suppress(LaunchError):
                    self._plan.container.remove(containers.run_label(self._marker))
        self._process = None
