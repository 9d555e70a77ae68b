"""Running our scripts where a rank would run: its interpreter or image, overlay, variables and folder. No GPU."""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from launcher import storage
from launcher.config.expansion import fill
from launcher.config.secrets import parts, redact
from launcher.engines import scripts
from launcher.engines.flags import Flags
from launcher.engines.registry import QUIET
from launcher.errors import LaunchError
from launcher.host import containers, ports
from launcher.host.gpu_choice import GpuRequest
from launcher.plan import recovery
from launcher.plan.invocation import invocation
from launcher.plan.model import Plan
from launcher.plan.placement import Placement, ports_to_choose
from launcher.state import runs
from launcher.storage import Json

_NO_GPU = QUIET | {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1"}
# Of a container's options: what the serving one holds already, and what would bring in a GPU.
_NOT_FOR_US = re.compile(r"(-p|--(publish|name|ip6?|mac-address|network-alias|cidfile|restart|gpus))(=.*)?|-p\d.*")
_SWITCHES_NOT_FOR_US = ("-t", "--tty", "-it", "-ti", "-P", "--publish-all")


def harmless(arguments: tuple[str, ...]) -> tuple[str, ...]:
    kept: list[str] = []
    rest = iter(arguments)
    for word in rest:
        if not (match := _NOT_FOR_US.fullmatch(word)):
            if word not in _SWITCHES_NOT_FOR_US:
                kept.append(word)
        elif match[1] and not match[3]:
            next(rest, None)
    return (*kept, "--interactive")


class Sandbox(NamedTuple):
    plan: Plan  # Its first rank is on this machine.
    secrets: dict[str, str]
    folder: Path  # This stands for the run's folder.

    @property
    def _placement(self) -> Placement:
        port = self.plan.port or self.plan.kind.default_port
        role_ports = dict.fromkeys(ports_to_choose(self.plan.ranks), port)
        return Placement(port, port % 65535 + 1, ports.url(self.plan.host, port, self.plan.tls), role_ports=role_ports)

    def filled(self, word: str) -> str:
        """Fill in the word with examples for what a start would choose."""
        return fill(word, self._placement.late_values(self.plan.ranks[0].name, self.folder))

    def run(
        self,
        script: Path,
        request: Json,
        env: Mapping[str, str] = {},
        timeout: float = scripts.TIMEOUT,
        on_progress: Callable[[int], None] | None = None,
    ) -> Json:
        """Return the script's reply, without secrets. Raises LaunchError where there is none."""
        plan, rank, hidden = self.plan, self.plan.ranks[0], parts(self.secrets)
        container = plan.container and replace(plan.container, args=harmless(plan.container.args))
        # It goes under another name, so that its container is not taken for the run's.
        visitor = replace(plan, name=f"{plan.name}@preflight", container=container, secrets=())
        environ = {name: value for name, value in recovery.environment(plan).items() if name not in plan.unset}
        argv = scripts.command(plan.location.interpreter() or "", script)
        program = replace(rank, argv=tuple(argv), flags=Flags(), gpus=GpuRequest(), pins=())
        call = invocation(visitor, program, self._placement, self.folder, environ, secret_values={})
        request = request | {"environ": plan.secret_env(rank.name, self.secrets) | _NO_GPU | dict(env)}
        request["script_dirs"] = plan.location.script_dirs
        cwd = plan.folder if os.access(plan.folder, os.X_OK) else str(self.folder)
        try:
            reply = scripts.run(call.argv, request, environ | call.env, timeout, cwd, on_progress)
        except BaseException as error:
            if container:  # A container outlives its client.
                with suppress(LaunchError):
                    container.remove(containers.run_label(self.folder.name))
            if isinstance(error, LaunchError):
                raise LaunchError(redact(str(error), hidden)) from None
            raise

        def redacted(fields: Json) -> Json:
            return fields | {key: redact(fields[key], hidden) for key in ("why", "text") if key in fields}

        return dict(json.loads(json.dumps(reply), object_hook=redacted))


@contextmanager
def sandbox_of(plan: Plan, secrets: dict[str, str]) -> Iterator[Sandbox]:
    # Its path is as long as a run's, which matters to a socket.
    folder = storage.make_dir(storage.state_dir() / "deep" / runs.new_id())
    try:
        if plan.overlay and not plan.container:
            plan.overlay.build_view(folder / "overlay")
        yield Sandbox(plan, secrets, folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
