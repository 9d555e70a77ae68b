"""Taking the node from production for a sweep, and giving it back."""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress

from launcher import storage
from launcher.engines.api import ProbeFailed
from launcher.errors import Busy, ConfigError, Findings, LaunchError
from launcher.host.processes import Identity, boot_id
from launcher.operate import custody, displacement, fleet, intent, start, verbs
from launcher.operate.request import Request
from launcher.plan import placement
from launcher.records import holds, runs
from launcher.records.runs import Run
from launcher.records.status import Status
from launcher.sweep import measure

_GREEDY_TIMEOUT = 30


class Node:
    """A sweep's use of the node. Entering raises, before anything is touched, if the sweep cannot run now."""

    def __init__(
        self,
        name: str,
        arms: list[Request],
        displace: bool,
        anywhere: bool,
        say: Callable[[str], None],
        deep: bool = True,
    ) -> None:
        self._name, self._arms, self._displace, self._anywhere, self._say = name, arms, displace, anywhere, say
        self._cleanup = ExitStack()
        self._production: Production | None = None

    def __enter__(self) -> "Node":
        try:
            self._cleanup.enter_context(storage.locked(storage.make_dir(storage.state_dir() / "sweeps"), wait=False))
        except BlockingIOError:
            raise Busy("Another sweep is running.") from None
        if held := next((hold for hold in holds.stored() if hold.stands), None):
            raise Busy(f"No sweep while {held}.")
        for lapsed in (hold for hold in holds.stored() if hold.sweep):
            for restored in verbs.restore_after_sweep(lapsed):
                custody.wait_until_up(restored)
        verbs.stop_arms()
        with intent.lock():
            running = start.live_runs(runs.unfinished()) if self._displace else []
        ids, findings = [run.id for run in running], Findings()
        for plan in (request.plan for request in self._arms):
            if not self._anywhere:
                for run in running:
                    displacement.refuse_other_source(run.plan, plan)
            if (node := plan.ranks[0].node) and plan.link.call(node, "boot") != boot_id():
                raise ConfigError(f"Arms listen on loopback, so run the sweep on rank 0's node, {node}.")
            fleet.check(plan, ids, findings)
            placement.place(plan, *displacement.split_leases(ids), os.environ)
        for finding in findings:
            self._say(str(finding))
        self._production = Production(running, self._name, self._say) if self._displace else None
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def drain(self) -> None:
        """With `displace`: hold the node, and stop production."""
        if self._production:
            with intent.lock():
                self._production.hold()
            self._production.drain()

    def start_arm(self, request: Request) -> Run:
        with intent.lock():
            return start.begin(request, has_intent=False).run

    def wait_until_up(self, run: Run, progress: Callable[[Status], None]) -> Status:
        return Status.from_json(custody.wait_until_up(run, lambda status: progress(Status.from_json(status))))

    def stop_arms(self) -> None:
        verbs.stop_arms()

    def restore(self) -> list[str]:
        """Stop the arms and bring production back. Returns what went wrong."""
        with suppress(LaunchError):
            self.stop_arms()
        return self._production.restore() if self._production else []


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
