"""Running our scripts where a rank would run: its interpreter or image, overlay, variables and folder. No GPU."""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from launcher import storage
from launcher.config.expansion import fill
from launcher.config.secrets import parts, redact
from launcher.engines.installation import QUIET, script_text
from launcher.engines.prelude import REPLY
from launcher.errors import LaunchError
from launcher.host import containers, ports
from launcher.host.gpu_choice import GpuRequest
from launcher.plan import recovery
from launcher.plan.invocation import invocation
from launcher.plan.model import Plan
from launcher.plan.placement import Placement
from launcher.preflight.streaming import stream
from launcher.records import runs
from launcher.storage import Json

TIMEOUT = 600
_SENT = Path(__file__).with_name("sent")
_NO_GPU = QUIET | {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1"}
# Of a container's options: what the serving one holds already, and what would bring in a GPU.
_NOT_FOR_US = re.compile(r"(-p|--(publish|name|ip6?|mac-address|network-alias|cidfile|restart|gpus))(=.*)?|-p\d.*")
_SWITCHES_NOT_FOR_US = ("-t", "--tty", "-it", "-ti", "-P", "--publish-all")


def harmless(arguments: tuple[str, ...]) -> tuple[str, ...]:
    kept: list[str] = []
    rest = iter(arguments)
    for word in rest:
        if not (match := _NOT_FOR_US.fullmatch(word)):
            kept += [word] * (word not in _SWITCHES_NOT_FOR_US)
        elif match[1] and not match[3]:
            next(rest, None)
    return (*kept, "--interactive")


@dataclass(frozen=True)
class Interpreter:
    plan: Plan  # its first rank is on this machine
    secrets: dict[str, str]
    folder: Path  # stands for the run's

    @property
    def _placement(self) -> Placement:
        port = self.plan.port or self.plan.kind.default_port
        return Placement(port, port % 65535 + 1, ports.url(self.plan.host, port, self.plan.tls))

    def filled(self, word: str) -> str:
        """With examples for what a start would choose."""
        return fill(word, self._placement.late_values(self.plan.ranks[0].name, self.folder))

    def _redacted(self, answer: Json) -> Json:
        return answer | {key: redact(answer[key], parts(self.secrets)) for key in ("why", "text") if key in answer}

    def run(
        self, script: str, request: Json, env: Mapping[str, str] = {}, timeout: float = TIMEOUT,
        progress: Callable[[int], None] = lambda amount: None,
    ) -> Json:  # fmt: skip
        """The reply of sent/SCRIPT.py. Raises LaunchError where there is none."""
        plan, rank, answers = self.plan, self.plan.ranks[0], list[Json]()
        argv = (plan.location.interpreter() or "", "-c", script_text(_SENT / f"{script}.py"))
        container = plan.container and replace(plan.container, args=harmless(plan.container.args))
        # Under another name, so that its container is not taken for the run's. Secrets travel on standard input.
        visitor = replace(plan, name=f"{plan.name}@preflight", container=container, secrets=())
        environ = {name: value for name, value in recovery.environment(plan).items() if name not in plan.unset}
        program = replace(rank, argv=argv, gpus=GpuRequest(), pins=())
        call = invocation(visitor, program, self._placement, self.folder, environ, secret_values={})
        request = request | {"environ": plan.secret_env(rank.name, self.secrets) | _NO_GPU | dict(env)}
        request["script_dirs"] = [os.path.dirname(word) for word in plan.command if os.path.isfile(word)]

        def take(line: str) -> None:
            if line.startswith(REPLY):
                answer = json.loads(line.removeprefix(REPLY), object_hook=self._redacted)
                if "progress" in answer:
                    progress(answer["progress"])
                else:
                    answers.append(answer)

        cwd = plan.folder if os.access(plan.folder, os.X_OK) else str(self.folder)
        try:
            _, complaint = stream(call.argv, json.dumps(request) + "\n", take, timeout, environ | call.env, cwd)
        finally:
            if container and not answers:  # a container outlives its client
                with suppress(LaunchError):
                    container.remove(containers.run_label(self.folder.name))
        if not answers:
            raise LaunchError(redact(complaint, parts(self.secrets)))
        return answers[-1]


@contextmanager
def interpreter_of(plan: Plan, secrets: dict[str, str]) -> Iterator[Interpreter]:
    # Its path is as long as a run's, which matters to a socket.
    folder = storage.make_dir(storage.state_dir() / "deep" / runs.new_id())
    try:
        if plan.overlay and not plan.container:
            plan.overlay.build_view(folder / "overlay")
        yield Interpreter(plan, secrets, folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
