"""A program's exact command and environment, once it has a Placement."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from launcher.host import containers, ports
from launcher.host.containers import Container
from launcher.plan import guard, mounts, pins, secret_flags
from launcher.plan.model import OFF, Plan, Program
from launcher.plan.placement import Placement

# Logs must arrive as they are written, and process titles must not overwrite the marker in /proc.
_ALWAYS = {"PYTHONUNBUFFERED": "1", "SPT_NOENV": "1"}


@dataclass(frozen=True)
class Invocation:
    """A program's final command and variables."""

    argv: list[str]
    env: dict[str, str]  # The launcher sets these on top of the caller's environment.
    env_file: dict[str, str] = field(default_factory=dict, repr=False)  # These secrets go to `containers.env_file`.


def place(program: Program, slot: int = 0) -> str:
    """A rank and its standby take turns in two slots."""
    return f"{program.name}.{slot}" if slot else program.name


def container_name(run_dir: Path, program: Program, slot: int = 0) -> str:
    return f"launch-{run_dir.name}-{place(program, slot)}"


def with_mounts(plan: Plan, container: Container, folder: Path, environ: Mapping[str, str]) -> Container:
    """Return the container with the model, one folder of ours and the caches, which are made if missing."""
    mounts.make_caches(replace(plan, container=container), environ)
    return mounts.mounted(plan, container, folder, environ)


def invocation(
    plan: Plan,
    program: Program,
    placement: Placement,
    run_dir: Path,
    environ: Mapping[str, str],
    secret_values: dict[str, str] | None = None,
    slot: int = 0,
    through: Callable[[list[str]], list[str]] = list,
) -> Invocation:
    """Only a start has `secret_values`. Without them nothing is made, and a container's secrets go by name.

    `through` may put a command around the program's own, which changes nothing else.
    """
    late, own_mounts = placement.late_values(program.name, run_dir), []
    program = pins.applied(plan, program).filled(late)
    if secret_values and program.is_rank and secret_flags.in_file(plan, program.flags):
        file = secret_flags.file_for(container_name(run_dir, program, slot))
        program = program.with_flags(secret_flags.moved_to_file(plan, program.flags, secret_values, late, file))
        own_mounts.append(f"{file}:{file}:ro")
    if placement.gpus.get(program.name):
        program = replace(program, env={"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} | program.env)
    argv = through(list(program.argv))
    if not (plan.container and program.is_rank):
        return Invocation(argv, _variables(plan, program, placement, run_dir, environ, secret_values is not None))
    prepare = mounts.mounted if secret_values is None else with_mounts
    container = prepare(plan, plan.container, run_dir, environ)
    filed = containers.fit_for_env_file(plan.secret_env(program.name, secret_values)) if secret_values else {}
    options = _container_options(plan, container, program, placement, run_dir, slot)
    options += ["--env-file", "/dev/stdin"] if filed else []
    env = _ALWAYS | mounts.variables_inside(plan, environ) | program.env
    env = {name: value for name, value in env.items() if name not in filed}  # `-e` would outrank the file.
    if middleware := guard.used_by(plan, program):
        own_mounts.append(f"{middleware.folder}:{guard.IN_CONTAINER}:ro")
        rest = env.get("PYTHONPATH", "") if secret_values is None else container.python_path(env.get("PYTHONPATH"))
        python_path = os.pathsep.join(filter(None, (rest, guard.IN_CONTAINER)))
        container = replace(container, args=(*container.args, "-e", f"PYTHONPATH={python_path}"))
    container = replace(container, mounts=(*container.mounts, *own_mounts))
    ours = (secret.variable for secret in plan.secrets if secret.program in ("", program.name))
    return Invocation(container.wrap(argv, options, env, [name for name in ours if name not in filed]), {}, filed)


def _container_options(
    plan: Plan, container: Container, rank: Program, placement: Placement, run_dir: Path, slot: int
) -> list[str]:
    name, gpus = container_name(run_dir, rank, slot), placement.gpus.get(rank.name, ())
    options = ["--name", name, *container.pinning(gpus, placement.cpus.get(rank.name, ()))]
    options += ["--label", containers.run_label(run_dir.name), "--label", containers.name_label(plan.name)]
    if plan.policy.standby != OFF or rank.role:
        options += ["--label", containers.place_label(name)]
    sets_shm = any(arg.startswith(("--ipc", "--shm-size")) for arg in container.args)
    if max(len(gpus), plan.world_size) > 1 and not sets_shm:
        options += ["--ipc", "host"]  # A container's 64 MiB of /dev/shm hold neither NCCL's nor the engine's buffers.
    return options


def _variables(
    plan: Plan, program: Program, placement: Placement, run_dir: Path, environ: Mapping[str, str], is_start: bool
) -> dict[str, str]:
    """Return what the launcher sets for a program outside a container."""
    env, gpus = dict(program.env), placement.gpus.get(program.name, ())
    if gpus or not program.gpus.optional or environ.get("CUDA_VISIBLE_DEVICES") == "":
        # vLLM takes an empty list for a Ray worker's, and then needs Triton even on the CPU.
        env["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.visible_as for gpu in gpus) or "-1"
    seen = {**environ, **env}
    if program.is_rank and gpus and is_start:
        env |= _lasting_caches(plan, seen)
    if program.is_rank and "/" in program.argv[0]:  # The engine runs tools, such as ninja, from its own environment.
        env["PATH"] = os.pathsep.join((os.path.dirname(program.argv[0]), seen.get("PATH", os.defpath)))
    before = str(run_dir / "overlay") if program.is_rank and plan.overlay else ""
    after = str(middleware.folder) if (middleware := guard.used_by(plan, program)) else ""
    if before or after:
        env["PYTHONPATH"] = os.pathsep.join(filter(None, (before, seen.get("PYTHONPATH"), after)))
    if any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in seen):
        own = ("localhost", "127.0.0.1", *([plan.host] if plan.host not in ports.WILDCARDS else ports.WILDCARDS))
        env["no_proxy"] = env["NO_PROXY"] = ",".join(filter(None, (seen.get("no_proxy") or seen.get("NO_PROXY"), *own)))
    return _ALWAYS | env


def _lasting_caches(plan: Plan, seen: Mapping[str, str]) -> dict[str, str]:
    """A folder that cannot be made is left out, since an eager engine needs none."""
    wanted = {name: path for name, path in plan.kind.lasting_caches(seen).items() if name not in (*seen, *plan.unset)}
    folders = {name: Path(plan.folder, os.path.expanduser(path)) for name, path in wanted.items()}
    return {name: str(folder) for name, folder in folders.items() if mounts.can_be_made(folder / "kernel")}
