"""When the door sends requests to this run's engine. Without a door, none of this does anything."""

import asyncio
import socket
import time
from contextlib import suppress
from dataclasses import asdict, replace
from urllib.parse import urlsplit

from launcher import units
from launcher.door import control, history
from launcher.door.protocol import Server, Standing
from launcher.errors import LaunchError
from launcher.host import ports
from launcher.state.runs import names_in
from launcher.state.status import Cause, State, Status
from launcher.supervise.context import Context
from launcher.supervise.process import lifetime
from launcher.supervise.programs import drain as draining
from launcher.supervise.programs.child import Failure
from launcher.verify import results

_REPEAT = 0.5  # Saying the same again finds a keeper that has died, and tells a new one.
_POLL = 0.02
_HURRIED = 2.0  # A keeper that is stuck must not hold up a restart.
_NOTICED_WITHIN = 0.5  # The door sees an engine die before its supervisor does.


def is_fit(status: Status) -> bool:
    engine = status.server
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
            context.update(health=None)  # That was the last engine's health.
        self._has_passed, self._server = True, None
        await self._tell()
        await self._count_requests()
        context.note("requests at the door", **(self._status.requests or {}))
        if context.record.overlaps and not context.current.ready_at:
            context.background(self._count_while_predecessors_drain())

    async def _count_requests(self) -> None:
        self._context.update(requests=asdict(await lifetime.in_thread(history.between, self._port, self._since)))

    async def _count_while_predecessors_drain(self) -> None:
        """What their end costs belongs to this start."""
        context, before, has_predecessor = self._context, self._status.requests, True
        failed = context.standing.failed
        while has_predecessor and self._has_passed:
            await asyncio.sleep(_REPEAT / 2)
            has_predecessor = bool(set(context.record.overlaps) & {*await lifetime.in_thread(names_in, "live")})
            if (standing := await self._tell()) and standing.failed != failed:
                failed = standing.failed
                await self._count_requests()
        if self._has_passed and self._status.requests != before:
            context.note("requests at the door", **(self._status.requests or {}))

    async def withdraw(self, drain: bool) -> None:
        """Return when the engine has no more requests. Those that it may not finish are cut, or sent again."""
        if not self._port:
            return
        if self._has_passed:
            self._has_passed, self._since = False, time.time() - _NOTICED_WITHIN
        with suppress(OSError):  # A time-out is an OSError too.
            why = await self._drain() if drain else draining.HURRIED
            standing = await asyncio.wait_for(self._tell(cuts=True), _HURRIED) if why else None
            if standing and self._status.cause is Cause.ASKED:
                draining.record_cut(self._context, standing.in_flight, why)

    async def _drain(self) -> str:
        """Return why it was given up, if it was."""
        drain = draining.Drain(self._context)
        watching = self._context.background(drain.read_forever())
        try:
            while (standing := await self._tell()) and standing.in_flight:
                if why := drain.reason_to_end(standing.in_flight, standing.has_sibling):
                    self._context.note("drain timed out", why=why)
                    return why
                await asyncio.sleep(_POLL if drain.seconds < _REPEAT else _REPEAT / 2)
        finally:
            await lifetime.cancel(watching)
        return ""

    async def _tell(self, cuts: bool = False) -> Standing | None:
        """Return None while there is no door."""
        return await asyncio.shield(self._tell_in_turn(cuts))  # A cancelled call must not be overtaken by the next.

    async def _tell_in_turn(self, cuts: bool) -> Standing | None:
        async with self._turn:
            self._server = known = self._server or await lifetime.in_thread(self._locate)
            server, context = self._described(known), self._context
            try:
                standing = await lifetime.in_thread(self._steer, server, cuts)
            except LaunchError as error:
                context.warn("door", str(error))
                return Standing()
            if standing:
                context.warn("door", "")
                if server.is_admitted != bool(self._told and self._told.is_admitted):
                    context.note("admitted by the door" if server.is_admitted else "withdrawn from the door")
                has_news = standing.trouble != context.standing.trouble
                self._told, context.standing = server, standing
                if has_news and context.check_now:
                    context.background(context.check_now())
            return standing

    def _locate(self) -> Server:
        context = self._context
        address = socket.getaddrinfo(urlsplit(context.placement.url).hostname, None)[0][4][0]
        setup = results.plan_digest(context.run.setup)
        return Server(context.run.id, str(address), context.placement.port, context.plan.tls, setup=setup)

    def _described(self, server: Server) -> Server:
        status = self._status
        if not (self._has_passed and is_fit(status) and (engine := status.server)):
            return server
        health = status.health or {}
        return replace(
            server,
            is_admitted=True,
            process=engine.identity,
            sample_seconds=status.sample_seconds,
            load=(health.get("running") or 0) + (health.get("waiting") or 0),
            has_garbage=bool(health.get("garbage")),
        )

    def _steer(self, server: Server, cuts: bool) -> Standing | None:
        context, force = self._context, server != self._told
        if (standing := control.steer(self._port, server, force, cuts)) is None:
            control.revive(context.run.setup, self._port, context.secret_values)
            return control.steer(self._port, server, force, cuts)
        return standing
