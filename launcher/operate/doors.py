"""Opening and closing doors as the intents have it."""

from collections.abc import Callable

from launcher import storage
from launcher.door import control as door
from launcher.door import protocol
from launcher.errors import LaunchError
from launcher.lifecycle.adoption import Credentials
from launcher.operate.next_step import doors_wanted
from launcher.operate.observe import observe
from launcher.operate.snapshot import Outcome, Snapshot
from launcher.state.intent import Intent

_LOCK_PATIENCE = 60


def reconcile(
    snapshot: Snapshot, names: set[str], credentials: Callable[[Intent], Credentials]
) -> dict[str, LaunchError]:
    """Open or close these names' doors, and any that nobody wants. Returns what went wrong, by name."""
    wanted, problems = doors_wanted(snapshot), {}
    for port in {
        *(port for port, entry in wanted.items() if entry.name in names),
        *(set(protocol.ports()) - {*wanted}),
    }:
        try:
            # Looked at again under a lock of the port's own, so that a late close never follows an open.
            folder = storage.make_dir(storage.state_dir() / "door-locks" / str(port))
            with storage.locked(folder, patience=_LOCK_PATIENCE):
                _open_or_close(observe(), port, credentials)
        except (LaunchError, OSError) as error:
            for name in [wanted[port].name] if port in wanted else names:
                problems[name] = error if isinstance(error, LaunchError) else LaunchError(f"port {port}: {error}")
    return problems


def tell_of_holds(snapshot: Snapshot) -> None:
    """No request should wait for an engine that a sweep or a failure keeps down. A door reads holds itself."""
    for port, wanted in doors_wanted(snapshot).items():
        has_failed = all(snapshot.run(run_id).outcome is Outcome.FAILED for run_id in wanted.runs)
        door.refuse(port, has_failed or snapshot.is_paused(wanted))


def _open_or_close(snapshot: Snapshot, port: int, credentials: Callable[[Intent], Credentials]) -> None:
    if wanted := doors_wanted(snapshot).get(port):
        door.ensure_open(wanted.run.setup, port, credentials(wanted)[0])
        tell_of_holds(snapshot)
    elif not any(run.is_live and run.door_port == port for run in snapshot.runs.values()):
        door.close(port)
