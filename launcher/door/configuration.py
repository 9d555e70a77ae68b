"""HAProxy's configuration: `haproxy.cfg`, filled in with numbers and addresses."""

import ipaddress
import json
import os
import resource
from dataclasses import asdict, dataclass
from pathlib import Path
from string import Template

from launcher import __version__, storage
from launcher.door.protocol import Server
from launcher.engines.pairing import ROUTER_LIVENESS
from launcher.engines.registry import CONTROL_PATHS
from launcher.plan.model import PREFIX, Door

# Read at once: an upgrade of the launcher may replace them on disk.
_TEMPLATE = Template(Path(__file__).with_name("haproxy.cfg").read_text())
_MODULES = {path.stem: path.read_text() for path in sorted(Path(__file__).with_name("lua").glob("*.lua"))}
CODE = storage.digest([__version__, _TEMPLATE.template, _MODULES])  # A door with other code is replaced.

REPLAYABLE_BYTES = 2**20  # HAProxy copies a whole buffer for every request, so a larger one slows them all.
_MOST_CLIENTS, _FILES_A_CLIENT, _SPARE_FILES = 8192, 4, 400
_MOST_THREADS = 4
_RETRY_AFTER = 5
_FINAL_502 = 599  # The outer tier sends a request again for a 502, so one that is final travels under this status.
_ERRORS = {
    "malformed": (400, "BadRequestError", "The path is malformed."),
    "keyless": (401, "AuthenticationError", "This endpoint needs the API key."),
    "blocked": (403, "PermissionDeniedError", "Development endpoints do not pass the door."),
    "lost": (502, "InternalServerError", "The engine went away before it answered."),
    "fatal": (502, "InternalServerError", "Three engines in a row died with this request. It is refused for a minute."),
    "down": (503, "ServiceUnavailableError", "No engine is serving."),
    "full": (503, "ServiceUnavailableError", "No engine is serving, and too many requests wait (LAUNCH_DOOR_QUEUE)."),
    "late": (503, "ServiceUnavailableError", "No engine came up in time (LAUNCH_DOOR_WAIT)."),
}


@dataclass(frozen=True)
class Setup:
    """All that takes a new HAProxy to change. It is never stored."""

    door: Door
    host: str
    pem: str = ""  # One PEM text holds the certificate and its key.
    key_digest: str = ""
    has_router: bool = False

    @property
    def digest(self) -> str:
        return storage.digest(asdict(self))

    @property
    def variables(self) -> dict[str, str]:
        values = {"DOOR_SETUP": self.digest, "DOOR_KEY_DIGEST": self.key_digest, "DOOR_CIPHERS": self.door.ciphers}
        values["DOOR_ROUTER_HEALTH"] = ROUTER_LIVENESS if self.has_router else ""
        values |= {"DOOR_CODE": CODE} | {f"DOOR_REFUSAL_{name}": _body(*error) for name, error in _ERRORS.items()}
        return {name: value for name, value in values.items() if value}


def script(main: str) -> str:
    """Return one of the Lua programs, with the modules that it may require."""
    modules = (f"package.preload.{name} = function()\n{text}end\n" for name, text in _MODULES.items() if name != main)
    return "".join(modules) + _MODULES[main]


def server_options(server: Server) -> str:
    return f"{ipaddress.ip_address(server.address)}:{server.port:d}" + (" ssl verify none" if server.tls else "")


def _body(status: int, kind: str, message: str) -> str:
    return json.dumps({"error": {"message": message, "type": kind, "param": None, "code": status}})


def _reply(status: int, kind: str, message: str) -> str:
    reply = f"content-type application/json string '{_body(status, kind, message)}'"
    return f"{reply} hdr Retry-After {_RETRY_AFTER}" if status == 503 else reply


def render(setup: Setup, servers: list[Server], descriptors: dict[str, int]) -> str:
    """`descriptors` are those that HAProxy inherits: its three sockets, pem, and the scripts inner and outer."""
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    clients = min(_MOST_CLIENTS, (files - _SPARE_FILES) // _FILES_A_CLIENT)
    tls = f"ssl crt /proc/self/fd/{descriptors['pem']} alpn http/1.1"
    return _TEMPLATE.substitute(
        {name: _reply(*error) for name, error in _ERRORS.items()} | descriptors,
        threads=min(_MOST_THREADS, len(os.sched_getaffinity(0))),
        clients=clients,
        most_idle=clients // 2,
        connections=2 * clients + 10,
        replayable=REPLAYABLE_BYTES,
        buffer=REPLAYABLE_BYTES + 2**14,
        final_502=_FINAL_502,
        wait=int(setup.door.wait * 1000),
        places=min(setup.door.queue, clients * 3 // 4),  # The excess must still get in, to be told.
        has_affinity=int(setup.door.balance == PREFIX),
        tls=tls + (' ciphers "$DOOR_CIPHERS"' if setup.door.ciphers else "") if setup.pem else "",
        development=CONTROL_PATHS,
        servers="\n".join(f"    server {server.name} {server_options(server)}" for server in servers),
    )
