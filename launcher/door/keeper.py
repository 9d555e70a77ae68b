"""What keeps one door: its socket, its lease and its servers, with an HAProxy that is replaced when need be."""

import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from launcher import storage, units
from launcher.door import history, protocol
from launcher.door.configuration import CODE, Setup
from launcher.door.haproxy import Haproxy
from launcher.door.history import Requests
from launcher.door.listener import InnerSocket, borrow, listen_on
from launcher.door.outliers import GARBAGE, SOUND, Outliers, Verdict
from launcher.door.protocol import Server, Standing
from launcher.errors import Busy, LaunchError
from launcher.host import leases, ports
from launcher.host.leases import Lease
from launcher.host.processes import Identity, boot_id
from launcher.plan.placement import port_obstacle
from launcher.state import holds, runs
from launcher.state.runs import Run
from launcher.state.status import State

_BRIEFLY = 2.0
_JUDGING_PAUSE = 0.25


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
        self._inner = InnerSocket(self.folder)
        self._host = self._name = ""
        self._outliers, self._verdicts, self._judged_at = Outliers(), dict[str, Verdict](), 0.0
        self._limit_reached, self._had_room_at = 0, time.monotonic()
        self._lease = Lease(protocol.lease_id(port), "", protocol.lease_id(port), ports=(port,))
        with suppress(OSError, LaunchError):
            saved = storage.load(Saved, self.folder / "door.json")
            self.saved = saved if saved.boot == boot_id() else self.saved
        with suppress(OSError):
            self.current = found = Haproxy.adopt(self.folder)
            say(f"adopted HAProxy, pid {found.process.pid}")
            self._host = found.variables.get("DOOR_HOST", "")
            self._listener = borrow(found.process, int(found.variables.get("DOOR_LISTENER", -1)))
        if not self.current and self.admitted:  # It has died together with the keeper before this one.
            self._note_death(None)

    @property
    def haproxies(self) -> list[Haproxy]:
        return [*filter(None, [self.current]), *self.retired]

    @property
    def admitted(self) -> list[Server]:
        return [server for server in self.saved.servers.values() if server.is_admitted]

    @property
    def _is_refusing(self) -> bool:
        return not self.admitted and is_kept_down(self.port, self._name)

    def open(self, setup: Setup, name: str, is_revival: bool) -> None:
        """A revival changes no settings. If new ones fail, the door stays as it was."""
        if is_revival and self.setup:
            setup, name = self.setup, self._name
        running = self.current.variables if self.current else {}
        if running.get("DOOR_CODE") != CODE or not (is_revival or running.get("DOOR_SETUP") == setup.digest):
            self._start(setup)
        self.setup, self._name = setup, name
        self.refuse()
        self._keep_lease()

    def _start(self, setup: Setup) -> None:
        self._on_current(Haproxy.hand_over)
        old, listener, inner = self.current, self._listener, self._inner.prepare()
        # An HAProxy that serves on keeps its inner socket for now, since the new one may fail to start.
        if not (old and listener and self._inner.path.exists()):
            self._inner.publish()
        if old and not listener:  # HAProxy was adopted without its socket, so the port is closed for a moment.
            ports.is_free(setup.host, self.port)  # This raises for an address that is not this machine's.
            self._retire(old)
            _wait_until(lambda: ports.is_free(setup.host, self.port))
        if not listener:
            listener = self._listener = self._take_port(setup.host)
            self._host = setup.host
        elif setup.host != self._host:
            listener = listen_on(setup.host, self.port, beside=listener)
        self.saved.servers = {server.name: server for server in self.admitted}
        started = Haproxy.start(self.folder, setup, listener, inner, self.admitted)
        self._inner.publish()
        say(f"started HAProxy, pid {started.process.pid}")
        if self.current:
            self._retire(self.current)
        self.current, self._listener, self._host = started, listener, setup.host
        for server in self.admitted:
            self._tell_of(server)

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

    def _on_current(self, action: Callable[[Haproxy], int | None]) -> int:
        return self._on_each(lambda haproxy: action(haproxy) if haproxy is self.current else 0)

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
            self._judge()
            self._tell_of(server)
            self.refuse()
            self._save()

    def _tell_of(self, server: Server) -> None:
        self._on_each(lambda haproxy: haproxy.steer(server, self._verdicts.get(server.name, Verdict()).rank))

    def _judge(self) -> None:
        self._judged_at, before = time.monotonic(), self._verdicts
        self._verdicts = self._outliers.judge(self._judged_at, self.admitted)
        for server in self.admitted:
            if (verdict := self._verdicts[server.name]) != before.get(server.name):
                self._tell_of(server)
            if verdict != before.get(server.name, Verdict()):
                say(f"{'no longer avoids' if verdict.rank == SOUND else 'avoids'} {server.run_id}, port {server.port}")

    def cut(self, server: Server) -> None:
        self._on_each(lambda haproxy: haproxy.cut(server))

    def refuse(self) -> None:
        refusing = self._is_refusing
        self._on_each(lambda haproxy: haproxy.refuse(refusing))

    def standing(self, server: Server) -> Standing:
        """Fail if the door cannot reach an admitted engine, or its run would say `ready` while requests wait."""
        if server.is_admitted and self.current and self.current.seconds_out_of_reach(server) > _BRIEFLY:
            raise Busy(f"The door gets no good /health from {server.address}:{server.port}, and sends it no requests.")
        siblings = [other for other in self.admitted if other.run_id != server.run_id]
        return Standing(
            in_flight=0 if server.is_admitted else self._on_each(lambda haproxy: haproxy.requests_at(server)),
            has_sibling=bool(siblings),
            has_sound_sibling=any(self._verdicts.get(other.name, Verdict()).rank != GARBAGE for other in siblings),
            trouble=self._shortage() or self._verdicts.get(server.name, Verdict()).reason,
        )

    def _shortage(self) -> str:
        if not self._limit_reached or time.monotonic() - self._had_room_at < _BRIEFLY:
            return ""
        return f"its door is full, so new clients wait: all {self._limit_reached} connections are in use"

    def shares(self) -> dict[str, float]:
        return self._outliers.shares(time.monotonic(), self.admitted)

    def sample(self) -> int:
        """Returns how many requests wait."""

        def take(haproxy: Haproxy) -> int:
            requests, counts = haproxy.sample()
            if requests:
                self._count(requests)
            for name, (served, errors) in counts.items():
                self._outliers.count(time.monotonic(), name, served, errors)
            return haproxy.waiting

        waiting = self._on_each(take)
        if time.monotonic() - self._judged_at > _JUDGING_PAUSE:
            self._judge()
        return waiting

    def repair(self) -> None:
        """Raises LaunchError while HAProxy cannot be brought back."""
        self.sample()
        self._limit_reached = self._on_current(Haproxy.limit_reached)
        if not self._limit_reached:
            self._had_room_at = time.monotonic()
        for old in list(self.retired):
            with suppress(OSError):
                if not old.connections():
                    old.link.close()
                    self._forget(old)
        for server in self.admitted:
            if server.process and not server.process.alive:  # Its supervisor may be dead too.
                self.steer(replace(server, is_admitted=False))
        if self.setup and not (self.current and self._inner.path.exists()):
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
        if self._listener:
            self._listener.close()
        _wait_until(lambda: not any(haproxy.process.alive for haproxy in self.haproxies))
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
