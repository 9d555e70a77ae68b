"""When the door sends requests to this run's engine. Without a door, none of this does anything."""

import asyncio
import socket
import time
from contextlib import suppress
from dataclasses import asdict, replace
from urllib.parse import urlsplit

from launcher import units
from launcher.door import control, history
from launcher.door.protocol import Server
from launcher.errors import LaunchError
from launcher.host import ports
from launcher.plan.model import ENGINE
from launcher.state.status import State, Status
from launcher.supervise.context import Context
from launcher.supervise.process import lifetime
from launcher.supervise.programs.child import Failure

_REPEAT = 0.5  # Saying the same again finds a keeper that has died, and tells a new one.
_POLL = 0.02
_HURRIED = 2.0  # A keeper that is stuck must not hold up a restart.
_NOTICED_WITHIN = 0.5  # The door sees an engine die before its supervisor does.


def is_fit(status: Status) -> bool:
    engine = status.process(ENGINE)
    return bool(engine and engine.state == "ready") and (status.health or {}).get("serving") is not False


class Admission:
    def __init__(self, context: Context) -> None:
        self._context, record = context, context.record
        self._port = record.door_port
        self._has_passed = self._status.is_serving  # A run that serves has passed its start gates.
        self._since = time.time() - (units.age(record.started_at) if self._status.state is State.STARTING else 0)
        self._server: Server | None = None
        self._told: Server | None = None
        self._changed, self._turn = asyncio.Event(), asyncio.Lock()

    @property
    def _status(self) -> Status:
        return self._context.current

    async def keep(self) -> None:
        """Keep the door informed for the supervisor's whole life."""
        if not self._port:
            return
        self._context.followers.append(self._changed.set)
        while True:
            self._changed.clear()
            is_heard = True
            if self._status.state is not State.STOPPING and not self._status.has_ended:
                with suppress(OSError):  # A node's name may be impossible to look up just now.
                    is_heard = await self._tell() is not None
            with suppress(TimeoutError):
                async with asyncio.timeout(_REPEAT if is_heard else _POLL * 2):
                    await self._changed.wait()

    async def admit(self) -> None:
        """Admit the engine at the end of a start. A door that is not open yet is told as soon as it is."""
        if not self._port:
            return
        context, address = self._context, urlsplit(self._context.placement.url)
        if not await lifetime.in_thread(ports.accepts, address.hostname or "", context.placement.port):
            raise Failure(f"the door cannot reach the engine at {address.netloc}; check HOST and the node's firewall")
        if not is_fit(self._status):
            context.update(health=None)  # The last engine's.
        self._has_passed, self._server = True, None
        await self._tell()
        requests = asdict(await lifetime.in_thread(history.between, self._port, self._since))
        context.note("requests at the door", **requests)
        context.update(requests=requests)

    async def withdraw(self, drain: bool) -> None:
        """With `drain`, returns when the last request has ended, or LAUNCH_DRAIN_TIMEOUT has."""
        if not self._port:
            return
        if self._has_passed:
            self._has_passed, self._since = False, time.time() - _NOTICED_WITHIN
        context, deadline = self._context, time.monotonic() + self._context.policy.drain_timeout
        with suppress(OSError):  # A time-out is an OSError too.
            while (left := await asyncio.wait_for(self._tell(), None if drain else _HURRIED)) and drain:
                if time.monotonic() > deadline:
                    context.note("drain timed out", requests=left)
                    break
                context.update(phase=f"draining ({left} requests)")
                await asyncio.sleep(_POLL)

    async def _tell(self) -> int | None:
        """Return the requests that a withdrawn engine still has. None while there is no door."""
        return await asyncio.shield(self._tell_in_turn())  # A cancelled call must not be overtaken by the next.

    async def _tell_in_turn(self) -> int | None:
        async with self._turn:
            self._server = known = self._server or await lifetime.in_thread(self._locate)
            engine = self._status.process(ENGINE)
            is_admitted = self._has_passed and is_fit(self._status)
            server = replace(
                known, is_admitted=is_admitted, process=engine.identity if engine and is_admitted else None
            )
            try:
                left = await lifetime.in_thread(self._steer, server)
            except LaunchError as error:
                self._context.warn("door", str(error))
                return 0
            if left is not None:
                self._context.warn("door", "")
                if is_admitted != bool(self._told and self._told.is_admitted):
                    self._context.note("admitted by the door" if is_admitted else "withdrawn from the door")
                self._told = server
            return left

    def _locate(self) -> Server:
        context = self._context
        address = socket.getaddrinfo(urlsplit(context.placement.url).hostname, None)[0][4][0]
        return Server(context.run.id, str(address), context.placement.port, context.plan.tls)

    def _steer(self, server: Server) -> int | None:
        context, force = self._context, server != self._told
        if (left := control.steer(self._port, server, force)) is None:
            control.revive(context.run.setup, self._port, context.secret_values)
            return control.steer(self._port, server, force)
        return left
