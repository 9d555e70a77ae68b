"""The plain Plans of a pair's engines as one Plan, with the transfer between them and the router."""

import os
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from launcher import storage
from launcher.config.settings import Settings
from launcher.engines.catalogue import key_of
from launcher.engines.flags import Option
from launcher.engines.installation import Installation, fingerprint_path
from launcher.engines.pairing import DECODE, Member
from launcher.errors import LaunchError
from launcher.host import ports
from launcher.host.gpu_choice import GpuRequest
from launcher.plan import options, replicas, roles
from launcher.plan.machine import demo_dir
from launcher.plan.model import ENGINE, ROUTER, Plan, Program, Secret
from launcher.plan.placement import port_name
from launcher.plan.roles import Seat

_TLS_FLAGS = ("ssl-certfile", "ssl-keyfile", "ssl-ca-certs", "ssl-ciphers", "enable-ssl-refresh")  # The door has these.


class Part(NamedTuple):
    seat: Seat
    plan: Plan
    installation: Installation

    @property
    def engine(self) -> Program:
        return self.plan.ranks[0]


def joined(settings: Settings, parts: list[Part]) -> Plan:
    """The result has decode's address and services."""
    plan = next(part.plan for part in parts if part.seat.name == DECODE)
    _check_alike(settings, parts)
    members = [_member(part) for part in parts]
    exposed = next((member.host for member in members if not ports.is_loopback(member.host)), "")
    if exposed and ports.is_loopback(plan.host) and not plan.has_api_key:
        message = f"HOST is loopback, but anyone who reaches {exposed} could use the engine there."
        settings.findings.error(settings.where(roles.KEY), f"{message} Set API_KEY, or HOST=0.0.0.0 if you mean that.")
    engines = list(_in_turn_on_one_gpu(settings, parts, list(map(_engine, parts, members, _gpus(settings, parts)))))
    router = replace(_router(settings, plan, members), after=tuple(engine.name for engine in engines))
    programs: list[Program] = []
    for program in plan.programs:
        after = tuple(ROUTER if name == ENGINE else name for name in program.after)
        programs += [*engines, router] if program.is_rank else [replace(program, after=after)]
    fraction = max(part.plan.memory_fraction for part in parts)
    return replace(plan, programs=tuple(programs), secrets=_secrets(plan, parts), memory_fraction=fraction)


def _check_alike(settings: Settings, parts: list[Part]) -> None:
    first, last, findings = parts[0], parts[-1], settings.findings
    pairing = first.plan.kind.pairing
    values = {"MODEL": [first.plan.model, last.plan.model]}
    values |= {
        key_of(flag): [" ".join(one.engine.flags.values(flag)) for one in (first, last)] for flag in pairing.same_flags
    }
    for key, (prefill, decode) in values.items():
        if prefill != decode:
            keys = (roles.key_for(one.seat.role, name) for name in (key, "EXTRA_ARGS") for one in (first, last))
            both = f"{prefill or 'the default'} for prefill and {decode or 'the default'} for decode"
            where = next(filter(None, map(settings.where, keys)), settings.where(roles.KEY))
            findings.error(where, f"The roles cannot pair: {key} is {both}.")
    if any(pairing.role_of(part.engine.flags) for part in parts):
        findings.error(
            settings.where(roles.KEY), f"{roles.KEY} gives each engine its role. Remove the flag that sets one."
        )
    if first.plan.container and first.plan.container.has_own_network:
        findings.error(settings.where("LAUNCH_CONTAINER_ARGS"), "The roles' ports vary. Use --network host.")


def _member(part: Part) -> Member:
    name, node = part.seat.name, part.engine.node
    host = replicas.address_of(part.plan, node) if node else "127.0.0.1"
    return Member(part.seat.role, host, f"${{{port_name(name)}}}", f"${{{port_name(name, is_second=True)}}}")


def _engine(part: Part, member: Member, gpus: GpuRequest) -> Program:
    flags = part.engine.flags.without(*_TLS_FLAGS)
    flags = flags.replacing(Option.of("host", member.host)).replacing(Option.of("port", member.port))
    flags, env = part.plan.kind.pairing.joined(flags, member)
    late = {name: value for name, value in env.items() if value == member.transfer_port}  # The user's would be shared.
    return replace(part.engine.with_flags(flags), name=part.seat.name, gpus=gpus, env=env | part.engine.env | late)


def _gpus(settings: Settings, parts: list[Part]) -> list[GpuRequest]:
    """The engines that one key applies to take its GPUs in order, on each machine."""
    chosen, takers = [part.engine.gpus for part in parts], defaultdict(list)
    for at, part in enumerate(parts):
        if part.seat.gpus:
            takers[part.seat.gpus, part.engine.node].append(at)
    for (entry, _), places in takers.items():
        needs = [chosen[at].count for at in places]
        named = (
            settings.with_current({entry.key: entry})
            .parse(entry.key, partial(GpuRequest.parse, needed=1), GpuRequest())
            .named
        )
        is_shared = parts[0].plan.policy.gpu_share and set(needs) == {len(named)}
        if len(named) != sum(needs) and not is_shared:
            users = ", ".join(f"{parts[at].seat.name} {need}" for at, need in zip(places, needs, strict=True))
            settings.findings.error(
                entry.where, f"{len(named)} GPUs are named, but the engines need {sum(needs)} ({users})."
            )
            continue
        for number, at in enumerate(places):
            first = 0 if is_shared else sum(needs[:number])
            chosen[at] = GpuRequest(needs[number], named[first : first + needs[number]])
    return chosen


def _in_turn_on_one_gpu(settings: Settings, parts: list[Part], engines: list[Program]) -> Iterator[Program]:
    """Two engines that load at once on one GPU each count the other's memory as their own."""
    for at, engine in enumerate(engines):
        sharing = [
            before
            for before, other in enumerate(engines[:at])
            if other.node == engine.node and set(other.gpus.named) & set(engine.gpus.named)
        ]
        if sharing and (taken := sum(parts[one].plan.memory_fraction for one in (*sharing, at))) > 1 + 1e-9:
            key, entry = key_of(parts[at].plan.kind.fraction_flag), parts[at].seat.gpus
            message = (
                f"{engine.name} shares a GPU with {engines[sharing[0]].name}, and they would take {taken:g} of it."
            )
            settings.findings.error(entry.where if entry else "", f"{message} Lower {key}.")
        yield replace(engine, after=(*engine.after, *(engines[before].name for before in sharing)))


def _router(settings: Settings, plan: Plan, members: list[Member]) -> Program:
    """Its own flags in LAUNCH_ROUTER_CMD take the place of our defaults."""
    pairing = plan.kind.pairing
    beside = os.path.join(os.path.dirname(plan.command[0]), pairing.router)
    is_beside = "/" in beside and (beside.startswith(str(demo_dir())) or bool(shutil.which(beside)))
    command = options.locate_command(settings, roles.ROUTER_KEY, {}, True, beside if is_beside else pairing.router)
    # The door sends a request again after a crash. The router need only pass a lost engine by.
    retries = (
        {"retry-max-retries": "3"}
        if len(members) > len({member.role for member in members})
        else {"disable-retries": ""}
    )
    words = [*command, *pairing.router_words, "--host", plan.host if ports.is_loopback(plan.host) else "127.0.0.1"]
    words += ["--port", "${LAUNCH_PORT}", "--prometheus-port", f"${{{port_name(ROUTER, is_second=True)}}}"]
    for member in members:
        words += pairing.router_entry(member, ports.url(member.host, member.port))
    for flag, value in (pairing.router_defaults | retries).items():
        if not any(word.partition("=")[0] == f"--{flag}" for word in command):
            words += filter(None, (f"--{flag}", value))
    return Program(ROUTER, tuple(words), {"NO_COLOR": "1"})


def _secrets(plan: Plan, parts: list[Part]) -> tuple[Secret, ...]:
    found = [secret for secret in plan.secrets if secret.program != ENGINE]
    found += [replace(s, program=part.seat.name) for part in parts for s in part.plan.secrets if s.program == ENGINE]
    if variable := plan.kind.pairing.router_key_variable:
        keys = (secret for secret in plan.secrets if secret.variable == plan.kind.api_key_variable)
        found += [replace(secret, variable=variable, program=ROUTER) for secret in keys]
    return tuple(found)


def check_library(settings: Settings, part: Part) -> None:
    """Of an engine that could not be asked for its packages, nothing is known."""
    pairing, installation = part.plan.kind.pairing, part.installation
    with suppress(OSError, LaunchError):
        packages = storage.read_json(fingerprint_path(installation.fingerprint))["packages"]
        if pairing.uses_library(part.engine.flags) and not any(name.startswith(pairing.library) for name in packages):
            is_demo = part.plan.command[0].startswith(str(demo_dir()))
            advice = "Run `launch demo install --pd`." if is_demo else "Install it beside the engine."
            where = f" on {part.engine.node}" if part.engine.node else ""
            message = f"{part.plan.kind.title}{where} lacks {pairing.library}, which transfers the KV cache."
            settings.findings.error(settings.where(roles.KEY), f"{message} {advice}")
