"""Who holds which GPUs and ports: one folder per host, shared by all users and state folders."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from launcher import storage, units
from launcher.errors import LaunchError
from launcher.host.processes import Identity, boot_id, user_name

LOCK_PATIENCE = 30  # It is held for milliseconds, so only a suspended command takes this long.
_LARGEST_FILE = 2**20


@dataclass(frozen=True)
class Lease:
    """A claim on ports and GPUs, which counts while one of its holders lives."""

    id: str
    name: str
    group: str  # The group is the head's run, since a node run has an id of its own.
    gpus: tuple[str, ...] = ()
    ports: tuple[int, ...] = ()
    share: float | None = None  # This is the memory fraction of a run that shares its GPUs.
    holders: tuple[Identity, ...] = ()  # The supervisor comes first, and stops its run on SIGTERM.
    loading: bool = False
    # A reservation keeps a displaced run's place, and yields only to the process that holds it.
    is_reservation: bool = False
    kept_until: float = 0  # The lease lasts through the gap in which a node run restarts.
    user: str = field(default_factory=user_name)
    since: str = field(default_factory=units.timestamp)
    boot: str = field(default_factory=boot_id)
    state_dir: str = ""  # The run's records are in this folder.

    @property
    def live(self) -> bool:
        return self.boot == boot_id() and (time.time() < self.kept_until or any(p.alive for p in self.holders))

    def __str__(self) -> str:
        elsewhere = f", LAUNCH_STATE={self.state_dir}" if self.state_dir not in ("", str(storage.state_dir())) else ""
        return f"{self.name} (user {self.user}, since {units.clock(self.since)}{elsewhere})"


def folder() -> Path:
    return Path(os.environ.get("LAUNCH_LEASES") or "/tmp/launch-leases")


def _make_folder() -> None:
    with suppress(FileExistsError):
        folder().mkdir(parents=True)
        folder().chmod(0o1777)


@contextmanager
def locked() -> Iterator[None]:
    """This lock is held from looking at the leases to writing one, so that two launches never choose the same."""
    _make_folder()
    with storage.locked(folder(), patience=LOCK_PATIENCE):
        yield


def _read(path: Path) -> Lease | None:
    """Return None for what is no lease. Anyone can write here, so a stray file must not stop a launch."""
    with suppress(OSError, LaunchError, ValueError):
        if path.is_file() and path.stat().st_size < _LARGEST_FILE:
            lease = storage.load(Lease, path)
            return lease if lease.id == path.stem and units.clock(lease.since) else None
    return None


def _files() -> Iterator[Path]:
    return folder().glob("[!.]*.json")


def _stored() -> Iterator[Lease]:
    return filter(None, map(_read, _files()))


def damaged() -> list[Path]:
    """They count for nothing. A live run's supervisor writes its own again at the next health check."""
    return [path for path in _files() if not _read(path) and path.exists()]


def live() -> list[Lease]:
    return sorted((lease for lease in _stored() if lease.live), key=lambda lease: lease.since)


def write(lease: Lease) -> None:
    _make_folder()
    lease = replace(lease, state_dir=lease.state_dir or str(storage.state_dir()))
    storage.write_json(folder() / f"{lease.id}.json", lease, mode=0o644, durable=False)


def exists(lease_id: str) -> bool:
    return _read(folder() / f"{lease_id}.json") is not None


def release(lease_id: str) -> None:
    with suppress(OSError):  # Another user's file stays, and counts for nothing once its processes are gone.
        (folder() / f"{lease_id}.json").unlink()


def discard_lapsed() -> None:
    for lease in _stored():
        if not lease.live:
            release(lease.id)
