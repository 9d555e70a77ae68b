"""Stopping names, whatever has become of their files."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from launcher import storage
from launcher.door import control as door
from launcher.door import protocol
from launcher.errors import Damaged, LaunchError, NotRunning, combined, did_you_mean
from launcher.host import leases, processes
from launcher.host.leases import Lease
from launcher.lifecycle import adoption, repair, waiting
from launcher.notify import outbox
from launcher.operate import changes, overview
from launcher.operate.observe import observe
from launcher.operate.reconcile import Reconciler
from launcher.operate.snapshot import Snapshot
from launcher.state import intent, runs
from launcher.state.intent import Intent
from launcher.state.runs import Run

_BLIND_PATIENCE, _BRIEF_PATIENCE = 900, 3  # Without a run's record, its own time-outs are not known.


def everything() -> list[str]:
    """Return the names that are live, or should be."""
    snapshot = observe()
    fallbacks = [entry.name for wanted in snapshot.in_force for entry in snapshot.fallbacks(wanted)]
    live = (run.name for run in snapshot.runs.values() if run.is_live)
    # A fallback comes first, so that stopping its candidate spares nothing.
    names = [*fallbacks, *(wanted.name for wanted in snapshot.in_force), *live, *snapshot.damaged]
    return list(dict.fromkeys([*names, *(lease.name for lease in forgotten())]))


def forgotten() -> list[Lease]:
    """The leases of this state folder's runs and doors whose files are gone."""
    known = {*(run.id for run in runs.unfinished()), *map(protocol.lease_id, protocol.ports())}
    ours = (lease for lease in leases.live() if lease.state_dir == str(storage.state_dir()))
    return [lease for lease in ours if not lease.is_reservation and lease.id not in known and not Run(lease.id).exists]


def stop(
    reconciler: Reconciler, names: Iterable[str], now: bool = False, abandon: bool = False, why: str = ""
) -> list[str]:
    """Returns the names of which no process is left. Raises, once it has stopped all that it can, for the others."""
    reason, errors = why or f"stopped by {processes.user_name()}", list[LaunchError]()
    stopping: dict[str, list[Run]] = {}
    for name in names:
        try:
            stopping[name] = _withdraw(reconciler, name, reason, now)
        except LaunchError as error:
            errors.append(error)
    told = []
    for name, live in list(stopping.items()):
        try:
            told += [run for run in live if _tell(run, now, reason)]
        except LaunchError as error:
            errors.append(error)
            del stopping[name]
    stopped = []
    for name, live in stopping.items():
        try:
            for run in live:
                _wait_for_end(reconciler, run, run in told, now, abandon)
            _stop_forgotten(name, now)
            with suppress(OSError):
                reconciler.run([name])
            outbox.end_deliveries(name)
            stopped.append(name)
        except LaunchError as error:
            errors.append(error)
    if errors:
        raise combined(errors, done=[f"{name} is stopped." for name in stopped])
    return stopped


def _withdraw(reconciler: Reconciler, name: str, reason: str, now: bool) -> list[Run]:
    """Store the stop. Returns the runs that have to end."""
    with intent.lock():
        snapshot = observe()
        with suppress(OSError):
            snapshot = reconciler.settle([name])
        live = [run for run in snapshot.runs.values() if run.is_live and run.name == name]
        current = snapshot.intents.get(name)
        if not (
            live or name in snapshot.damaged or _is_wanted(snapshot, name) or name in {x.name for x in forgotten()}
        ):
            raise NotRunning(f"{name} is not running.{did_you_mean(name, set(snapshot.intents) - {name})}")
        if not current and not any(run.is_arm for run in live):
            last = live[-1].id if live else next((r.id for r, s in runs.newest_first() if s["name"] == name), None)
            current = Intent(name, last) if last else None
        ending = [run.id for run in live]
        if current:
            stopped = changes.stopped(snapshot, current, runs.new_id(), reason, now)
            _store(reconciler, stopped)
            spared = {run_id for entry in stopped.restores for run_id in entry.runs}
            ending += [run_id for run_id in snapshot.kept(current) if run_id not in spared]
        elif name in snapshot.damaged:
            intent.forget(name)
        return list(map(Run, dict.fromkeys(ending)))


def _is_wanted(snapshot: Snapshot, name: str) -> bool:
    return any(wanted.name == name for wanted in snapshot.in_force) or snapshot.displacer(name) is not None


def _store(reconciler: Reconciler, stopped: Intent) -> None:
    try:
        stopped.withdraw()
    except OSError as error:
        reconciler.say(f"warning: the stop cannot be stored ({error.strerror}), so `ensure` would start it again.")


def _tell(run: Run, now: bool, reason: str) -> bool:
    """Tell a run to stop, and return whether its files are sound enough to follow its end by."""
    try:
        if adoption.adopt(run, needs_secrets=False):
            adoption.tell(run, "stop", now, reason)
    except (Damaged, OSError, TypeError):
        return False
    return True


def _wait_for_end(reconciler: Reconciler, run: Run, was_told: bool, now: bool, abandon: bool) -> None:
    if not was_told:
        _stop_without_files(run, now)
        return
    try:
        status = waiting.until_ended(run, reconciler.progress)
    except waiting.StillStopping as stuck:
        if not abandon:
            raise
        adoption.tell(run, "abandon", why=f"abandoned: {stuck.status.phase}")
        waiting.wait(run, lambda status: False)
        return
    except (Damaged, OSError, TypeError):
        _stop_without_files(run, now)
        return
    processes.kill_family(run.marker, adoption.survivors(run, status))


def _stop_without_files(run: Run, now: bool) -> None:
    with suppress(LaunchError, OSError):
        adoption.tell(run, "stop", now)
    repair.stop_by_signal(run, _BRIEF_PATIENCE if now else _BLIND_PATIENCE)
    leases.release(run.id)
    with suppress(OSError):
        (storage.state_dir() / "live" / run.id).unlink()


def _stop_forgotten(name: str, now: bool) -> None:
    ours = [lease for lease in forgotten() if lease.name == name]
    doors = [port for lease in ours for port in lease.ports if lease.id == protocol.lease_id(port)]
    for lease in ours:
        if lease.id not in map(protocol.lease_id, doors):
            _stop_without_files(Run(lease.id), now)
    for port in doors:
        door.close(port)


def resolve(given: Sequence[str]) -> list[str]:
    """Return names for what was typed: names, paths or run ids, or nothing where only one thing runs."""
    lost = [*(lease.name for lease in forgotten()), *intent.damage()]
    if not given and len(set(lost)) == 1 and not overview.current():
        return lost[:1]
    if not given:
        return [overview.name_of(overview.find(None))]
    names = []
    for text in given:
        if (name := overview.short_name(text)) not in lost and Run(text).exists:
            name = overview.name_of(run := Run(text))
            if run not in overview.runs_of(name):  # An old run's id must not stop the present one.
                raise NotRunning(f"Run {text} of {name} has ended.")
        elif name not in lost:
            with suppress(NotRunning):
                name = overview.name_of(overview.find(text))
        names.append(name)
    return list(dict.fromkeys(names))
