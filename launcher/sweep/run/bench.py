"""The benchmark's process: `vllm bench serve`, or the user's SWEEP_BENCH_CMD."""

import json
import math
import os
import select
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any, NamedTuple

from launcher import storage
from launcher.config import secrets
from launcher.config.expansion import fill
from launcher.engines import scripts
from launcher.engines.installation import Installation
from launcher.engines.registry import QUIET
from launcher.engines.vllm import benchmark
from launcher.errors import LaunchError, ignore
from launcher.host import containers, ports, processes
from launcher.host.processes import MARKER, Identity
from launcher.lifecycle.request import Request
from launcher.plan import mounts
from launcher.plan.invocation import with_mounts
from launcher.plan.model import Plan
from launcher.state.runs import Run
from launcher.storage import Json
from launcher.supervise.process.logs import Log
from launcher.sweep.run.load import Load
from launcher.sweep.spec import Cell, Spec
from launcher.sweep.store import Sweep

_TICK = 0.25
_CHECK_TIMEOUT = 900
Tick = Callable[[], None]


class BenchFailed(LaunchError):
    pass


class TimedOut(BenchFailed):
    pass


class Measured(NamedTuple):
    numbers: Json
    ended: float | None = None  # The timed window closed then.
    sent: int = 0  # This counts warm-up requests too.
    short: int | None = None  # So many replies had fewer tokens than were asked for, if the benchmark can tell.


class Bench:
    """The control's installation measures every arm, so that all are held to one yardstick."""

    def __init__(
        self, sweep: Sweep, spec: Spec, control: Request, installation: Installation, folder: Path | None = None
    ) -> None:
        self._sweep, self._spec, self._plan = sweep, spec, control.plan
        self._marker, self._folder = f"sweep-{sweep.id}", folder or sweep.dir
        self.log = Log(self._folder / "bench.log", [*control.secrets.values(), *secrets.in_environment(os.environ)])
        hub = {name: value for name, value in control.plan.ranks[0].env.items() if name.startswith("HF_")}
        self._env = QUIET | hub | {"no_proxy": "*", "NO_PROXY": "*"}
        key = control.plan.api_key(control.secrets)
        self._secrets = control.plan.secret_env("", control.secrets) | ({"OPENAI_API_KEY": key} if key else {})
        has_interpreter = bool(self._plan.container or installation.base)
        self._stays_loaded = not spec.bench_cmd and self._plan.kind.has_benchmark and has_interpreter
        self._process: subprocess.Popen[bytes] | None = None

    def preload(self) -> None:
        """Its imports take about as long as a small cell, and can overlap with an engine's start."""
        if not self._stays_loaded or (self._process and self._process.poll() is None):
            return
        location = replace(self._plan.location, node="")
        argv = scripts.command(location.interpreter() or "", benchmark.SERVER)
        env = {"PYTHONPATH": location.python_path} if location.python_path else {}
        if container := self._plan.container:
            options = ["--interactive", "--label", containers.run_label(self._marker)]
            local = replace(self._plan.for_node(self._plan.ranks[0]), overlay=None)
            inside = mounts.variables_inside(self._plan, os.environ) | self._env | env
            argv, env = with_mounts(local, container, self._folder, os.environ).wrap(argv, options, inside), {}
        self._start(argv, env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._tell({"environ": self._secrets})  # `sudo docker` would drop them as variables.

    def check(self, plan: Plan) -> int:
        """Try the arguments, tokenizer and data with no engine. Returns the longest request, or 0 if unknown."""
        cell = Cell("", 0, 1, max(self._spec.input_tokens), request_rate=max(self._spec.request_rates, default=None))
        widest = max(self._spec.concurrency) * self._spec.prompts if self._spec.has_own_lengths else 1
        requests = (self._spec.dataset and self._spec.dataset.count) or widest
        load = Load(self._spec, cell, 0, requests if self._stays_loaded else 1, self._folder)
        with self._prepared(load), socket.socket() as refusing:
            refusing.bind(("127.0.0.1", 0))
            arguments = load.arguments(plan, ports.url("127.0.0.1", refusing.getsockname()[1], plan.tls))
            if self._stays_loaded:
                return int(self._ask_server(load, arguments, _CHECK_TIMEOUT, ignore, check=True)["longest"])
            self._run_command([*self._vllm_bench, *arguments], {MARKER: self._marker}, _CHECK_TIMEOUT, ignore)
        return 0

    def measure(self, run: Run, cell: Cell, timeout: float, tick: Tick, is_repeat: bool = False) -> Measured:
        # The same prompts for every arm of a round, and others for every cell, or a prefix cache would serve them.
        place = [value for value in astuple(cell)[1:] if value is not None]
        seed = int(storage.digest([self._sweep.id, *place])[:7], 16) + is_repeat
        load = Load(self._spec, cell, seed, cell.concurrency * self._spec.prompts, self._folder)
        with self._prepared(load):
            arguments, reply = load.arguments(run.plan, run.placement.url), {}
            if self._stays_loaded:
                reply = self._ask_server(load, arguments, timeout, tick)
            else:
                late = run.placement.late_values("engine", run.dir)
                argv = [fill(word, late) for word in self._spec.bench_cmd] or [*self._vllm_bench, *arguments]
                # With the arm's marker, it is cleared with the arm even if the sweep is killed.
                env = load.variables() | {"LAUNCH_URL": run.placement.url, MARKER: f"{run.marker}bench"}
                self._run_command(argv, env, timeout, tick)
            if not isinstance(answer := json.loads(load.result.read_bytes()), dict):
                raise BenchFailed("the benchmark's result is not a JSON object")
            ended = reply.get("ended") or load.result.stat().st_mtime
        answer.setdefault("goodput", benchmark.goodput(answer))
        numbers = {key: n for key, n in answer.items() if type(n) in (int, float) and math.isfinite(n)}
        return Measured(numbers, ended, reply.get("sent", 0), reply.get("short", 0) if self._stays_loaded else None)

    @property
    def _vllm_bench(self) -> list[str]:
        return [*benchmark.program_for(self._plan.command, self._plan.kind.has_benchmark), "bench", "serve"]

    @contextmanager
    def _prepared(self, load: Load) -> Iterator[None]:
        load.result.unlink(missing_ok=True)
        self.log.begin()
        try:
            load.write_sample()
            yield
        except (OSError, ValueError) as error:
            raise BenchFailed(f"the benchmark left no result ({error})") from None
        finally:
            self.log.new_lines()
            load.result.unlink(missing_ok=True)
            load.sample.unlink(missing_ok=True)

    def _tell(self, message: Json) -> None:
        assert self._process and self._process.stdin
        with suppress(BrokenPipeError):  # Its missing reply says so.
            os.write(self._process.stdin.fileno(), json.dumps(message).encode() + b"\n")

    def _ask_server(self, load: Load, arguments: list[str], timeout: float, tick: Tick, check: bool = False) -> Json:
        self.preload()
        assert self._process and self._process.stdout
        self._tell({"arguments": arguments, "check": check, "own_prompts": load.has_own_prompts})
        self._await(self._process.stdout.fileno(), timeout, tick)
        reply: Json = json.loads(self._process.stdout.readline() or '{"problem": "it exited"}')
        if problem := reply.get("problem"):
            raise BenchFailed(f"the benchmark failed: {secrets.redact(problem, self._secrets.values())[:300]}")
        return reply

    def _run_command(self, argv: list[str], env: dict[str, str], timeout: float, tick: Tick) -> None:
        process = self._start(argv, env, stdin=subprocess.DEVNULL)
        try:
            if (descriptor := processes.exit_descriptor(Identity.of(process.pid))) is not None:
                with open(descriptor, "rb"):
                    self._await(descriptor, timeout, tick)
            if code := process.wait():
                raise BenchFailed(f"the benchmark exited with code {code}")
        finally:
            self.close(env[MARKER])

    def _start(self, argv: list[str], env: dict[str, str], **streams: Any) -> "subprocess.Popen[bytes]":
        env = {**os.environ, **self._env, **self._secrets, MARKER: self._marker, **env}
        with open(storage.open_append(self.log.path), "ab") as log:
            streams = {"stdout": log, "stderr": log} | streams
            self._process = subprocess.Popen(argv, env=env, cwd=self._plan.folder, start_new_session=True, **streams)
        return self._process

    def _await(self, descriptor: int, timeout: float, tick: Tick) -> None:
        deadline = time.monotonic() + timeout
        try:
            while not select.select([descriptor], [], [], max(0, min(_TICK, deadline - time.monotonic())))[0]:
                tick()  # It may raise TimedOut too.
                if time.monotonic() >= deadline:
                    raise TimedOut(f"the benchmark did not end within {timeout:.0f} s")
        except TimedOut:
            self.close()
            raise

    def close(self, marker: str = "") -> None:
        if process := self._process:
            leader = [Identity.of(process.pid)] if process.poll() is None else []
            processes.kill_family(marker or self._marker, leader)
            process.wait()
            if self._stays_loaded and self._plan.container:
                with suppress(LaunchError):
                    self._plan.container.remove(containers.run_label(self._marker))
            self._process = None
