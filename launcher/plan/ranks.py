"""The engine as one program for each node."""

import re
import sys
from dataclasses import replace

from launcher.config.settings import Settings
from launcher.engines.interface import Engine
from launcher.engines.registry import DEFAULT
from launcher.host.gpu_choice import GpuRequest
from launcher.host.ssh import Link, allocation
from launcher.plan import options, replicas
from launcher.plan.arguments import Arguments
from launcher.plan.model import ENGINE, Program
from launcher.plan.services import node_name
from launcher.plan.variables import Variables

GPU_KEYS = ("LAUNCH_GPUS", "CUDA_VISIBLE_DEVICES", "ENV_CUDA_VISIBLE_DEVICES")


def read_nodes(settings: Settings) -> tuple[list[str], Link]:
    """Return the nodes in rank order, and how to reach them."""
    listed = settings.parse("LAUNCH_NODES", lambda text: list(map(node_name, text.replace(",", " ").split())), [])
    allocated = allocation()
    if allocated and not (listed and set(listed) <= set(allocated)):
        if listed:
            settings.findings.warn(settings.where("LAUNCH_NODES"), f"Using Slurm's nodes: {' '.join(allocated)}.")
        listed = allocated
    python = settings.parse("LAUNCH_NODE_PYTHON", options.command, (sys.executable,), as_words=True)
    ssh = settings.parse("LAUNCH_SSH_CMD", options.command, ("ssh",), as_words=True)
    return listed, Link(python, ssh, tuple(allocated))


def _gpu_request(settings: Settings, engine: Engine, arguments: Arguments, machines: int, slurm: bool) -> GpuRequest:
    sizes = [given for name in engine.parallel_flags if (given := arguments.given(name))]
    total = engine.gpus_needed(arguments.checked_flags, machines)
    named = ", ".join(f"{given.flag.key}={given.value} at {given.entry.where}" for given in sizes)
    if total % machines:
        where = settings.where("LAUNCH_NODES") or settings.where("NNODES")
        settings.findings.error(
            where, f"{total} GPUs ({named or 'no parallel size'}) do not divide over {machines} nodes."
        )
    needed = max(1, total // machines)
    entries = [settings.current[key] for key in GPU_KEYS if key in settings.current]
    if not (entry := max(entries, key=lambda entry: entry.order, default=None)):
        return GpuRequest(needed, optional=True)
    unset = GpuRequest(needed, optional=True) if entry.key == "LAUNCH_GPUS" else GpuRequest()
    request = settings.parse(entry.key, lambda text: GpuRequest.parse(text, needed), unset)
    if not (slurm or settings.get("LAUNCH_NODES").strip()):
        request = replicas.divide_gpus(settings, entry.key, request, needed)
    if 0 < request.count != needed:
        report = settings.findings.error if request.count < needed else settings.findings.warn
        report(
            entry.where,
            f"{request.count} GPUs are given, but the engine uses {needed} ({named or 'no parallel size is set'}).",
        )
    if slurm and request.named:
        settings.findings.warn(entry.where, "Using Slurm's GPUs instead of these.")
        return GpuRequest(request.count)
    return request


def read_ranks(
    settings: Settings, engine: Engine, arguments: Arguments, variables: Variables,
    template: Program, hosts: list[str], link: Link,
) -> list[Program]:  # fmt: skip
    machines = replicas.nodes_each(settings, hosts) or int(arguments.value("nnodes", "1"))
    template = replace(
        template,
        gpus=_gpu_request(settings, engine, arguments, machines, bool(link.slurm_nodes)),
        cpus=settings.parse("LAUNCH_CPUS", options.cpus, "auto"),
    )
    names = [ENGINE, *(f"rank{rank}" for rank in range(1, len(hosts)))]
    envs = [dict(variables.shared) for _ in names]
    for key, entry in settings.current.items():
        if match := options.NODE_VARIABLE.fullmatch(key):
            if int(match[1]) < len(hosts):
                variables.add(envs[int(match[1])], match[2], entry, names[int(match[1])])
            elif entry.value:
                settings.findings.error(entry.where, f"{key}: LAUNCH_NODES has no rank {match[1]}.")
    for name in engine.rank_flags if hosts else ():
        if given := arguments.given(name):
            fix = "use LAUNCH_MASTER_ADDR" if re.search("addr", name) else "remove it"
            settings.findings.error(given.entry.where, f"{given.flag.key} is derived from LAUNCH_NODES; {fix}.")
    if not hosts:
        return [replace(template, env=envs[0])]
    ranks = []
    for number, (name, env, host) in enumerate(zip(names, envs, hosts, strict=True)):
        rank, joining = number % machines, []  # Each replica counts its ranks from 0.
        if machines > 1:
            if rank == 0:
                master = settings.get("LAUNCH_MASTER_ADDR") or env.get(DEFAULT.address_variable) or link.address(host)
            joining = engine.rank_options(rank, machines, master)
        ranks.append(replace(template.with_flags(template.flags.plus(*joining)), name=name, env=env, node=host))
    return ranks
