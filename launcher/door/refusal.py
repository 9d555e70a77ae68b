"""Whether waiting at a door that has no engine would be in vain."""

from contextlib import suppress

from launcher.door import control
from launcher.errors import LaunchError
from launcher.records import holds, runs
from launcher.records.runs import Run
from launcher.records.status import State


def is_kept_down(port: int, name: str) -> bool:
    """Holds are read here, since they lapse with no command. A start by hand goes ahead in spite of one."""
    is_barred = (control.folder(port) / control.REFUSING).exists() or holds.covering(name) is not None
    return is_barred and not any(_is_coming_up(run, port) for run in runs.unfinished())


def _is_coming_up(run: Run, port: int) -> bool:
    with suppress(LaunchError, OSError):
        status = run.read_status()
        is_at_work = not status.waiting and bool(status.supervisor and status.supervisor.alive)
        return status.state in (State.STARTING, State.RESTARTING) and is_at_work and run.read_record().door_port == port
    return False
