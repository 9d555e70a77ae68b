"""HAProxy's configuration: `haproxy.cfg`, filled in with numbers and addresses."""

import ipaddress
import json
import os
import resource
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from string import Template

from launcher import storage
from launcher.door.protocol import Server
from launcher.engines.registry import CONTROL_PATHS
from launcher.plan.model import Door

# Read at once: an upgrade of the launcher may replace them on disk.
_TEMPLATE = Template(Path(__file__).with_name("haproxy.cfg").read_text())
SCRIPT = Path(__file__).with_name("hold.lua").read_text()

REPLAYABLE_BYTES = 2**20  # HAProxy copies a whole buffer for every request, so a larger one slows them all.
_MOST_CLIENTS, _FILES_A_CLIENT, _SPARE_FILES = 8192, 4, 400
_MOST_THREADS = 4
_RETRY_AFTER = 5
_ERRORS = {
    "malformed": (400, "BadRequestError", "The path is malformed."),
    "keyless": (401, "AuthenticationError", "This endpoint needs the API key."),
    "blocked": (403, "PermissionDeniedError", "Development endpoints do not pass the door."),
    "lost": (502, "InternalServerError", "The engine went away before it answered."),
    "down": (503, "ServiceUnavailableError", "No engine is serving."),
}


@dataclass(frozen=True)
class Setup:
    """All that takes a new HAProxy to change. It is never stored."""

    door: Door
    host: str
    pem: str = ""  # One PEM text holds the certificate and its key.
    key_digest: str = ""

    @property
    def digest(self) -> str:
        return storage.digest(asdict(self))

    @property
    def variables(self) -> dict[str, str]:
        values = {"DOOR_SETUP": self.digest, "DOOR_KEY_DIGEST": self.key_digest, "DOOR_CIPHERS": self.door.ciphers}
        return {name: value for name, value in values.items() if value}


def server_options(server: Server, backend: str) -> str:
    words = f"{ipaddress.ip_address(server.address)}:{server.port:d}" + (" ssl verify none" if server.tls else "")
    if backend == "engines":
        # Whoever sees an engine die takes it out before its request is sent again. Its /health brings it back.
        words += " check inter 24h fastinter 50ms downinter 50ms rise 1 fall 1"
        words += " observe layer7 error-limit 1 on-error mark-down"
        if server.tls:
            words += " check-ssl"
    return words


def _reply(status: int, kind: str, message: str) -> str:
    body = json.dumps({"error": {"message": message, "type": kind, "param": None, "code": status}})
    reply = f"content-type application/json string '{body}'"
    return f"{reply} hdr Retry-After {_RETRY_AFTER}" if status == 503 else reply


def _server_lines(servers: Iterable[Server], backend: str) -> str:
    return "\n".join(
        f"    server {server.name} {server_options(server, backend)}{'' if server.is_admitted else ' disabled'}"
        for server in servers
    )


def render(setup: Setup, servers: list[Server], refusing: bool, descriptors: dict[str, int]) -> str:
    """`descriptors` are those that HAProxy inherits: listener, admin, script and pem."""
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    clients = min(_MOST_CLIENTS, (files - _SPARE_FILES) // _FILES_A_CLIENT)
    tls = f"ssl crt /proc/self/fd/{descriptors['pem']} alpn http/1.1"
    return _TEMPLATE.substitute(
        {name: _reply(*error) for name, error in _ERRORS.items()},
        threads=min(_MOST_THREADS, len(os.sched_getaffinity(0))),
        clients=clients,
        connections=2 * clients + 10,
        buffer=REPLAYABLE_BYTES + 2**14,
        wait=int(setup.door.wait * 1000),
        places=min(setup.door.queue, clients * 3 // 4),  # The excess must still get in, to be told.
        refusing=int(refusing),
        listener=descriptors["listener"],
        admin=descriptors["admin"],
        script=f"/proc/self/fd/{descriptors['script']}",
        tls=tls + (' ciphers "$DOOR_CIPHERS"' if setup.door.ciphers else "") if setup.pem else "",
        development=CONTROL_PATHS,
        engines=_server_lines(servers, "engines"),
        probes=_server_lines(servers, "probes"),
    )
