"""A Plan as commands that one can paste."""

import os
import shlex
from dataclasses import replace
from pathlib import Path

from launcher.cli.output import print_json, say
from launcher.config.secrets import MASK
from launcher.host import ports
from launcher.host.gpus import Gpu
from launcher.operate import displacement, preparation
from launcher.operate.request import Request
from launcher.plan import machine, replicas
from launcher.plan.compose import Composition
from launcher.plan.invocation import invocation
from launcher.plan.model import Plan, Program
from launcher.plan.placement import Placement
from launcher.storage import Json

_EXAMPLE_SPARE_PORT = 18620
_EXAMPLE_RUN_DIR = Path("/tmp")


def example_placement(plan: Plan) -> Placement:
    """What the Plan itself fixes, with examples for what a start would choose. The machine is not asked."""
    port = plan.port or plan.kind.default_port

    def gpus(program: Program) -> tuple[Gpu, ...]:
        has_gpus = not program.gpus.optional or program.node or os.path.exists("/dev/nvidiactl")
        names = program.gpus.named or [str(index) for index in range(program.gpus.count if has_gpus else 0)]
        return tuple(Gpu(int(name) if name.isdigit() else -1, name, "") for name in names)

    chosen = {program.name: gpus(program) for program in plan.programs}
    cpus = {p.name: tuple(map(int, p.cpus.split(","))) for p in plan.programs if p.cpus not in ("auto", "all")}
    return Placement(port, _EXAMPLE_SPARE_PORT, plan.url(plan.host, port), chosen, cpus)


def describe(composition: Composition, placement: Placement | None = None) -> Json:
    plan = replicas.replica(composition.plan, 0)
    example = example_placement(plan)
    chosen = replace(placement, gpus=example.gpus | placement.gpus) if placement else example

    def entry(program: Program) -> Json:
        # Without the overlay's view and the container, this is the command as the engine gets it.
        bare = invocation(replace(plan, container=None, overlay=None), program, chosen, _EXAMPLE_RUN_DIR, {})
        env = {name: value for name, value in bare.env.items() if name != "PATH" or name in program.env}
        env |= {secret.variable: MASK for secret in plan.secrets if secret.program in ("", program.name)}
        facts = {"name": program.name, "argv": bare.argv, "env": env, "node": program.node or None}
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


def command_text(entry: Json, separator: str = " \\\n  ") -> str:
    """A secret is taken from the variable of its name."""
    argv, env = entry.get("container_argv") or entry["argv"], {} if "container_argv" in entry else entry["env"]
    assignments = [
        f'{name}="${name}"' if value == MASK else f"{name}={shlex.quote(value)}" for name, value in env.items()
    ]
    lines: list[str] = []
    for at, word in enumerate(argv):
        if lines and not (word.startswith("--") or word in ("-e", "-v") or argv[at:] == entry["argv"]):
            lines[-1] += f" {shlex.quote(word)}"
        else:
            lines.append(shlex.quote(word))
    return separator.join([*assignments, *lines])


def text(description: Json) -> str:
    """Pasted into a shell, it runs the engine. Services are comments, since each needs a shell of its own."""
    blocks = []
    if door := description.get("door"):
        blocks.append(f"# Behind a door at {door['url']}, {door['replicas']} of these, each on a free port:")
    for service in description["services"]:
        own = {name: value for name, value in service["env"].items() if description["env"].get(name) != value}
        where = f" on {service['node']}" if service["node"] else ""
        line = command_text(service | {"env": own}, " ").replace("\n", "\n# ")
        blocks.append(f"# Service {service['name']}{where}, with the engine's variables: {line}")
    if description["overlay"]:
        blocks.append(f"# A launch also lays {len(description['overlay'])} overlay files over the engine.")
    for number, rank in enumerate(description["ranks"]):
        blocks.append((f"# Rank {number} on {rank['node']}\n" if rank["node"] else "") + command_text(rank))
    return "\n".join(blocks)


def dry_run(composition: Composition, displace: bool, as_json: bool) -> int:
    composition.findings.raise_errors()
    problems = machine.check(composition.plan, composition.settings.where)
    placement = None if problems.failed else displacement.try_placement(composition.plan, problems, displace)
    description = describe(composition, placement)
    print_json(description) if as_json else print(text(description))
    say(*composition.findings, *problems)
    if displace and not problems.failed:
        request = Request.of(composition, "up")
        for run in displacement.in_the_way(composition.plan):
            say(*preparation.describe([run], request))
    return 2 if problems.failed else 0
