"""Taking the node from production for a sweep, and giving it back."""

from contextlib import ExitStack, suppress
from dataclasses import replace

from launcher import storage
from launcher.engines.client import ProbeFailed
from launcher.errors import Busy, ConfigError, Findings, LaunchError, Say
from launcher.host.processes import Identity, boot_id
from launcher.lifecycle import adoption, reservations, waiting
from launcher.lifecycle.request import Request
from launcher.nodes import requests
from launcher.operate import changes, completion, displacement, losses, start, verification
from launcher.operate.observe import observe
from launcher.operate.reconcile import Reconciler
from launcher.operate.snapshot import Snapshot
from launcher.plan import pins, recovery
from launcher.state import holds, intent, runs
from launcher.state.intent import Intent
from launcher.state.runs import Run
from launcher.state.status import State
from launcher.verify import probabilities

_GREEDY_TIMEOUT = 30


class ProductionPause:
    """A sweep's use of the node. Entering raises, before anything is touched, if the sweep cannot run now.

    Its hold is the one write that sets production aside. The intents stay, so anybody can restore it from them.
    """

    def __init__(
        self,
        name: str,
        arms: list[Request],
        displace: bool,
        anywhere: bool,
        say: Say,
        deep: bool = True,
    ) -> None:
        self._name, self._arms, self._say = name, arms, say
        self._displace, self._anywhere, self._deep = displace, anywhere, deep
        self._reconciler = Reconciler()
        self._cleanup = ExitStack()
        self._hold: holds.Hold | None = None
        self._pinned: list[tuple[Request, Request]] = []  # Every round of an arm has to have the same weights.
        self._outputs: dict[str, list[str] | None] = {}

    def __enter__(self) -> "ProductionPause":
        with ExitStack() as cleanup:
            try:
                cleanup.enter_context(storage.locked(storage.make_dir(storage.state_dir() / "sweeps"), wait=False))
            except BlockingIOError:
                raise Busy("Another sweep is running. Try again when it has ended.") from None
            _refuse_holds()
            self.stop_arms()  # This also restores what a killed sweep had set aside.
            self._check(self._reconciler.run(intent.names(), starts=False) if self._displace else Snapshot())
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _check(self, snapshot: Snapshot) -> None:
        if snapshot.damaged:
            raise ConfigError(" ".join(["Production could not be restored.", *intent.damage().values()]))
        running = runs.readable(Run(run.id) for run in snapshot.runs.values() if run.is_live)
        if self._arms and not self._anywhere:
            for run in running:
                displacement.refuse_other_source(run.setup, self._arms[0].plan)
        for finding in check_machine(self._arms, running):
            self._say(str(finding))
        for wanted in _in_use(snapshot):
            self._reconciler.keep_credentials(wanted)
            # This raises for a set-up that could not come back.
            for returning in snapshot.fallbacks(wanted) or [wanted]:
                Request.again(returning.run, "restore", *self._reconciler.credentials_of(returning), returning.plan)
        for arm in self._arms:
            label = " ".join((arm.plan.source.name, *arm.plan.source.sets))
            ready = (
                start.preflight_check(arm, self._say, self._deep, label)
                if running
                else start.with_models(arm, self._say)
            )
            self._pinned.append((arm, ready))

    def drain(self) -> None:
        """With `displace`: hold the node, and stop production, once. A change that is under way is rolled back."""
        if self._hold or not self._displace:
            return
        for wanted in _in_use(observe()):
            self._say(f"Draining {wanted.name}")
            self._outputs[wanted.name] = None if wanted.fallback else self._greedy_outputs(wanted)
        with intent.lock():
            _refuse_holds()
            snapshot = self._reconciler.settle(intent.names())
            while changing := next(filter(snapshot.fallbacks, snapshot.in_force), None):
                changes.rolled_back(snapshot, changing, f"given up for sweep {self._name}").write()
                snapshot = self._reconciler.settle(intent.names())
            production = _in_use(snapshot)
            restore = tuple(wanted.run_id for wanted in production)
            self._hold = holds.Hold(reason=f"sweep {self._name}", sweep=Identity.own(), restore=restore)
            self._hold.take()
            reservations.reserve(Run(id_) for wanted in production for id_ in {wanted.run_id, *wanted.runs} if id_)
        with losses.told(self._say):
            snapshot = self._reconciler.run(intent.names(), starts=False)
            for run in snapshot.runs.values():
                if run.is_live and snapshot.is_unwanted(run):
                    waiting.until_ended(Run(run.id))

    def start_arm(self, request: Request) -> Run:
        return start.start_arm(self._with_weights(request), self._reconciler.credentials if self._hold else {})

    def _with_weights(self, request: Request) -> Request:
        """An arm that was not known at the beginning is a variant of the control, and gets its weights."""
        if pinned := next((pinned for arm, pinned in self._pinned if arm is request), None):
            return pinned
        return replace(request, plan=pins.with_pins(request.plan, pins.by_node(self._pinned[0][1].plan)))

    def stop_arms(self) -> None:
        stop_arms()
        self._reconciler.run(())

    def restore(self) -> list[str]:
        """Stop the arms and bring production back, each name by itself. Returns what went wrong."""
        with suppress(LaunchError, OSError):
            stop_arms()
        if not self._hold:
            return []
        try:
            with intent.lock():
                self._reconciler.settle(intent.names())
                returning = [wanted for wanted in observe().in_force if wanted.run_id in self._hold.restore]
                self._hold.release()
            names = [wanted.name for wanted in returning]
            self._say(f"Restoring {', '.join(names)}" if names else "Releasing the node")
            self._reconciler.run(names)
            return list(filter(None, map(self._problem_with, returning)))
        except (LaunchError, OSError) as error:
            return [f"production is not restored: {error}"]
        finally:
            reservations.release_reservations()

    def _problem_with(self, wanted: Intent) -> str:
        name = wanted.name
        if hold := holds.covering(name):
            self._say(f"{name} is not started, since {hold}.")
            return ""
        try:
            completion.complete(self._reconciler, wanted)
        except LaunchError as error:
            return f"{name} is not restored: {error}"
        back = intent.of(name) or wanted
        if (status := waiting.until_up(back.run)).state is not State.READY:
            return f"{name} is {status.state} after the sweep: {status.reason}"
        if (before := self._outputs.get(name)) and self._greedy_outputs(back) != before:
            return f"{name} is back, but its greedy outputs differ from those before the sweep"
        return ""

    def _greedy_outputs(self, wanted: Intent) -> list[str] | None:
        """Return None where the engine is out of this machine's reach, or gives no text."""
        with suppress(ProbeFailed, LaunchError):
            secrets = recovery.secret_values(wanted.run.plan, self._reconciler.credentials_of(wanted)[0])
            api = verification.engine_api(wanted.run, wanted.run.read_status(), secrets)
            return probabilities.greedy_outputs(api, _GREEDY_TIMEOUT)
        return None


def check_machine(arms: list[Request], leaving: list[Run]) -> Findings:
    """Raises Busy if an arm could not start once these runs have gone. Returns the nodes' warnings."""
    ids, findings = [run.id for run in leaving], Findings()
    for plan in (request.plan for request in arms):
        if (node := plan.ranks[0].node) and plan.link.call(node, "boot") != boot_id():
            raise ConfigError(f"Arms listen on loopback, so run the sweep on rank 0's node, {node}.")
        requests.check(plan, ids, findings)
        displacement.place_all(plan, ids)
    return findings


def _refuse_holds() -> None:
    if held := next((hold for hold in holds.stored() if hold.stands), None):
        raise Busy(f"No sweep while {held}.")


def _in_use(snapshot: Snapshot) -> list[Intent]:
    return [wanted for wanted in snapshot.in_force if any(not snapshot.run(run_id).outcome for run_id in wanted.runs)]


def stop_arms() -> None:
    """Stop the arms of this process's sweep, and those of a sweep that has gone."""
    with intent.lock():
        owners = {run: run.read_record().owner for run in runs.readable(runs.unfinished())}
    done = [run for run, owner in owners.items() if owner and (owner == Identity.own() or not owner.alive)]
    arms = [run for run in done if adoption.adopt(run, needs_secrets=False)]
    for arm in arms:
        adoption.tell(arm, "stop", now=True, why="its cells are done")
    for arm in arms:
        waiting.until_ended(arm)
