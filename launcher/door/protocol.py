"""x"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from launcher import storage
from launcher.host import processes
from launcher.state.runs import names_in

if TYPE_CHECKING:
    pass

SOCKET, REFUSING = "keeper.sock", "refusing"


@dataclass(frozen=True)
class View:
    """The counters are since the door opened."""

    pid: int  # This is HAProxy's pid, not the keeper's.
    keeper_pid: int
    waiting: int = 0
    waited: int = 0
    waited_seconds: float = 0
    failed: int = 0
    died_at: float = 0  # The last time that HAProxy died.
    cut: int | None = None  # HAProxy had this many requests then, if that is known.


@dataclass(frozen=True)
class Server:
    """An engine, as the door knows it."""

    run_id: str
    address: str
    port: int
    tls: bool = False
    is_admitted: bool = False
    process: processes.Identity | None = None  # Only an engine on this machine has a process.

    @property
    def name(self) -> str:
        return f"{storage.digest([self.run_id, self.address])[:12]}-{self.port}"


def folder(port: int) -> Path:
    return storage.state_dir() / "doors" / str(port)


def lease_id(port: int) -> str:
    """This is also the marker of the door's processes."""
    return f"door-{port}-{storage.digest(str(storage.state_dir()))[:12]}"


def ports() -> list[int]:
    """Return the doors of this state folder, open or dead."""
    return sorted(int(name) for name in names_in("doors") if name.isdecimal())
