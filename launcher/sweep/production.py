"""Taking the node from production for a sweep, and giving it back."""

from collections.abc import Callable
from contextlib import suppress

from launcher.engines.api import ProbeFailed
from launcher.errors import LaunchError
from launcher.host.processes import Identity
from launcher.operate import custody, displacement, verbs
from launcher.operate.request import Request
from launcher.records import holds
from launcher.records.runs import Run
from launcher.sweep import measure

_GREEDY_TIMEOUT = 30


class Production:
    def __init__(self, running: list[Run], sweep_name: str, say: Callable[[str], None]) -> None:
        """Raises, before anything is touched, if one of the runs could not be brought back."""
        self._running, self._say = running, say
        self._kept = verbs.keepsakes(running, "restore")
        self._hold = holds.Hold(reason=f"sweep {sweep_name}", sweep=Identity.own(), restore=tuple(self._kept))
        self._outputs: dict[str, list[str] | None] = {}

    def hold(self) -> None:
        """Their intents stay, so that `ensure` restores them if this process is killed. Call it under the lock."""
        self._hold.take()
        displacement.reserve(self._running)

    def drain(self) -> None:
        for run in self._running:
            self._say(f"Draining {run.plan.name}")
            self._outputs[run.plan.name] = _outputs(run, self._kept[run.id])
            custody.tell(run, "stop", why=f"stopped for {self._hold.reason}")
        for run in self._running:
            custody.wait_until_ended(run)

    def restore(self) -> list[str]:
        """What went wrong."""
        problems, requests = [], {request.plan.name: request for request in self._kept.values()}
        self._say(f"Restoring {', '.join(requests)}" if requests else "Releasing the node")
        try:
            for run in verbs.restore_after_sweep(self._hold, self._kept):
                name, status = run.plan.name, custody.wait_until_up(run)
                if status["state"] != "ready":
                    problems.append(f"{name} is {status['state']} after the sweep: {status['reason']}")
                elif (before := self._outputs.get(name)) and _outputs(run, requests[name]) != before:
                    problems.append(f"{name} is back, but its greedy outputs differ from those before the sweep")
        except LaunchError as error:
            problems.append(f"production is not restored: {error}")
        displacement.release_reservations()
        return problems


def _outputs(run: Run, request: Request) -> list[str] | None:
    """None where the engine is out of this machine's reach, or gives no text."""
    with suppress(ProbeFailed):
        return measure.greedy_outputs(run.plan.api(run.placement.port, request.secrets), _GREEDY_TIMEOUT)
    return None
