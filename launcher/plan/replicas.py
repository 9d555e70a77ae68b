"""The door's settings, and one set-up as several replicas.

The whole Plan has the door's address, a rank for every node and all the named GPUs. `replica` takes one share of it.
"""

import os
import shutil
import socket
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from launcher import units
from launcher.config.settings import Settings
from launcher.engines.flags import Option
from launcher.host import ports
from launcher.host.gpu_choice import GpuRequest
from launcher.plan import options, side_ports
from launcher.plan.arguments import Arguments
from launcher.plan.model import ASLEEP, BALANCES, ENGINE, SUPERVISOR, Door, Plan, Program

MOST = 64
_LONGEST_WAIT = 86400
_SBIN = ("/usr/local/sbin", "/usr/sbin", "/sbin")  # These are not on the PATH of cron, or of most users.


def _number(text: str) -> int:
    if (number := units.positive(text)) > MOST:
        raise ValueError(f"expected at most {MOST}")
    return number


def _wait(text: str) -> float:
    if (wait := units.seconds(text)) > _LONGEST_WAIT:
        raise ValueError("expected at most a day")
    return wait


def _balance(text: str) -> str:
    if text.lower() not in BALANCES:
        raise ValueError(f"expected {' or '.join(BALANCES)}")
    return text.lower()


def count(settings: Settings) -> int:
    return settings.parse("LAUNCH_REPLICAS", _number, 1)


def nodes_each(settings: Settings, hosts: list[str]) -> int:
    """Return how many of the nodes one replica has."""
    if len(hosts) % (copies := count(settings)):
        message = f"{len(hosts)} nodes (LAUNCH_NODES) do not divide among {copies} replicas."
        settings.findings.error(settings.where("LAUNCH_REPLICAS"), message)
        return len(hosts)
    return len(hosts) // copies


def divide_gpus(settings: Settings, key: str, request: GpuRequest, each: int) -> GpuRequest:
    """Divide the GPUs for replicas on one machine: the request keeps every name, and counts the GPUs of one replica."""
    copies = count(settings)
    if copies == 1 or not request.named:
        return request
    is_shared = request.count == each and options.read_policy(settings).gpu_share
    if request.count != each * copies and not is_shared:
        message = f"{request.count} GPUs are named, but {copies} replicas with {each} each need {each * copies}."
        settings.findings.error(settings.where(key), f"{message} Name that many, or use auto.")
    return replace(request, count=each)


def with_door(settings: Settings, arguments: Arguments, plan: Plan, has_door: bool) -> Plan:
    """Return the Plan as it is, unless its settings ask for the door.

    A name that `has_door` keeps it until LAUNCH_DOOR=0, since requests fail while a door hands its port over.
    """
    copies = count(settings)
    needs_door = copies > 1 or plan.policy.standby == ASLEEP or (plan.has_roles and _router_needs_door(settings, plan))
    if has_door and not (needs_door or settings.get("LAUNCH_DOOR")):
        settings.findings.warn("", f"{plan.name} keeps the door that it has. LAUNCH_DOOR=0 or a stop removes it.")
    if not (settings.parse("LAUNCH_DOOR", units.boolean, has_door) or needs_door):
        for key in filter(settings.get, ("LAUNCH_DOOR_WAIT", "LAUNCH_DOOR_QUEUE", "LAUNCH_DOOR_BALANCE")):
            settings.findings.warn(settings.where(key), f"{key} does nothing without the profile door.")
        return plan
    programs = tuple(_behind_door(settings, plan, program) for program in plan.programs)
    plan = replace(plan, programs=programs, door=_read_door(settings, arguments), replicas=copies)
    _check(settings, arguments, plan)
    return plan


def _router_needs_door(settings: Settings, plan: Plan) -> bool:
    """A router has no TLS, checks no key, and lets anybody add an engine that then gets the prompts."""
    is_refused = not settings.parse("LAUNCH_DOOR", units.boolean, True)
    if is_refused and (plan.tls or not ports.is_loopback(plan.host)):
        message = "A pair's router listens only on loopback, without TLS. Other clients need the door."
        settings.findings.error(settings.where("LAUNCH_DOOR"), message)
    elif is_refused and plan.has_api_key:
        message = "Without the door, a pair's router may not ask for the key."
        settings.findings.warn(settings.where("LAUNCH_DOOR"), message)
    if len(settings.get("API_KEY").split()) > 1:
        settings.findings.error(settings.where("API_KEY"), "A pair takes one key.")
    return not is_refused and (plan.tls or plan.has_api_key or not ports.is_loopback(plan.host))


def address_of(plan: Plan, node: str) -> str:
    """On the node, its own name may stand for a loopback address, so it is looked up here."""
    host = plan.link.address(node)
    with suppress(OSError, UnicodeError):
        return socket.gethostbyname(host)
    return host


def _behind_door(settings: Settings, plan: Plan, program: Program) -> Program:
    if plan.has_roles:  # They have ports of their own already.
        return program
    if not program.is_rank:
        each = max(1, program.gpus.count // count(settings))
        return replace(program, gpus=divide_gpus(settings, f"SERVICE_{program.name.upper()}_GPUS", program.gpus, each))
    host = "127.0.0.1"
    if program.node:
        host = plan.host if plan.host in ports.WILDCARDS else address_of(plan, program.node)
    return program.with_flags(
        program.flags.replacing(Option.of("host", host)).replacing(Option.of("port", "${LAUNCH_PORT}"))
    )


def _read_door(settings: Settings, arguments: Arguments) -> Door:
    def file(flag: str) -> str:
        given = arguments.given(flag)
        return str(options.locate(settings, given.entry.key, given.value)) if given and given.value else ""

    search = os.pathsep.join((os.environ.get("PATH", os.defpath), *_SBIN))
    return Door(
        command=options.locate_command(settings, "LAUNCH_DOOR_CMD", {"PATH": search}, True, "haproxy"),
        wait=settings.parse("LAUNCH_DOOR_WAIT", _wait, Door.wait),
        queue=settings.parse("LAUNCH_DOOR_QUEUE", units.positive, Door.queue),
        balance=settings.parse("LAUNCH_DOOR_BALANCE", _balance, Door.balance),
        certificate=file("ssl-certfile"),
        key_file=file("ssl-keyfile"),
        ciphers=arguments.value("ssl-ciphers"),
    )


def _check(settings: Settings, arguments: Arguments, plan: Plan) -> None:
    assert plan.door
    door, findings, where = plan.door, settings.findings, settings.where
    causes = ("LAUNCH_REPLICAS" if plan.replicas > 1 else "LAUNCH_DOOR", "LAUNCH_STANDBY", "LAUNCH_ROLES")
    asked = next(filter(None, map(where, causes)), "")
    if not shutil.which(door.command[0]):
        findings.error(
            where("LAUNCH_DOOR_CMD") or asked,
            f"The door needs HAProxy 2.6 or later, and {door.command[0]} was not found. "
            "Install it (apt install haproxy), or set LAUNCH_DOOR_CMD to its path.",
        )
    if plan.router_url:
        findings.error(asked, "Requests go to LAUNCH_ROUTER_URL, so they would pass the door by. Use one of the two.")
    if plan.container and plan.container.has_own_network:
        findings.error(where("LAUNCH_CONTAINER_ARGS"), "Behind the door an engine's port varies. Use --network host.")
    if door.certificate:
        import ssl

        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(door.certificate, door.key_file or None, "")
        except OSError as error:
            message = f"The door, on this machine, cannot use {door.certificate} and its key: {error.strerror}."
            findings.error(where("SSL_CERTFILE") or asked, message)
    if arguments.value("ssl-cert-reqs", "0") != "0":
        findings.error(where("SSL_CERT_REQS") or asked, "The door does not check clients' certificates. Use API_KEY.")
    if (refresh := arguments.given("enable-ssl-refresh")) and refresh.is_on:
        findings.warn(refresh.entry.where, "The door reads a renewed certificate at the next `launch ensure`.")
    if plan.replicas > 1 and not findings.failed:
        if len(plan.ranks) > plan.replicas and settings.get("LAUNCH_MASTER_ADDR"):
            findings.error(where("LAUNCH_MASTER_ADDR"), "Each replica has a master of its own. Remove this.")
        for claim in side_ports.contested([replica(plan, index) for index in range(plan.replicas)]):
            findings.error(where(claim.key) or asked, f"{plan.replicas} replicas cannot share {claim}")
    check_exposure(settings, plan, (replica(plan, index).host for index in range(plan.replicas)), "LAUNCH_NODES")


def check_exposure(settings: Settings, plan: Plan, hosts: Iterable[str], key: str) -> None:
    """The engines listen on `hosts`, and `key` is the setting to blame."""
    exposed = (host for host in hosts if not ports.is_loopback(host))
    if ports.is_loopback(plan.host) and not plan.has_api_key and (host := next(exposed, "")):
        message = f"HOST is loopback, but anyone who reaches {host} could use the engine there."
        settings.findings.error(settings.where(key), f"{message} Set API_KEY, or HOST=0.0.0.0 if you mean that.")


def replica(plan: Plan, index: int) -> Plan:
    """Return what one replica runs. With GPUs on auto, that does not depend on how many there are."""
    if not plan.door:
        return plan
    if plan.has_roles:
        return replace(plan, host=plan.host if ports.is_loopback(plan.host) else "127.0.0.1", port=0, tls=False)
    ranks = plan.ranks
    if (each := len(ranks) // plan.replicas) and ranks[0].node:
        ranks = ranks[index * each : (index + 1) * each]
    names = {rank.name: f"rank{number}" if number else ENGINE for number, rank in enumerate(ranks)}
    names |= {program.name: program.name for program in plan.programs if not program.is_rank}

    def share(program: Program) -> Program:
        gpus, known = program.gpus, names if program.is_rank else names | {ENGINE: ENGINE}
        if len(gpus.named) > gpus.count:
            gpus = replace(gpus, named=gpus.named[index * gpus.count : (index + 1) * gpus.count])
        after = tuple(known[name] for name in program.after if name in known)
        return replace(program, name=names[program.name], gpus=gpus, after=after)

    owners = names | {"": "", SUPERVISOR: SUPERVISOR}
    sets = tuple(text for text in plan.source.sets if not text.startswith("LAUNCH_REPLICAS="))
    return replace(
        plan,
        source=replace(plan.source, sets=sets),
        programs=tuple(share(program) for program in plan.programs if program.name in names),
        secrets=tuple(replace(s, program=owners[s.program]) for s in plan.secrets if s.program in owners),
        host=ranks[0].flags.value("host", "127.0.0.1"),
        port=0,
        replicas=1,
    )


def can_overlap(plan: Plan) -> bool:
    """Return whether a successor may start while its predecessor still serves, given GPUs for both."""
    return not side_ports.claims(replica(plan, 0))
