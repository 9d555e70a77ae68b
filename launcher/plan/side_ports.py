"""What a set-up takes besides its API port and GPUs, and so cannot have twice at once."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from launcher.engines import dspark
from launcher.engines.catalogue import key_of
from launcher.plan.arguments import group_options
from launcher.plan.model import Plan, Program
from launcher.storage import Json

_NIXL_PORT, _MOONCAKE_PORT = "VLLM_NIXL_SIDE_CHANNEL_PORT", "VLLM_MOONCAKE_BOOTSTRAP_PORT"
_LISTENING_VARIABLES = ("PORT", "MASTER_PORT", "VLLM_PORT", "VLLM_DP_MASTER_PORT", _NIXL_PORT, _MOONCAKE_PORT)
_LISTENING_MEMBERS = ("kv_port", "handshake_port", "notify_port", "bootstrap_port")
_PORT_FLAG = re.compile(r"(?:^| )--((?:[\w-]+[-_])?port)[ =]([1-9]\d*)(?= |$)")
_READY_PORT = re.compile(r"(?:https?|tcp)://[^/]+:(\d+)(?:/|$)")


@dataclass(frozen=True)
class Claim:
    key: str  # the setting that makes it
    port: str = ""
    node: str = ""
    drafter: str = ""

    def __str__(self) -> str:
        if self.drafter:
            return f"the drafter at {self.drafter}: a new connection can evict the old one. Give each its own."
        return f"port {self.port} ({self.key}). Leave it out, or use ${{LAUNCH_SPARE_PORT}}."


def _of_program(program: Program) -> Iterator[Claim]:
    service = f"SERVICE_{program.name.upper()}_"
    for flag, port in _PORT_FLAG.findall(" ".join(program.argv)):
        yield Claim(key_of(flag) if program.is_rank else service + "CMD", port, program.node)
    if match := _READY_PORT.match(program.ready):
        yield Claim(service + "READY", match[1], program.node)
    for name in _LISTENING_VARIABLES:
        if program.env.get(name, "").isdigit():
            yield Claim(name, program.env[name], program.node)
    yield from of_connectors(program)


def of_connectors(program: Program) -> Iterator[Claim]:
    """The ports for the KV cache's events and transfer, which are defaults or stand inside JSON."""
    options = {flag.replace("_", "-"): " ".join(values) for flag, values in group_options(list(program.argv))}
    found = [
        *(("KV_EVENTS_CONFIG", port) for port in _event_ports(_document(options, "--kv-events-config"))),
        *_transfer_ports(_document(options, "--kv-transfer-config"), program.env),
    ]
    if options.get("--disaggregation-mode") == "prefill":
        found.append(("DISAGGREGATION_BOOTSTRAP_PORT", options.get("--disaggregation-bootstrap-port", "8998")))
    for key, port in found:
        if port.isdigit() and int(port):
            yield Claim(key if program.is_rank else f"SERVICE_{program.name.upper()}_CMD", port, program.node)


def _document(options: dict[str, str], flag: str) -> Json:
    """Also of a flag that is given member by member, as --flag.member."""
    members = {
        name.removeprefix(f"{flag}.").replace("-", "_"): value
        for name, value in options.items()
        if name.startswith(f"{flag}.")
    }
    with suppress(ValueError, TypeError):
        # A port that is chosen at the start may stand there as a bare number.
        return dict(json.loads(re.sub(r"\$\{\w+\}", "0", options.get(flag, "")))) | members
    return members


def _event_ports(config: Json) -> Iterator[str]:
    """ZeroMQ's publisher listens on a wildcard address, and connects to any other."""
    if config.get("publisher", "zmq" if config.get("enable_kv_cache_events") else "null") != "null":
        endpoint = str(config.get("endpoint", "tcp://*:5557"))
        listening = [endpoint] if "*" in endpoint or "::" in endpoint else []
        yield from (address.rpartition(":")[2] for address in (*listening, str(config.get("replay_endpoint", ""))))


def _transfer_ports(config: Json, env: dict[str, str]) -> Iterator[tuple[str, str]]:
    connector, extra = config.get("kv_connector"), config.get("kv_connector_extra_config")
    extra = extra if isinstance(extra, dict) else {}
    if isinstance(connector, str) and connector.startswith("Nixl"):
        yield _NIXL_PORT, env.get(_NIXL_PORT, "5600")
    if connector == "MooncakeConnector" and config.get("kv_role") != "kv_consumer":
        yield _MOONCAKE_PORT, env.get(_MOONCAKE_PORT, "8998")
    for member in _LISTENING_MEMBERS:
        yield "KV_TRANSFER_CONFIG", str((config | extra).get(member, ""))
    for inner in extra.get("connectors") or ():  # of a MultiConnector
        yield from _transfer_ports(inner, env) if isinstance(inner, dict) else ()


def claims(plan: Plan) -> set[Claim]:
    """Of one replica."""
    found = {claim for program in plan.programs for claim in _of_program(program)}
    head = plan.ranks[0]
    if len(plan.ranks) > 1:  # the ranks meet at a fixed port, also where none is named
        found.add(Claim("LAUNCH_NODES", "of the ranks' master", head.node))
    if (drafter := head.env.get(dspark.REMOTE)) and plan.speculation and "${LAUNCH_SPARE_PORT}" not in drafter:
        found.add(Claim(dspark.REMOTE, drafter=drafter))
    return found


def contested(replicas: list[Plan]) -> list[Claim]:
    takers = Counter(claim for plan in replicas for claim in claims(plan))
    return sorted((claim for claim, number in takers.items() if number > 1), key=str)
