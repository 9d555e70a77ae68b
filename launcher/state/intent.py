"""What should run under each name, and what to go back to. An operation is one write of this, under the lock."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from launcher import storage
from launcher.errors import Damaged, LaunchError
from launcher.state.runs import Run, names_in, unfinished
from launcher.storage import Json

if TYPE_CHECKING:
    from launcher.plan.model import Plan

TO_START = ""
_LOCK_PATIENCE = 20  # It is held for milliseconds, so only a suspended command takes this long.
_holding = threading.local()


@dataclass(frozen=True)
class Probation:
    """The time in which a change that fails its clients is rolled back by itself."""

    seconds: float
    usual_share: float = 0  # The predecessor failed this share of its requests.
    until: float = 0  # The time begins once every replica serves.
    fallback: "tuple[Intent, ...]" = ()  # The intent's own then moves here, where it reserves nothing.

    def is_running(self, now: float) -> bool:
        """A clock that is set far back must not prolong it."""
        return self.until - 2 * self.seconds <= now < self.until


@dataclass(frozen=True)
class Intent:
    """What should run under a name, and what to return to if that fails."""

    name: str
    run_id: str  # Its record holds the Plan.
    wanted: bool = True
    root: str = ""
    retried_at: float = 0
    id: str = ""  # The operation that writes an intent chooses its id, and later steps keep that.
    runs: tuple[str, ...] = ()  # Each replica has a run, or TO_START. A live run that no intent lists has to stop.
    verb: str = "up"
    door_port: int = 0
    # This is the Plan where no run was started for it, as when replicas were only taken away.
    setup: Json | None = None
    proven: bool = False  # Its Plan has been ready.
    losses: int = 0  # The candidate has been lost to a reboot this often.
    # What it displaces, until it has been ready. The wanted ones are the fallbacks, and their `runs` may still serve.
    # Each counts only while that name's own file has the same id, so that a later operation on the name wins.
    fallback: "tuple[Intent, ...]" = ()
    restores: "tuple[Intent, ...]" = ()  # These are to be written under their own names, and count in the same way.
    replaced_by: str = ""
    stop_reason: str = ""  # The runs of this name that have to stop are given this reason.
    stop_now: bool = False
    failure: str = ""  # This is why the operation before this one was rolled back.
    failed_run: str = ""
    retries: int = 0  # `ensure` has tried this often since a run last served.
    probation: Probation | None = None

    @property
    def run(self) -> Run:
        return Run(self.run_id)

    @property
    def plan(self) -> "Plan":
        from launcher.plan.model import Plan

        return storage.decode(Plan, self.setup) if self.setup else self.run.setup

    def with_run(self, replica: int, run_id: str) -> "Intent":
        runs = tuple(run_id if at == replica else other for at, other in enumerate(self.runs))
        return replace(self, run_id=run_id, runs=runs, setup=None)

    def write(self) -> None:
        storage.write_json(_path(self.name), self)

    def withdraw(self) -> None:
        """Store it as stopped, even on a full disk: a rename needs no space."""
        try:
            replace(self, wanted=False, runs=(), fallback=(), probation=None).write()
        except OSError:
            _path(self.name).replace(_path(self.name, "stopped"))


def _path(name: str, suffix: str = "json") -> Path:
    return storage.state_dir() / "intents" / f"{name}.{suffix}"


@contextmanager
def lock() -> Iterator[None]:
    """For reading and writing intents, and creating runs. Never hold it across ssh, an inquiry or a wait."""
    if getattr(_holding, "lock", False):
        yield
        return
    with storage.locked(storage.make_dir(storage.state_dir()), patience=_LOCK_PATIENCE):
        _holding.lock = True
        try:
            yield
        finally:
            _holding.lock = False


def read(name: str) -> Intent | None:
    """Raises where the name's file cannot be read."""
    if "/" in name or len(name) >= 200:
        return None
    for suffix in ("json", "stopped"):
        with suppress(FileNotFoundError, PermissionError):
            found = storage.load(Intent, path := _path(name, suffix))
            if found.name != name:
                raise Damaged(f"{path} is damaged (it is about {found.name}).")
            if not found.id:  # Version 0.1 wrote no id.
                found = replace(found, id=found.run_id, runs=(found.run_id,) if found.wanted else ())
            if suffix == "stopped":
                found = replace(found, wanted=False, id=f"{found.id} stopped", runs=(), fallback=(), restores=())
            return found if found.run.dir.exists() else None
    return None


def of(name: str) -> Intent | None:
    with suppress(LaunchError):
        return read(name)
    return None


def end_probation(name: str) -> None:
    """One that has yet to begin is part of a change under way, and stays."""
    with lock():
        if (stored := of(name)) and stored.probation and not stored.fallback:
            replace(stored, probation=None).write()


def forget(name: str) -> None:
    _path(name).unlink(missing_ok=True)


def names() -> list[str]:
    return list(dict.fromkeys(name.rpartition(".")[0] for name in names_in("intents")))


def every() -> list[Intent]:
    return list(filter(None, map(of, names())))


def damage() -> dict[str, str]:
    """Say, by name, what is wrong with the files that cannot be read."""
    found = {}
    for name in names():
        try:
            read(name)
        except LaunchError as error:
            found[name] = f"{error} `launch {name}` or `launch stop {name}` writes it anew."
    return found


def promised_ports() -> set[int]:
    """Return the ports that are chosen, but perhaps without a lease: a door that is not open, and an engine whose node
    has yet to start it.
    """
    found = {entry.door_port for entry in every() if entry.wanted}
    for run in unfinished():
        with suppress(LaunchError, OSError, TypeError, ValueError):  # A damaged record blocks no other run.
            found.add(int(run.placement.port))
    return found


def has_door(name: str) -> bool:
    stored = of(name)
    return bool(stored and stored.wanted and stored.door_port)
