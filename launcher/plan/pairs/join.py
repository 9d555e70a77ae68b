"""The plain Plans of a pair's engines as one Plan, with the transfer between them and the router."""

from dataclasses import replace

from launcher.config.settings import Settings
from launcher.engines.flags import Option
from launcher.engines.pairing import DECODE, RoleAddress
from launcher.host.gpu_choice import GpuRequest
from launcher.plan import replicas
from launcher.plan.model import ENGINE, ROUTER, Plan, Program, Secret
from launcher.plan.pairs import checks, gpus, router
from launcher.plan.pairs.roles import KEY, RolePlan
from launcher.plan.placement import port_name

_TLS_FLAGS = ("ssl-certfile", "ssl-keyfile", "ssl-ca-certs", "ssl-ciphers", "enable-ssl-refresh")  # The door has these.


def joined(settings: Settings, parts: list[RolePlan]) -> Plan:
    """The result has decode's address and services."""
    plan = next(part.plan for part in parts if part.given.name == DECODE)
    addresses = list(map(_address, parts))
    checks.check_alike(settings, parts)
    replicas.check_exposure(settings, plan, (address.host for address in addresses), KEY)
    engines = list(map(_engine, parts, addresses, gpus.divided(settings, parts)))
    engines = list(gpus.in_turn_where_shared(settings, parts, engines))
    checks.check_ports(settings, plan, engines)
    front = replace(router.program(settings, plan, addresses), after=tuple(engine.name for engine in engines))
    programs: list[Program] = []
    for program in plan.programs:
        after = tuple(ROUTER if name == ENGINE else name for name in program.after)
        programs += [*engines, front] if program.is_rank else [replace(program, after=after)]
    fraction = max(part.plan.memory_fraction for part in parts)
    return replace(plan, programs=tuple(programs), secrets=_secrets(plan, parts), memory_fraction=fraction)


def _address(part: RolePlan) -> RoleAddress:
    name, node = part.given.name, part.engine.node
    host = replicas.address_of(part.plan, node) if node else "127.0.0.1"
    return RoleAddress(part.given.role, host, f"${{{port_name(name)}}}", f"${{{port_name(name, is_second=True)}}}")


def _engine(part: RolePlan, address: RoleAddress, request: GpuRequest) -> Program:
    flags = part.engine.flags.without(*_TLS_FLAGS)
    flags = flags.replacing(Option.of("host", address.host)).replacing(Option.of("port", address.port))
    flags, env = part.plan.kind.pairing.joined(flags, address)
    late = {name: value for name, value in env.items() if value == address.transfer_port}  # The user's would be shared.
    return replace(part.engine.with_flags(flags), name=part.given.name, gpus=request, env=env | part.engine.env | late)


def _secrets(plan: Plan, parts: list[RolePlan]) -> tuple[Secret, ...]:
    found = [secret for secret in plan.secrets if secret.program != ENGINE]
    found += [replace(s, program=part.given.name) for part in parts for s in part.plan.secrets if s.program == ENGINE]
    if variable := plan.kind.pairing.router_key_variable:
        keys = (secret for secret in plan.secrets if secret.variable == plan.kind.api_key_variable)
        found += [replace(secret, variable=variable, program=ROUTER) for secret in keys]
    return tuple(found)
