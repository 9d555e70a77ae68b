"""Giving a run a supervisor."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict

from launcher import __version__, storage
from launcher.host.processes import MARKER, Identity
from launcher.records.runs import Run
from launcher.storage import Json
from launcher.supervise import control

_NOT_PASSED_ON = ("NOTIFY_SOCKET", MARKER)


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
    own_env = {name: value for name, value in os.environ.items() if name not in _NOT_PASSED_ON}
    own_env |= {MARKER: "supervisor", "LAUNCH_STATE": str(storage.state_dir()), "MALLOC_ARENA_MAX": "1"}
    with control.listen(run) as listener, open(storage.open_append(run.log("supervisor")), "ab") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-Xutf8", "-m", "launcher.supervise.main", run.id, str(listener.fileno())],
            env=own_env, cwd="/", stdin=subprocess.PIPE, stdout=log, stderr=log,
            pass_fds=[listener.fileno()], start_new_session=True,
        )  # fmt: skip
    supervisor = Identity.of(process.pid)
    assert process.stdin
    with suppress(BrokenPipeError), process.stdin:
        try:
            run.write_status(run.status() | {"supervisor": asdict(supervisor), "launcher_version": __version__})
        except OSError:
            if not is_adoption:  # on a full disk, a run can still be adopted and stopped
                raise
        handover = {"secrets": dict(secrets), "environ": environ, "is_adoption": is_adoption}
        process.stdin.write(json.dumps(handover | ({"fallback": fallback} if fallback else {})).encode())
    return supervisor
