"""Waiting on one run. A supervisor that dies meanwhile is replaced."""

from collections.abc import Callable

from launcher.errors import Busy, LaunchError, ignore
from launcher.lifecycle import adoption, repair
from launcher.state.runs import Run
from launcher.state.status import State, Status
from launcher.supervise import control

Progress = Callable[[Status], None]
_MOST_ADOPTIONS = 4


class StillStopping(Busy):
    def __init__(self, status: Status) -> None:
        super().__init__(f"{status.name} is still stopping: {status.phase}. To give up on that: launch stop --abandon")
        self.status = status


def wait(run: Run, is_settled: Callable[[Status], bool], progress: Progress = ignore) -> Status:
    """Until the run has settled or ended."""
    for _ in range(_MOST_ADOPTIONS):
        for status in map(Status.from_json, control.follow(run, every=0.25)):
            progress(status)
            if status.has_ended:
                return _gone(status)
            if is_settled(status):
                return status
        if not adoption.adopt(run, needs_secrets=False):
            return _gone(repair.readable_status(run))
    raise LaunchError(f"The supervisor keeps dying. See {run.log('supervisor')}.")


def _gone(status: Status) -> Status:
    if status.supervisor:
        adoption.wait_for_exit(status.supervisor)
    return status


def until_up(run: Run, progress: Progress = ignore, after_restarts: int = -1) -> Status:
    def is_settled(status: Status) -> bool:
        # An adopted run is still called ready for a moment, while its engine is found dead or asked for on a node.
        engine = status.server
        is_confirmed = engine and engine.state == "ready" and (engine.pid or status.state is State.DEGRADED)
        is_up = status.is_serving and is_confirmed and not status.is_unchecked
        return status.waiting or bool(is_up and status.restarts > after_restarts)

    return wait(run, is_settled, progress)


def until_ended(run: Run, progress: Progress = ignore) -> Status:
    status = wait(run, lambda status: status.state is State.STOPPING and status.waiting, progress)
    if not status.has_ended and control.ask(run, "status"):
        raise StillStopping(status)
    return status
