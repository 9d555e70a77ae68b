"""The supervisor's process: `python -m launcher.supervise.main RUN_ID SOCKET_FD`, with its secrets on stdin."""

import asyncio
import gc
import importlib
import json
import os
import signal
import socket
import sys
from functools import partial

from launcher.host import processes
from launcher.records.runs import Run
from launcher.supervise.context import Context
from launcher.supervise.server import serve
from launcher.supervise.supervisor import Supervisor

# Loaded once the first program runs, and not later: an upgrade of the launcher may replace them on disk.
_LATE_MODULES = ("structlog", "psutil", "launcher.supervise.watch", "launcher.records.provenance")
# structlog and httpx would load these for their consoles, at a cost of 10 MiB.
_UNUSED_MODULES = ("rich", "click", "pygments", "anyio", "trio")


def load_the_rest(context: Context) -> None:
    for name in _LATE_MODULES:
        importlib.import_module(name)
    context.api  # noqa: B018 - the client imports more as it is made
    gc.freeze()


async def supervise(run: Run, listener: socket.socket) -> None:
    handover = json.load(sys.stdin)
    context = Context(run, handover["secrets"], handover["environ"])
    supervisor = Supervisor(context)
    await asyncio.start_unix_server(partial(serve, supervisor), sock=listener)
    asyncio.get_running_loop().call_later(0.02, load_the_rest, context)
    await supervisor.run(handover["is_adoption"])
    await asyncio.sleep(0)
    os._exit(0)  # a probe of a frozen engine may still hang in its thread


def main() -> None:
    sys.modules.update(dict.fromkeys(_UNUSED_MODULES))  # type: ignore[arg-type]
    signal.signal(signal.SIGHUP, lambda *_: None)  # not SIG_IGN, which the programs would inherit
    processes.become_subreaper()
    asyncio.run(supervise(Run(sys.argv[1]), socket.socket(fileno=int(sys.argv[2]))))


if __name__ == "__main__":
    main()
