"""A supervisor's process: `python -m launcher.daemon RUN_ID SOCKET_FD`, with its secrets on standard input.

It loads the supervisor's modules before it begins, since an upgrade may replace them on disk.
"""

import asyncio
import gc
import json
import os
import signal
import socket
import sys
from contextlib import suppress
from functools import partial
from typing import Any

from launcher.host import processes
from launcher.state.runs import Run

# structlog and httpx would load these for their consoles, at a cost of 10 MiB.
_UNUSED_MODULES = ("rich", "click", "pygments", "anyio", "trio")
_LONGEST_REQUEST = 2**24  # One may hold a file of the user's own checks.


async def supervise(run: Run, listener: socket.socket) -> None:
    from launcher.nodes.remote_child import RemoteChild
    from launcher.supervise.context import Context
    from launcher.supervise.programs.group import Group
    from launcher.supervise.server import serve
    from launcher.supervise.start.startup import Starter
    from launcher.supervise.supervisor import Supervisor

    try:
        handover = json.load(sys.stdin)
    except ValueError:
        return  # The command was killed before it had handed the run over.
    context = Context(run, handover["secrets"], handover["environ"], handover["is_adoption"])

    def report_stray_error(loop: object, details: dict[str, Any]) -> None:
        context.report_fault(details.get("exception") or RuntimeError(details["message"]))

    asyncio.get_running_loop().set_exception_handler(report_stray_error)
    group, starter = Group(context, RemoteChild), Starter
    if group.standbys:
        from launcher.standby.starts import StandbyStarter

        starter = StandbyStarter
    supervisor = Supervisor(context, group, starter(context, group), handover)
    await asyncio.start_unix_server(partial(serve, supervisor), sock=listener, limit=_LONGEST_REQUEST)
    gc.freeze()
    gc.enable()
    await supervisor.run(handover["is_adoption"])
    await asyncio.sleep(0)
    # Only the helper commands that a thread still waits for share this process group.
    with suppress(ProcessLookupError):
        os.killpg(os.getpid(), signal.SIGTERM)
    os._exit(0)  # A probe of a frozen engine may still hang in its thread.


def main() -> None:
    gc.disable()  # Imports make no garbage, and looking for it slows them.
    sys.modules.update(dict.fromkeys(_UNUSED_MODULES))  # type: ignore[arg-type]
    signal.signal(signal.SIGHUP, lambda *_: None)  # The programs would inherit SIG_IGN.
    processes.become_subreaper()
    asyncio.run(supervise(Run(sys.argv[1]), socket.socket(fileno=int(sys.argv[2]))))


if __name__ == "__main__":
    main()
