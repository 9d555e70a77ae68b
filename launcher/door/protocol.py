"""What a door's keeper and its callers say to each other, and where they find each other."""

from dataclasses import dataclass, field
from pathlib import Path

from launcher import storage
from launcher.host import processes
from launcher.state.runs import names_in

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
    shares: dict[str, float] = field(default_factory=dict)  # Each run has this share of the last minute's requests.


@dataclass(frozen=True)
class Server:
    """An engine, as its supervisor describes it to the door."""

    run_id: str
    address: str
    port: int
    tls: bool = False
    is_admitted: bool = False
    process: processes.Identity | None = None  # Only an engine on this machine has a process.
    setup: str = ""  # Engines with the same digest here should be equally fast.
    sample_seconds: tuple[float, ...] = ()  # Its latest answers to one and the same request took this long.
    load: float = 0  # It had this many requests at its last check.
    has_garbage: bool = False

    @property
    def name(self) -> str:
        return f"{storage.digest([self.run_id, self.address])[:12]}-{self.port}"


@dataclass(frozen=True)
class Standing:
    """How an engine stands at the door."""

    in_flight: int = 0  # This is counted only for an engine that has been withdrawn.
    has_sibling: bool = False  # Another engine is admitted.
    has_sound_sibling: bool = False  # Another one's answers are no garbage.
    failed: int = 0  # This many requests have failed since the door opened.
    trouble: str = ""  # The door avoids the engine, or is full.


def folder(port: int) -> Path:
    return storage.state_dir() / "doors" / str(port)


def lease_id(port: int) -> str:
    """This is also the marker of the door's processes."""
    return f"door-{port}-{storage.digest(str(storage.state_dir()))[:12]}"


def ports() -> list[int]:
    """Return the doors of this state folder, open or dead."""
    return sorted(int(name) for name in names_in("doors") if name.isdecimal())
