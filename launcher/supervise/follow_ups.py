"""What has to follow a run's first `ready`, its end or a failed probation is handed to a command of its own."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import suppress

from launcher.host.processes import Identity
from launcher.storage import Json
from launcher.supervise.context import Context
from launcher.supervise.process import lifetime

_PATIENCE = 10


class FollowUps:
    def __init__(self, context: Context, handover: Json) -> None:
        self._context = context
        self._handover = {key: handover[key] for key in ("secrets", "environ", "fallback") if key in handover}
        self._running: list[asyncio.Task[None]] = []

    def begin(self) -> "asyncio.Task[None]":
        self._running.append(task := self._context.background(self._follow_up()))
        return task

    async def finish(self) -> None:
        """`stop` waits for the supervisor's exit, and is to leave no process. One that takes long is left to go on."""
        await asyncio.wait(self._running, timeout=_PATIENCE)

    async def _follow_up(self) -> None:
        await self._context.save_now()  # The command reads the file.
        if not self._context.record.follow_up:
            return
        argv = [sys.executable, "-P", "-m", "launcher.operate.reconcile", self._context.record.name]
        command = lifetime.spawn(argv, os.environ, "reconcile", stdin=subprocess.PIPE)
        identity = Identity.of(command.pid)
        await lifetime.in_thread(self._hand_over, command)
        await lifetime.exit_of(identity)

    def _hand_over(self, command: "subprocess.Popen[bytes]") -> None:
        assert command.stdin
        with suppress(BrokenPipeError), command.stdin:
            command.stdin.write(json.dumps(self._handover).encode())
