"""One HAProxy process, and its runtime socket."""

import csv
import json
import os
import signal
import socket
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from launcher import storage
from launcher.door import configuration, history
from launcher.door.configuration import Setup
from launcher.door.history import Requests
from launcher.door.outliers import Counts
from launcher.door.protocol import Server
from launcher.errors import ConfigError
from launcher.host import processes, unix_sockets
from launcher.host.processes import Identity

_PATIENCE = 10  # An HAProxy that is silent for this long is frozen.
_PROMPT = b"\n> "
_SILENT_SECONDS = 3600
_FRONTEND, _BACKEND, _SERVERS = 1, 2, 4  # `show stat` numbers its kinds of rows so.
_ADMIN = "admin.sock"
# Without these, glibc frees the large buffers after each burst, and the next pays for the page faults.
_REUSE_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**24), "MALLOC_TRIM_THRESHOLD_": str(2**29), "MALLOC_ARENA_MAX": "1"}
# From 3.3 on the buffers are aligned. glibc cannot reuse those, and would grow by a buffer for most requests.
_MAP_BUFFERS = {"MALLOC_MMAP_THRESHOLD_": str(configuration.REPLAYABLE_BYTES)}


class Sample(NamedTuple):
    """What has happened since the last one."""

    requests: Requests
    counts: dict[str, Counts]  # The keys are the names of the admitted engines.


class Haproxy:
    """Every method raises OSError once the process is dead or frozen.

    The connection stays open: it is the only way to a process that has handed over and finishes its requests.
    """

    def __init__(self, link: socket.socket) -> None:
        self.link = link
        self._ask("prompt")
        self.process = Identity.of(int(self._info()["Pid"]))
        self.variables = processes.environment(self.process.pid)
        self.waiting = self.in_flight = 0
        self._down_for: dict[str, float] = {}

    @classmethod
    def adopt(cls, folder: Path) -> "Haproxy":
        return cls(unix_sockets.connect_to(folder / _ADMIN, _PATIENCE))

    @classmethod
    def start(
        cls, folder: Path, setup: Setup, listener: socket.socket, inner: socket.socket, servers: list[Server]
    ) -> "Haproxy":
        """It holds all requests until it is steered.

        Its files are in memory, so that no key is stored, and it comes back also on a full disk.
        """
        draft = folder / f".{_ADMIN}"
        with ExitStack() as stack:

            def in_memory(text: str) -> int:
                file = stack.enter_context(open(os.memfd_create("door"), "w"))
                print(text, file=file, flush=True)
                return file.fileno()

            admin = stack.enter_context(unix_sockets.listen_at(draft))
            link = unix_sockets.connect_to(draft, _PATIENCE)
            inherited = {"listener": listener.fileno(), "inner_listener": inner.fileno(), "admin": admin.fileno()}
            inherited |= {tier: in_memory(configuration.script(tier)) for tier in ("inner", "outer")}
            inherited["pem"] = in_memory(setup.pem)
            text = configuration.render(setup, servers, inherited)
            inherited["text"] = in_memory(text)
            env = os.environ | _REUSE_MEMORY | setup.variables
            env |= {"DOOR_LISTENER": str(listener.fileno()), "DOOR_HOST": setup.host}
            try:
                if _is_at_least(setup.door.command, "3.3"):
                    env |= _MAP_BUFFERS
                child = subprocess.Popen(
                    [*setup.door.command, "-db", "-f", f"/proc/self/fd/{inherited['text']}"],
                    env=env, cwd=folder, stdin=subprocess.DEVNULL, pass_fds=list(inherited.values()),
                    start_new_session=True,
                )  # fmt: skip
            except OSError as error:
                raise ConfigError(
                    f"{setup.door.command[0]} cannot be run: {error.strerror}. Install HAProxy."
                ) from None
        try:
            started = cls(link)
        except OSError:
            child.kill()
            child.wait()
            raise ConfigError(_why_not(setup, listener.getsockname()[1])) from None
        # The kernel keeps a connection that has sent nothing, so it takes none of HAProxy's. HAProxy resets this.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, _SILENT_SECONDS)
        draft.replace(folder / _ADMIN)
        with suppress(OSError):  # The copy is only for people to read.
            storage.write_text(folder / "haproxy.cfg", text, durable=False)
        return started

    def _ask(self, command: str) -> str:
        self.link.sendall(command.encode() + b"\n")
        reply = b""
        while not reply.endswith(_PROMPT):
            if not (chunk := self.link.recv(2**16)):
                raise ConnectionError("HAProxy has gone")
            reply += chunk
        return reply.removesuffix(_PROMPT).decode(errors="replace").strip()

    def _info(self) -> dict[str, str]:
        return {name: value for name, _, value in (line.partition(": ") for line in self._ask("show info").split("\n"))}

    def _rows(self, proxy: str, kind: int) -> list[dict[str, str]]:
        return list(csv.DictReader(self._ask(f"show stat {proxy} {kind} -1").splitlines()))

    def sample(self) -> Sample:
        outer = self._rows("replay", _BACKEND)[0]
        self.in_flight, failed = int(outer["scur"]), int(outer["hrsp_5xx"]) + int(outer["srv_abrt"])
        try:
            figures = json.loads(self._ask(f"door sample {failed}"))
        except ValueError:  # It was started by another version, and is about to be replaced.
            return Sample(Requests(), {})
        self.waiting, engines = figures["waiting"], figures["engines"]
        self._down_for = {name: down_for for name, (_, _, down_for) in engines.items()}
        return Sample(storage.decode(Requests, figures), {name: Counts(*row[:2]) for name, row in engines.items()})

    def connections(self) -> int:
        return int(self._info()["CurrConns"])

    def requests(self) -> int:
        return int(self._rows("replay", _BACKEND)[0]["scur"])

    def limit_reached(self) -> int:
        """Return the most connections that it takes, if it has that many."""
        row = self._rows("door", _FRONTEND)[0]
        return int(row["slim"]) if int(row["scur"]) >= int(row["slim"]) else 0

    def _row(self, server: Server) -> dict[str, str]:
        return next((row for row in self._rows("engines", _SERVERS) if row["svname"] == server.name), {})

    def requests_at(self, server: Server) -> int:
        return int(self._row(server).get("scur", 0))

    def seconds_out_of_reach(self, server: Server) -> float:
        """This is as of the last sample."""
        return self._down_for.get(server.name, 0)

    def steer(self, server: Server, rank: int) -> None:
        """Admit or withdraw an engine. Its requests in flight go on."""
        is_new = not self._row(server)
        if not server.is_admitted:
            self._ask(f"door withdraw {server.name}")
        for backend in ("engines", "probes"):
            if is_new:
                self._ask(f"add server {backend}/{server.name} {configuration.server_options(server)}")
            self._ask(f"set server {backend}/{server.name} state {'ready' if server.is_admitted else 'maint'}")
        if server.is_admitted:
            self._ask(f"door admit {server.name} {server.address} {server.port} {server.tls:d} {rank}")

    def cut(self, server: Server) -> None:
        """End an engine's requests. Those whose reply has not begun are sent again."""
        self._ask(f"shutdown sessions server engines/{server.name}")

    def refuse(self, refusing: bool) -> None:
        self._ask(f"door refuse {refusing:d}")

    def hand_over(self) -> None:
        """Leave the next process a file that says where the conversations are."""
        self._ask("door hand-over")

    def retire(self) -> None:
        """It accepts no more connections, and exits after its last."""
        self.process.signal(signal.SIGUSR1)

    def kill(self) -> None:
        self.process.signal(signal.SIGKILL)
        self.link.close()


def _is_at_least(command: tuple[str, ...], version: str) -> bool:
    question = [*command, "-cc", f"version_atleast({version})"]
    with suppress(subprocess.TimeoutExpired):
        return not subprocess.run(question, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE).returncode
    return False


def _why_not(setup: Setup, port: int) -> str:
    log, lines = history.log_path(port), []
    with suppress(OSError):
        lines = log.read_text(errors="replace").rpartition("[NOTICE]")[2].splitlines()
    alert = next((line.partition(" : ")[2] for line in lines if line.startswith("[ALERT]")), "it gave no answer")
    return f"{setup.door.command[0]} did not start: {alert}. The door needs HAProxy 2.6 or later, with Lua. See {log}."
