"""What a set-up takes besides its API port and GPUs, and so cannot have twice at once."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from launcher.engines.catalogue import key_of
from launcher.engines.dspark import variables as dspark
from launcher.engines.flags import Flags
from launcher.engines.registry import ENGINES
from launcher.plan.model import Plan, Program

_LISTENING_VARIABLES = ("PORT", "MASTER_PORT", *(name for engine in ENGINES.values() for name in engine.port_variables))
_PORT_FLAG = re.compile(r"(?:^| )--((?:[\w-]+[-_])?port)[ =]([1-9]\d*)(?= |$)")
_READY_PORT = re.compile(r"(?:https?|tcp)://[^/]+:(\d+)(?:/|$)")


class Claim(NamedTuple):
    key: str  # This setting makes the claim.
    port: str = ""
    node: str = ""
    drafter: str = ""

    def __str__(self) -> str:
        if self.drafter:
            return f"the drafter at {self.drafter}: a new connection can evict the old one. Give each its own."
        return f"port {self.port} ({self.key}). Leave it out, or use ${{LAUNCH_SPARE_PORT}}."


def _of_program(program: Program) -> Iterator[Claim]:
    service = f"SERVICE_{program.name.upper()}_"
    for flag, port in _PORT_FLAG.findall(" ".join(program.command)):
        yield Claim(key_of(flag) if program.is_rank else service + "CMD", port, program.node)
    for option in program.flags.options:
        if re.fullmatch(r"(.+-)?port", option.name) and re.fullmatch(r"[1-9]\d*", port := "".join(option.values)):
            yield Claim(key_of(option.name), port, program.node)
    if match := _READY_PORT.match(program.ready):
        yield Claim(service + "READY", match[1], program.node)
    for name in _LISTENING_VARIABLES:
        if program.env.get(name, "").isdigit():
            yield Claim(name, program.env[name], program.node)
    yield from of_connectors(program)


def of_connectors(program: Program) -> Iterator[Claim]:
    """Return the ports for the KV cache's events and transfer, which are defaults or stand inside JSON."""
    flags = program.flags if program.is_rank else Flags.parse(program.argv)  # A service may be any engine.
    found = (side_port for engine in ENGINES.values() for side_port in engine.side_ports(flags, program.env))
    for key, port in found:
        if port.isdigit() and int(port):
            yield Claim(key if program.is_rank else f"SERVICE_{program.name.upper()}_CMD", port, program.node)


def claims(plan: Plan) -> set[Claim]:
    """Return the claims of one replica."""
    found = {claim for program in plan.programs for claim in _of_program(program)}
    head = plan.ranks[0]
    if len(plan.ranks) > 1 and not plan.has_roles:  # The ranks meet at a fixed port, also where none is named.
        found.add(Claim("LAUNCH_NODES", "of the ranks' master", head.node))
    if (drafter := head.env.get(dspark.REMOTE)) and plan.speculation and "${LAUNCH_SPARE_PORT}" not in drafter:
        found.add(Claim(dspark.REMOTE, drafter=drafter))
    return found


def contested(replicas: list[Plan]) -> list[Claim]:
    takers = Counter(claim for plan in replicas for claim in claims(plan))
    return sorted((claim for claim, number in takers.items() if number > 1), key=str)
