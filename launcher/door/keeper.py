"""What keeps one door: its socket, its lease and its servers, with an HAProxy that is replaced when need be."""

import ctypes
import errno
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from launcher import storage, units
from launcher.door import history, protocol
from launcher.door.configuration import Setup
from launcher.door.haproxy import Haproxy
from launcher.door.history import Requests
from launcher.door.protocol import Server
from launcher.errors import Busy, ConfigError, LaunchError
from launcher.host import leases, ports, processes
from launcher.host.leases import Lease
from launcher.host.processes import Identity, boot_id
from launcher.plan.placement import port_obstacle
from launcher.state import holds, runs
from launcher.state.runs import Run
from launcher.state.status import State

_BRIEFLY = 2.0
_BACKLOG = 4096
_SYS_PIDFD_GETFD = 438


@dataclass
class Saved:
    """For the keeper that follows a dead one. Supervisors repeat the servers, so nothing depends on this file."""

    servers: dict[str, Server] = field(default_factory=dict)
    requests: Requests = field(default_factory=Requests)
    boot: str = field(default_factory=boot_id)
    died_at: float = 0  # HAProxy's last death.
    cut: int | None = None  # HAProxy had this many requests at the last sample.


def say(message: str) -> None:
    with suppress(OSError):
        os.write(1, f"{units.timestamp()} {message}\n".encode())


def _wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _BRIEFLY
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.002)


class Keeper:
    def __init__(self, port: int) -> None:
        self.port, self.folder = port, protocol.folder(port)
        self.setup: Setup | None = None
        self.current: Haproxy | None = None
        self.retired: list[Haproxy] = []
        self.saved = Saved()
        self._listener: socket.socket | None = None
        self._host = self._name = ""
        self._lease = Lease(protocol.lease_id(port), "", protocol.lease_id(port), ports=(port,))
        with suppress(OSError, LaunchError):
            saved = storage.load(Saved, self.folder / "door.json")
            self.saved = saved if saved.boot == boot_id() else self.saved
        with suppress(OSError):
            self.current = found = Haproxy.adopt(self.folder)
            say(f"adopted HAProxy, pid {found.process.pid}")
            self._host = found.variables.get("DOOR_HOST", "")
            self._listener = borrow(found.process, int(found.variables.get("DOOR_LISTENER", -1)))
        if not self.current and self.is_served:  # It has died together with the keeper before this one.
            self._note_death(None)

    @property
    def haproxies(self) -> list[Haproxy]:
        return [*filter(None, [self.current]), *self.retired]

    @property
    def is_served(self) -> bool:
        return any(server.is_admitted for server in self.saved.servers.values())

    @property
    def _is_refusing(self) -> bool:
        return not self.is_served and is_kept_down(self.port, self._name)

    def open(self, setup: Setup, name: str, is_revival: bool) -> None:
        """A revival changes no settings. If new ones fail, the door stays as it was."""
        if is_revival and self.setup:
            setup, name = self.setup, self._name
        if not self.current or not (is_revival or self.current.variables.get("DOOR_SETUP") == setup.digest):
            self._start(setup)
        self.setup, self._name = setup, name
        self._keep_lease()

    def _start(self, setup: Setup) -> None:
        old, listener = self.current, self._listener
        if old and not listener:  # HAProxy was adopted without its socket, so the port is closed for a moment.
            ports.is_free(setup.host, self.port)  # This raises for an address that is not this machine's.
            self._retire(old)
            _wait_until(lambda: ports.is_free(setup.host, self.port))
        if not listener:
            listener = self._listener = self._take_port(setup.host)
            self._host = setup.host
        elif setup.host != self._host:
            listener = listen_on(setup.host, self.port, beside=listener)
        self.saved.servers = {name: server for name, server in self.saved.servers.items() if server.is_admitted}
        started = Haproxy.start(self.folder, setup, listener, list(self.saved.servers.values()), self._is_refusing)
        say(f"started HAProxy, pid {started.process.pid}")
        if self.current:
            self._retire(self.current)
        self.current, self._listener, self._host = started, listener, setup.host

    def _retire(self, old: Haproxy) -> None:
        old.retire()
        self.retired.append(old)
        self.current = None

    def _take_port(self, host: str) -> socket.socket:
        with leases.locked():
            held = [lease for lease in leases.live() if lease.id != self._lease.id and not lease.is_reservation]
            _wait_until(lambda: ports.is_free(host, self.port) or not self._host)  # A killed HAProxy's last moments.
            if obstacle := port_obstacle(host, self.port, held):
                raise Busy(obstacle)
            return listen_on(host, self.port)

    def _keep_lease(self) -> None:
        old = self._lease
        self._lease = replace(old, name=self._name, holders=(Identity.own(), *(one.process for one in self.haproxies)))
        if self._lease != old or not leases.exists(old.id):
            with suppress(OSError):
                leases.write(self._lease)

    def _on_each(self, action: Callable[[Haproxy], int | None]) -> int:
        """Return the sum of the results. An HAProxy that does not answer is given up."""
        total = 0
        for haproxy in self.haproxies:
            try:
                total += action(haproxy) or 0
            except OSError as error:
                say(f"lost HAProxy, pid {haproxy.process.pid}: {error}")
                if haproxy is self.current:  # A retired one exits by itself.
                    self._note_death(haproxy.in_flight)
                haproxy.kill()
                self._forget(haproxy)
        return total

    def _note_death(self, cut: int | None) -> None:
        self.saved.died_at, self.saved.cut = time.time(), cut
        self._count(Requests(failed=cut or 0))

    def _count(self, requests: Requests) -> None:
        self.saved.requests += requests
        history.add(self.port, requests)
        self._save()

    def _forget(self, haproxy: Haproxy) -> None:
        if haproxy is self.current:
            self.current = None
        else:
            self.retired.remove(haproxy)

    def _save(self) -> None:
        with suppress(OSError):
            storage.write_json(self.folder / "door.json", self.saved, durable=False)

    def steer(self, server: Server, force: bool = False) -> None:
        known = self.saved.servers.get(server.name)
        if server.is_admitted != bool(known and known.is_admitted):
            say(f"{'admitted' if server.is_admitted else 'withdrew'} {server.run_id}, port {server.port}")
        if force or known != server:
            self.saved.servers[server.name] = server
            self._on_each(lambda haproxy: haproxy.steer(server))
            self.refuse()
            self._save()

    def refuse(self) -> None:
        refusing = self._is_refusing
        self._on_each(lambda haproxy: haproxy.refuse(refusing))

    def requests_at(self, server: Server) -> int:
        return self._on_each(lambda haproxy: haproxy.requests_at(server))

    def require_reach(self, server: Server) -> None:
        """Fail if the door cannot reach the engine, or its run would say `ready` while requests wait."""
        down_for = self._on_each(lambda haproxy: haproxy.seconds_out_of_reach(server) if haproxy is self.current else 0)
        if down_for > _BRIEFLY:
            raise Busy(f"The door gets no good /health from {server.address}:{server.port}, and sends it no requests.")

    def sample(self) -> int:
        """Returns how many requests wait."""

        def take(haproxy: Haproxy) -> int:
            if requests := haproxy.sample():
                self._count(requests)
            return haproxy.waiting

        return self._on_each(take)

    def repair(self) -> None:
        """Raises LaunchError while HAProxy cannot be brought back."""
        self.sample()
        for old in list(self.retired):
            with suppress(OSError):
                if not old.connections():
                    old.link.close()
                    self._forget(old)
        for server in list(self.saved.servers.values()):
            if server.is_admitted and server.process and not server.process.alive:  # Its supervisor may be dead too.
                self.steer(replace(server, is_admitted=False))
        if self.setup and not (self.current and (self.folder / "inner.sock").exists()):
            self._start(self.setup)
        if self.setup:
            self._keep_lease()
            self.refuse()
        history.cap(self.port)

    def close(self) -> None:
        """Tell those who wait, and let the last bytes of replies get out."""
        self._on_each(lambda haproxy: haproxy.refuse(True))
        _wait_until(lambda: not self._on_each(Haproxy.requests))
        self.sample()
        for haproxy in self.haproxies:
            haproxy.kill()
        if self.setup:
            say("closed")


def is_kept_down(port: int, name: str) -> bool:
    """Holds are read here, since they lapse with no command. A start by hand goes ahead in spite of one."""
    is_barred = (protocol.folder(port) / protocol.REFUSING).exists() or holds.covering(name) is not None
    return is_barred and not any(_is_coming_up(run, port) for run in runs.unfinished())


def _is_coming_up(run: Run, port: int) -> bool:
    with suppress(LaunchError, OSError):
        status = run.read_status()
        is_at_work = not status.waiting and bool(status.supervisor and status.supervisor.alive)
        return status.state in (State.STARTING, State.RESTARTING) and is_at_work and run.read_record().door_port == port
    return False


def listen_on(host: str, port: int, beside: socket.socket | None = None) -> socket.socket:
    """`beside` is our own socket on this port, for another address. The two share the port only for this call."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    sharers = (listener, beside) if beside else ()
    try:
        for sharer in sharers:
            sharer.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        listener.bind((host, port))
        listener.listen(_BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise Busy(ports.in_use(port)) from None
        raise ConfigError(f"Cannot listen on {host}:{port}: {error.strerror}. Check HOST and PORT.") from None
    finally:
        for sharer in sharers:
            sharer.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 0)
    return listener


def borrow(owner: Identity, descriptor: int) -> socket.socket | None:
    """Return a copy of another process's socket. Many systems allow that only to root."""
    if (handle := processes.exit_descriptor(owner)) is None:
        return None
    copy = ctypes.CDLL(None).syscall(_SYS_PIDFD_GETFD, handle, descriptor, 0)
    os.close(handle)
    return socket.socket(fileno=copy) if copy >= 0 else None
