"""The way that a request takes: to the engine, or through a router to the engines of prefill and decode.

A pair comes from LAUNCH_ROLES, or is written by hand as services with LAUNCH_ROUTER_URL.
"""

from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit

from launcher.config.expansion import fill
from launcher.config.secrets import CONTROL_KEY
from launcher.engines.flags import Flags
from launcher.engines.pairing import DECODE
from launcher.host import ports
from launcher.plan.model import ENGINE, Plan, Program
from launcher.plan.placement import Placement

if TYPE_CHECKING:
    from launcher.engines.client import EngineClient


class RoleEngine(NamedTuple):
    """An engine behind a router."""

    role: str
    host: str
    port: str  # This may be a name that is filled in at the start.
    flags: Flags

    def port_at(self, placement: Placement) -> int:
        return int(fill(self.port, placement.addresses()))

    def url_at(self, placement: Placement) -> str:
        return ports.url(self.host, self.port_at(placement), self.flags.has("ssl-certfile"))


def behind_router(plan: Plan) -> dict[str, RoleEngine]:
    """Return the engines by name, with the one that stands for them all first."""
    if plan.has_roles and plan.server:
        return {r.name: RoleEngine(r.role, r.flags.value("host"), r.flags.value("port"), r.flags) for r in plan.ranks}
    if not (plan.router_url and plan.server in plan.local):
        return {}
    role_of, flags = plan.kind.pairing.role_of, plan.ranks[0].flags
    found = {ENGINE: RoleEngine(role_of(flags) or DECODE, plan.host, "${LAUNCH_PORT}", flags)}
    for service in (program for program in plan.programs if not program.is_rank):
        flags = Flags.parse(service.argv)
        port = flags.value("port", str(plan.kind.default_port))
        if (role := role_of(flags)) and (port.isdigit() or port == "${LAUNCH_SPARE_PORT}"):
            host = plan.link.address(service.node) if service.node else flags.value("host", "127.0.0.1")
            found[service.name] = RoleEngine(role, host, port, flags)
    return found if len(found) > 1 else {}


def entrance(plan: Plan) -> Program | None:
    """Return the program that clients' requests come to first. It is drained, and is the first to be stopped."""
    if plan.router_url and behind_router(plan):
        port = str(urlsplit(plan.router_url).port)
        services = (program for program in plan.local if not program.is_rank)
        return next((service for service in services if Flags.parse(service.argv).value("port") == port), plan.server)
    return plan.server


def client(plan: Plan, placement: Placement, secrets: dict[str, str]) -> "EngineClient":
    from launcher.engines.client import EngineClient

    url, key = plan.url(plan.host, placement.port), plan.api_key(secrets)
    if not (role_engines := behind_router(plan)):
        own = ports.url(plan.host, placement.port, plan.tls)
        return EngineClient(plan.kind, url, own, plan.served_name, key, secrets.get(CONTROL_KEY, ""))
    from launcher.engines.pair_client import PairClient

    members = {}
    for name, role_engine in role_engines.items():
        own = role_engine.url_at(placement)
        members[name] = EngineClient(plan.kind, own, own, plan.served_name, key)
        members[name].kind = plan.kind.pairing.probe(role_engine.flags)
    roles = {name: role_engine.role for name, role_engine in role_engines.items()}
    return PairClient(plan.kind, url, members, roles, plan.served_name, key)
