"""A door from outside: opening, steering and closing it. `status` imports this, so the rest is imported late."""

import os
import signal
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher import storage
from launcher.door.protocol import REFUSING, SOCKET, Server, Standing, View, folder, lease_id
from launcher.errors import Busy, ConfigError, LaunchError
from launcher.host import processes, unix_sockets
from launcher.storage import Json

if TYPE_CHECKING:
    from launcher.door.configuration import Setup
    from launcher.plan.model import Plan

_PATIENCE = 30  # Longer than the keeper waits for a frozen HAProxy.


def _ask(port: int, do: str, timeout: float = _PATIENCE, **arguments: Any) -> Json | None:
    """Return None where no keeper answers."""
    return unix_sockets.ask(folder(port) / SOCKET, timeout, {"do": do, **arguments})


def view(port: int) -> View | None:
    """Return None unless both the keeper and HAProxy are there."""
    reply = _ask(port, "view", timeout=3)
    return storage.decode(View, reply) if reply and reply["pid"] else None


def _setup(plan: "Plan", secrets: Mapping[str, str]) -> "Setup":
    from launcher.door.configuration import Setup
    from launcher.plan import guard

    assert plan.door
    try:
        pem = "\n".join(Path(path).read_text("latin-1") for path in (plan.door.certificate, plan.door.key_file) if path)
    except OSError as error:
        raise ConfigError(f"The door cannot read {error.filename}: {error.strerror}.") from None
    if guard.checks_keys(plan) and not plan.has_roles:  # The engine checks every request itself.
        return Setup(plan.door, plan.host, pem)
    key = plan.api_key(dict.fromkeys((secret.key for secret in plan.secrets), "") | dict(secrets))
    unknown = "unknown" if plan.has_api_key else ""  # A key that was not found again lets nobody in.
    return Setup(plan.door, plan.host, pem, storage.digest(os.fsencode(key)) if key else unknown, plan.has_roles)


def _ensure_keeper(port: int, name: str) -> None:
    """Its socket is open before it runs, so a refused connection means that there is none."""
    from launcher.door import history
    from launcher.host import owners

    with storage.locked(folder(port), patience=_PATIENCE):
        with suppress(ConnectionError, FileNotFoundError), unix_sockets.connect_to(folder(port) / SOCKET, _PATIENCE):
            return
        env = {key: value for key, value in os.environ.items() if not key.startswith(("NOTIFY_SOCKET", "DOOR_"))}
        env |= {processes.MARKER: lease_id(port), "LAUNCH_STATE": str(storage.state_dir())}
        log = storage.open_append(history.log_path(port))
        argv = [sys.executable, "-P", "-Xutf8", "-m", "launcher.door.main", str(port)]
        with open(log, "ab"), open(os.devnull) as nothing, unix_sockets.listen_at(folder(port) / SOCKET) as listener:
            owners.start_daemon(name, argv, env, nothing.fileno(), log, listener.fileno())


def _end_outdated_keeper(port: int) -> None:
    """End a keeper from before an upgrade. HAProxy serves on, until the next keeper has put a new one in its place."""
    from launcher.door.configuration import CODE

    if (reply := _ask(port, "view", timeout=3)) and reply.get("keeper_code") != CODE:
        keeper = processes.Identity.of(reply["keeper_pid"])
        began = time.monotonic()
        while keeper in processes.family(lease_id(port), ()):
            processes.kill([keeper], began)
            time.sleep(0.01)


def _open(plan: "Plan", port: int, setup: "Setup", is_revival: bool) -> None:
    from launcher.door import history

    for timeout in (_PATIENCE / 2, _PATIENCE):
        _ensure_keeper(port, plan.name)
        if _ask(port, "open", timeout, setup=setup, name=plan.name, is_revival=is_revival):
            return
        for process in processes.family(lease_id(port), ()):
            process.signal(signal.SIGCONT)
    raise Busy(f"The door on port {port} does not answer. See {history.log_path(port)}.")


def ensure_open(plan: "Plan", port: int, secrets: Mapping[str, str]) -> None:
    """Open the door, repair it, or give it this whole Plan's settings, without failing a request."""
    setup, is_new = _setup(plan, secrets), not folder(port).exists()
    storage.make_dir(folder(port))
    _end_outdated_keeper(port)
    try:
        _open(plan, port, setup, is_revival=False)
    except LaunchError:
        if is_new and not view(port):
            close(port)
        raise


def revive(plan: "Plan", port: int, secrets: Mapping[str, str]) -> None:
    """A supervisor calls this when it finds the keeper dead. A door that was closed stays closed."""
    with suppress(FileNotFoundError):
        _open(plan, port, _setup(plan, secrets), is_revival=True)


def steer(port: int, server: Server, force: bool = False, cuts: bool = False) -> Standing | None:
    """Admit or withdraw an engine, and with `cuts` end the requests that it still has. None without a keeper."""
    reply = _ask(port, "steer", server=server, insist=force, cuts=cuts)
    return storage.decode(Standing, reply) if reply and reply["is_set_up"] and reply["pid"] else None


def claim_death(port: int, died_at: float) -> bool:
    """Return true for the first of the replicas' supervisors to ask, so that one death is one page."""
    try:
        (folder(port) / f"died-{died_at}").touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True


def refuse(port: int, refusing: bool) -> None:
    """While no engine is admitted or starting, requests get their 503 at once. Under a hold they do anyway."""
    mark = folder(port) / REFUSING
    with suppress(FileNotFoundError):
        if refusing:
            mark.touch()
        else:
            mark.unlink()
    _ask(port, "refuse", timeout=3)


def close(port: int) -> None:
    """Returns when no process or lease is left. It needs none of the door's files."""
    import shutil
    from contextlib import ExitStack

    from launcher.host import leases

    with ExitStack() as lock:
        with suppress(OSError):  # This keeps a supervisor from reviving the door meanwhile.
            lock.enter_context(storage.locked(folder(port), patience=_PATIENCE))
        _ask(port, "close", timeout=5)
        processes.kill_family(lease_id(port))
        shutil.rmtree(folder(port), ignore_errors=True)
    leases.release(lease_id(port))
