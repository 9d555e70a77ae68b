"""What `show` and `--dry-run` tell of a Plan."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from launcher.config.names import Source
from launcher.config.secrets import MASK
from launcher.errors import Findings, Say
from launcher.host import ports
from launcher.host.gpus import Gpu
from launcher.lifecycle.request import Request
from launcher.operate import displacement, preparation, sources
from launcher.operate.observe import observe
from launcher.operate.predecessor import Predecessor
from launcher.plan import machine, replicas, secret_flags
from launcher.plan.compose import Composition
from launcher.plan.invocation import invocation
from launcher.plan.model import Plan, Program
from launcher.plan.placement import Placement, ports_to_choose
from launcher.storage import Json

_EXAMPLE_SPARE_PORT = 18620
_EXAMPLE_RUN_DIR = Path("/tmp")


def example_placement(plan: Plan) -> Placement:
    """Return what the Plan itself fixes, with examples for what a start would choose. The machine is not asked."""
    port = plan.port or plan.kind.default_port

    def gpus(program: Program) -> tuple[Gpu, ...]:
        has_gpus = not program.gpus.optional or program.node or os.path.exists("/dev/nvidiactl")
        names = program.gpus.named or [str(index) for index in range(program.gpus.count if has_gpus else 0)]
        return tuple(Gpu(int(name) if name.isdigit() else -1, name, "") for name in names)

    chosen = {program.name: gpus(program) for program in plan.programs}
    cpus = {p.name: tuple(map(int, p.cpus.split(","))) for p in plan.programs if p.cpus not in ("auto", "all")}
    role_ports = {name: _EXAMPLE_SPARE_PORT + at for at, name in enumerate(ports_to_choose(plan.programs), 1)}
    return Placement(port, _EXAMPLE_SPARE_PORT, plan.url(plan.host, port), chosen, cpus, role_ports=role_ports)


def describe(composition: Composition, placement: Placement | None = None) -> Json:
    plan = replicas.replica(composition.plan, 0)
    example = example_placement(plan)
    chosen = (
        replace(placement, gpus=example.gpus | placement.gpus, role_ports=example.role_ports | placement.role_ports)
        if placement
        else example
    )

    def entry(program: Program) -> Json:
        # Without the overlay's view and the container, this is the command as the engine gets it.
        bare = invocation(replace(plan, container=None, overlay=None), program, chosen, _EXAMPLE_RUN_DIR, {})
        env = {name: value for name, value in bare.env.items() if name != "PATH" or name in program.env}
        env |= {secret.variable: MASK for secret in plan.secrets if secret.program in ("", program.name)}
        facts: Json = {"name": program.name, "argv": bare.argv, "env": env, "node": program.node or None}
        in_file = secret_flags.in_file(plan, program.flags) if program.is_rank else []
        if keys := [secret.key for secret in in_file if not secret_flags.is_flag(secret)]:
            facts["keys_in_file"] = keys
        if program.role:
            facts["role"] = program.role
        if plan.container and program.is_rank:
            facts["container_argv"] = invocation(plan, program, chosen, _EXAMPLE_RUN_DIR, {}).argv
        return facts

    ranks = list(map(entry, plan.ranks))
    return {
        "name": plan.name,
        "layers": list(composition.settings.layers),
        "argv": ranks[0]["argv"],
        "env": ranks[0]["env"],
        "services": [entry(program) for program in plan.programs if not program.is_rank],
        "warnings": [f"{finding.where}: {finding.message}".removeprefix(": ") for finding in composition.findings],
        "ranks": ranks,
        "overlay": list(plan.overlay.files) if plan.overlay else [],
    } | _door(composition.plan)


def _door(plan: Plan) -> Json:
    address = ports.url(plan.host, plan.port or "auto", plan.tls)
    return {"door": {"url": address, "replicas": plan.replicas}} if plan.door else {}


def show(source: Source) -> tuple[Json, Findings]:
    composition = sources.for_reading(source)
    return describe(composition), composition.findings


@dataclass(frozen=True)
class DryRun:
    description: Json
    notes: list[str]
    would_fail: bool


def dry_run(source: Source, name: str, displace: bool, verify: bool, say: Say) -> DryRun:
    """Run every check of a start, and take nothing."""
    composition = sources.composed(source, name)
    plan = composition.plan
    say(f"{plan.name}: {sources.where_from(composition)}")
    composition.findings.raise_errors()
    problems = machine.check(plan, composition.settings.where)
    placement = None if problems.failed else displacement.try_placement(plan, problems, displace)
    notes, changes = list(map(str, composition.findings)), []
    if not problems.failed:
        request, going = Request.of(composition, "up"), displacement.in_the_way(plan) if displace else []
        problems += Predecessor.find(observe(), [], plan, verify).compare(request)
        changes = [line for run in going for line in preparation.describe([run], request)]
    return DryRun(describe(composition, placement), [*notes, *map(str, problems), *changes], problems.failed)
