"""A program's exact command and environment, once it has a Placement."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from launcher.config.expansion import fill
from launcher.host import containers, ports
from launcher.host.containers import Container
from launcher.plan.model import Plan, Program
from launcher.plan.placement import Placement

# Logs must arrive as they are written, and process titles must not overwrite the marker in /proc.
_ALWAYS = {"PYTHONUNBUFFERED": "1", "SPT_NOENV": "1"}
_CACHE_INSIDE = "/root/.cache"


@dataclass(frozen=True)
class Invocation:
    argv: list[str]
    env: dict[str, str]  # what the launcher sets, on top of the caller's environment


def container_name(run_dir: Path, program: Program) -> str:
    return f"launch-{run_dir.name}-{program.name}"


def with_mounts(plan: Plan, container: Container, folder: Path, environ: Mapping[str, str]) -> Container:
    """The model, the caches and one folder of ours. Only what exists is mounted: Docker would create the rest."""
    home = os.path.expanduser("~")
    caches = {name: f"{home}/.cache/{name}" for name in ("huggingface", plan.engine, "flashinfer")}
    caches["huggingface"] = environ.get("HF_HOME") or caches["huggingface"]
    wanted = [(source, f"{_CACHE_INSIDE}/{name}", "") for name, source in caches.items()]
    wanted += [(plan.model, plan.model, ":ro")] if plan.model.startswith("/") else []
    is_preview = bool(plan.remote)  # of another node, whose caches cannot be seen from here
    args = tuple(arg.replace("$HOME", home) for arg in container.args)  # `\$HOME` is meant for each node
    mounts = [
        f"{source}:{target}{mode}"
        for source, target, mode in wanted
        if (source == plan.model if is_preview else os.path.exists(source))
        and not any(f"{arg}:".count(f":{target}:") for arg in args)
    ]
    overlaid = plan.overlay.mounts() if plan.overlay else []
    return replace(container, args=args, mounts=(*mounts, f"{folder}:{folder}", *overlaid))


def invocation(
    plan: Plan, program: Program, placement: Placement, run_dir: Path, environ: Mapping[str, str]
) -> Invocation:
    late = placement.late_values(program.name, run_dir)
    argv = [fill(word, late) for word in program.argv]
    env = {name: fill(value, late) for name, value in program.env.items()}
    gpus, cpus = placement.gpus.get(program.name, ()), placement.cpus.get(program.name, ())
    if gpus:
        env = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} | env
    if plan.container and program.is_rank:
        options = ["--name", container_name(run_dir, program), *plan.container.pinning(gpus, cpus)]
        options += ["--label", containers.run_label(run_dir.name), "--label", containers.name_label(plan.name)]
        if len(gpus) > 1 and not any(arg.startswith(("--ipc", "--shm-size")) for arg in plan.container.args):
            options += ["--ipc", "host"]  # the default /dev/shm of 64 MB breaks NCCL
        secrets = [secret.variable for secret in plan.secrets if secret.program in ("", program.name)]
        container = with_mounts(plan, plan.container, run_dir, environ)
        return Invocation(container.wrap(argv, options, _ALWAYS | plan.tuning | env, secrets), {})
    if gpus or not program.gpus.optional:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.visible_as for gpu in gpus)
    seen = {**environ, **env}
    if program.is_rank and seen.get("VLLM_TARGET_DEVICE") == "cpu" and seen.get("CUDA_VISIBLE_DEVICES") == "":
        env["CUDA_VISIBLE_DEVICES"] = "-1"  # vLLM takes an empty one for a Ray worker's, and then needs Triton
    if program.is_rank and "/" in argv[0]:  # the engine runs tools, such as ninja, from its own environment
        env["PATH"] = os.pathsep.join((os.path.dirname(argv[0]), seen.get("PATH", os.defpath)))
    if program.is_rank and plan.overlay:
        env["PYTHONPATH"] = os.pathsep.join(filter(None, (str(run_dir / "overlay"), seen.get("PYTHONPATH"))))
    if any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in seen):
        own = ("localhost", "127.0.0.1", *([plan.host] if plan.host not in ports.WILDCARDS else ports.WILDCARDS))
        env["no_proxy"] = env["NO_PROXY"] = ",".join(filter(None, (seen.get("no_proxy") or seen.get("NO_PROXY"), *own)))
    return Invocation(argv, _ALWAYS | env)
