"""The supervisor's process: `python -m launcher.supervise.main [RUN_ID SOCKET_FD]`, with its secrets on stdin."""

import asyncio
import gc
import importlib
import json
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from launcher.host import processes
from launcher.plan.model import ENGINE
from launcher.records.runs import Run
from launcher.supervise import interpreter

if TYPE_CHECKING:
    from launcher.supervise.context import Context

# Loaded once the engine runs, and not later: an upgrade of the launcher may replace them on disk.
_LATE_MODULES = ("psutil", "launcher.supervise.watch", "launcher.records.provenance")
_LATEST_LOAD = 1
# structlog and httpx would load these for their consoles, at a cost of 10 MiB.
_UNUSED_MODULES = ("rich", "click", "pygments", "anyio", "trio")


def load_the_rest(context: "Context") -> None:
    for name in _LATE_MODULES:
        importlib.import_module(name)
    context.api  # noqa: B018 - the client imports more as it is made
    gc.freeze()
    gc.enable()


async def _load_once_the_engine_runs(context: "Context") -> None:
    deadline = time.monotonic() + _LATEST_LOAD
    while time.monotonic() < deadline and not ((engine := context.current.process(ENGINE)) and engine.started):
        await asyncio.sleep(0.01)
    load_the_rest(context)


def _report_stray_error(context: "Context", loop: object, details: dict[str, Any]) -> None:
    """One in a callback, or in a thread that nobody waits for any more."""
    context.report_fault(details.get("exception") or RuntimeError(details["message"]))


async def supervise(run: Run, listener: socket.socket) -> None:
    from launcher.supervise.context import Context
    from launcher.supervise.server import serve
    from launcher.supervise.supervisor import Supervisor

    try:
        handover = json.load(sys.stdin)
    except ValueError:
        return  # the command was killed before it had handed the run over
    context = Context(run, handover["secrets"], handover["environ"], handover["is_adoption"])
    loop = asyncio.get_running_loop()
    loop.set_exception_handler(partial(_report_stray_error, context))
    supervisor = Supervisor(context, handover)
    await asyncio.start_unix_server(partial(serve, supervisor), sock=listener)
    context.background(_load_once_the_engine_runs(context))
    await supervisor.run(handover["is_adoption"])
    await asyncio.sleep(0)
    with suppress(ProcessLookupError):  # helper commands that a thread still waits for; all else has its own group
        os.killpg(os.getpid(), signal.SIGTERM)
    os._exit(0)  # a probe of a frozen engine may still hang in its thread


def main() -> None:
    gc.disable()  # until all is loaded: imports make no garbage, and looking for it slows them
    sys.modules.update(dict.fromkeys(_UNUSED_MODULES))  # type: ignore[arg-type]
    signal.signal(signal.SIGHUP, lambda *_: None)  # not SIG_IGN, which the programs would inherit
    processes.become_subreaper()
    importlib.import_module("launcher.supervise.server")
    run_id, listener = (sys.argv[1], int(sys.argv[2])) if sys.argv[1:] else interpreter.wait_for_a_run()
    asyncio.run(supervise(Run(run_id), socket.socket(fileno=listener)))


if __name__ == "__main__":
    main()
