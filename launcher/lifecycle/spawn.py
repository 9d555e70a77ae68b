"""Giving a run a supervisor."""

import json
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict

from launcher import __version__, storage
from launcher.host import owners
from launcher.host.processes import MARKER, Identity
from launcher.state.runs import Run
from launcher.storage import Json
from launcher.supervise import control

_NOT_PASSED_ON = ("NOTIFY_SOCKET", MARKER)
_COMMAND = (sys.executable, "-P", "-Xutf8", "-m", "launcher.daemon")


def spawn(
    run: Run,
    secrets: Mapping[str, str],
    environ: Mapping[str, str],
    is_adoption: bool = False,
    fallback: Json | None = None,
) -> Identity:
    """The socket is open and the status names the supervisor before it acts, so nobody has to wait for either.

    The supervisor keeps `fallback` in memory, for the command that it starts once the run is ready or has ended.
    """
    environ = {name: value for name, value in environ.items() if name not in _NOT_PASSED_ON}
    record = run.read_record()
    name = "" if record.measured else record.name  # An arm belongs to its sweep.
    with control.listen(run) as listener, open(storage.open_append(run.log("supervisor")), "ab") as log:
        reading, writing = os.pipe()
        with open(reading, "rb"):
            pid = owners.start_daemon(
                name, (*_COMMAND, run.id), _environment(), reading, log.fileno(), listener.fileno()
            )
    supervisor = Identity.of(pid)
    with suppress(ConnectionError), open(writing, "wb") as stdin:
        try:
            run.write_status(run.status() | {"supervisor": asdict(supervisor), "launcher_version": __version__})
        except OSError:
            if not is_adoption:  # On a full disk, a run can still be adopted and stopped.
                raise
        handover = {"secrets": dict(secrets), "environ": environ, "is_adoption": is_adoption}
        stdin.write(json.dumps(handover | ({"fallback": fallback} if fallback else {})).encode())
    return supervisor


def _environment() -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if name not in _NOT_PASSED_ON}
    return env | {MARKER: "supervisor", "LAUNCH_STATE": str(storage.state_dir()), "MALLOC_ARENA_MAX": "1"}
