"""The secrets of a run, found again in order to keep them out of what is printed."""

import os
from contextlib import suppress

from launcher.config import secrets
from launcher.errors import LaunchError
from launcher.host import processes
from launcher.notify.pages import found_again
from launcher.records.runs import Run


def of(run: Run) -> list[str]:
    """From its files, our environment and its live processes, as far as each can be read."""
    values = secrets.in_environment(os.environ)
    with suppress(LaunchError, OSError):
        values += secrets.parts(found_again(run.plan))
        for process in run.read_status().processes:
            if process.identity and process.identity.stat():
                environ = processes.environment(process.identity.pid)
                values += secrets.in_environment(environ)
                values += secrets.parts({secret.key: environ.get(secret.variable, "") for secret in run.plan.secrets})
    return list(dict.fromkeys(values))
