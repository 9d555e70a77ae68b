"""Giving a run a supervisor."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict

from launcher import __version__, storage
from launcher.host.processes import Identity
from launcher.records.runs import Run
from launcher.storage import Json
from launcher.supervise import control, interpreter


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
    environ = {name: value for name, value in environ.items() if name not in interpreter.NOT_PASSED_ON}
    record = run.read_record()
    name = "" if record.measured else record.name  # an arm belongs to its sweep
    with control.listen(run) as listener, open(storage.open_append(run.log("supervisor")), "ab") as log:
        pid, stdin = interpreter.start(run.id, name, listener, log)
    supervisor = Identity.of(pid)
    with suppress(ConnectionError), stdin:
        try:
            run.write_status(run.status() | {"supervisor": asdict(supervisor), "launcher_version": __version__})
        except OSError:
            if not is_adoption:  # on a full disk, a run can still be adopted and stopped
                raise
        handover = {"secrets": dict(secrets), "environ": environ, "is_adoption": is_adoption}
        stdin.write(json.dumps(handover | ({"fallback": fallback} if fallback else {})).encode())
    return supervisor
