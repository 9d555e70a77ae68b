"""Opening and closing doors as the intents have it."""

from collections.abc import Callable

from launcher import storage
from launcher.door import control as door
from launcher.errors import LaunchError
from launcher.operate.adoption import Credentials
from launcher.operate.intent import Intent
from launcher.operate.next_step import doors_wanted
from launcher.operate.observe import observe
from launcher.operate.world import Fate, World

_LOCK_PATIENCE = 60


def reconcile(world: World, names: set[str], credentials: Callable[[Intent], Credentials]) -> dict[str, LaunchError]:
    """These names' doors, and any that nobody wants. Returns what went wrong, by name."""
    wanted, problems = doors_wanted(world), {}
    for port in {*(port for port, intent in wanted.items() if intent.name in names), *(set(door.ports()) - {*wanted})}:
        try:
            # Looked at again under a lock of the port's own, so that a late close never follows an open.
            folder = storage.make_dir(storage.state_dir() / "door-locks" / str(port))
            with storage.locked(folder, patience=_LOCK_PATIENCE):
                _open_or_close(observe(), port, credentials)
        except (LaunchError, OSError) as error:
            for name in [wanted[port].name] if port in wanted else names:
                problems[name] = error if isinstance(error, LaunchError) else LaunchError(f"port {port}: {error}")
    return problems


def tell_of_holds(world: World) -> None:
    """No request should wait for an engine that a sweep or a failure keeps down. A door reads holds itself."""
    for port, intent in doors_wanted(world).items():
        has_failed = all(world.run(run_id).fate is Fate.FAILED for run_id in intent.runs)
        door.refuse(port, has_failed or world.is_paused(intent))


def _open_or_close(world: World, port: int, credentials: Callable[[Intent], Credentials]) -> None:
    if intent := doors_wanted(world).get(port):
        door.ensure_open(intent.run.setup, port, credentials(intent)[0])
        tell_of_holds(world)
    elif not any(run.is_live and run.door_port == port for run in world.runs.values()):
        door.close(port)
