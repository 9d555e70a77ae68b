"""LAUNCH_STANDBY=imported: interpreters that have imported the engine, on this machine or on a node."""

import asyncio
import json
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from launcher.standby import bootstrap
from launcher.standby.base import NONE, PREPARING, READY, Standby, StandbyLost
from launcher.standby.in_engine import link
from launcher.standby.traces import ImportTrace
from launcher.supervise.context import Context
from launcher.supervise.process import lifetime
from launcher.supervise.programs.child import Child
from launcher.supervise.programs.local_child import LocalChild

# Seconds to answer: when it only waits; when it may be loading a large library; when its container has yet to start.
_IF_READY, _IF_IMPORTING, _IF_NEW = 3, 15, 60
_MIRROR_POLL = 0.2


def folder_of(child: LocalChild) -> Path:
    return child.context.run.dir / "standby" / child.place


class ImportedStandby(Standby[LocalChild]):
    """It ends when its line to this supervisor closes, so it cannot outlive that."""

    def __init__(self, context: Context, child: LocalChild, changed: Callable[[], None], trace: ImportTrace) -> None:
        super().__init__(context, child, changed)
        self._trace = trace
        self._listener: socket.socket | None = None
        self._line: socket.socket | None = None

    async def _start(self) -> None:
        folder = folder_of(self.child)
        self._listener = await lifetime.call_with_timeout(bootstrap.lay_out, folder, self._trace)
        await self.child.spawn(partial(bootstrap.command, self.context.plan, folder))

    async def keep(self) -> NoReturn:
        await self._start()
        await lifetime.first_of(self._listen(), self._watch())

    async def _listen(self) -> NoReturn:
        while True:
            await self._hear()
            await self.become_ready()

    async def _watch(self) -> NoReturn:
        while True:
            await asyncio.sleep(self.context.policy.health_interval)
            if trouble := self.child.trouble():
                raise StandbyLost(trouble)

    async def _connected(self) -> socket.socket:
        assert self._listener
        while not self._line:
            with suppress(BlockingIOError):
                self._line = self._listener.accept()[0]
                self._line.setblocking(False)
                break
            if not self.child.is_running:
                raise StandbyLost("it ended before it called; see the engine's log")
            await asyncio.sleep(0.01)
        return self._line

    async def _hear(self) -> str:
        try:
            text = await asyncio.get_running_loop().sock_recv(await self._connected(), link.MOST_BYTES)
        except ConnectionResetError:  # The standby left our order unread, and its reason is still to come.
            return await self._hear()
        message = json.loads(text) if text else {"is": link.GIVES_UP, "why": "it has ended"}
        if message["is"] == link.GIVES_UP:
            raise StandbyLost(message["why"], "is_lasting" in message, message.get("avoid", ""))
        return str(message["is"])

    async def hand_over(self, engine: LocalChild) -> None:
        patience = _IF_READY if self.state == READY else _IF_IMPORTING if self._trace.steps else _IF_NEW
        if not self._listener:
            await self._start()
        engine.begin()
        try:
            async with asyncio.timeout(patience):
                link.Link(await self._connected()).send(link.GO)
                while await self._hear() != link.GOING:
                    pass
        except TimeoutError:
            raise StandbyLost(f"it gave no answer within {patience} s") from None
        self._hang_up()
        await engine.take_over(self.child)

    def _hang_up(self) -> None:
        for line in filter(None, (self._line, self._listener)):
            line.close()

    async def discard(self) -> None:
        self._hang_up()
        await super().discard()


class NodeStandby(Standby[Child]):
    """The rank's next node run, started early. Its supervisor there keeps the interpreters, and takes nothing yet."""

    async def keep(self) -> NoReturn:
        await self.child.start()
        said = ""
        while self.child.is_running:
            there = self.child.node_status and self.child.node_status.standby
            self.become(there.state if there else PREPARING, there.memory if there else 0)
            if self.child.node_status and (warning := self.child.node_status.warnings.get("standby", "")) != said:
                self.context.warn("standby", (said := warning) and f"node {self.child.program.node}: {said}")
            await asyncio.sleep(_MIRROR_POLL)
        raise StandbyLost(f"it has ended on {self.child.program.node}")

    @property
    def is_usable(self) -> bool:
        return super().is_usable and self.child.node_status is not None and self.state != NONE

    async def hand_over(self, engine: Child) -> None:
        await engine.take_over(self.child)
