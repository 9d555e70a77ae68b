"""A run is a folder of plain files: what was asked for, how it stands, what happened, and the logs."""

import json
import os
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher import storage, units
from launcher.errors import ConfigError, LaunchError
from launcher.host.processes import Identity
from launcher.state.status import Status
from launcher.storage import Json

if TYPE_CHECKING:
    from launcher.plan.model import Plan
    from launcher.plan.placement import Placement

ENDED = ("stopped", "failed")
SERVING = ("ready", "degraded")
RETURNS = ("rollback", "ensure", "restore")  # These verbs bring back a Plan that should have been serving all along.
DOOR_DIED = "door died"  # This names an event.
ROLLED_BACK = "rolled back"  # So does this, which marks a run that has served as not good.
_RESERVE_BYTES = 2**15  # Given back at the end, so that even a full disk has room for how a run ended.
_MOST_EVENTS_READ = 50 * 2**20
_EVENT_FIELDS: dict[str, dict[str, type | tuple[type, ...]]] = {
    "state": {"state": str},
    "serving": {"serving": (bool, type(None))},
    "process started": {"process": str, "pid": int},
    "process ended": {"process": str, "pid": int},
    DOOR_DIED: {"reason": str, "died_at": (int, float)},
    ROLLED_BACK: {"reason": str},
    "downtime": {"seconds": (int, float), "phases": dict},
}
_MOST_WAITING = 10_000


def _is_whole(event: Json) -> bool:
    """Return whether it has what its readers go by."""
    try:
        datetime.fromisoformat(event["at"])
        fields = {"event": str} | _EVENT_FIELDS.get(event["event"], {})
        return all(isinstance(event[name], kind) for name, kind in fields.items())
    except (KeyError, TypeError, ValueError):
        return False


def new_id() -> str:
    """The ids sort by time, in UTC."""
    now = time.time()
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(now))}-{int(now % 1 * 1000):03}{os.urandom(2).hex()}"


def identity(data: Json | None) -> Identity | None:
    return Identity(**data) if data else None


@dataclass(frozen=True)
class Run:
    """A run's folder in the state folder."""

    id: str

    @property
    def dir(self) -> Path:
        return storage.state_dir() / "runs" / self.id

    @property
    def exists(self) -> bool:
        return (self.dir / "status.json").exists()

    @property
    def marker(self) -> str:
        return f"{self.id}/"

    @cached_property
    def record(self) -> Json:
        return storage.read_json(self.dir / "record.json")

    @cached_property
    def plan(self) -> "Plan":
        from launcher.plan.model import Plan

        return storage.decode(Plan, self.read_record().plan)

    @cached_property
    def placement(self) -> "Placement":
        from launcher.plan.placement import Placement

        return storage.decode(Placement, self.read_record().placement)

    def log(self, program: str) -> Path:
        return self.dir / f"{program}.log"

    def status(self) -> Json:
        """Return the file as it is, for rendering. Decisions go by `read_status`."""
        return storage.read_json(self.dir / "status.json")

    def read_status(self) -> Status:
        return Status.from_json(self.status(), self.dir / "status.json")

    def read_record(self) -> "Record":

        return storage.decode(Record, self.record, self.dir / "record.json")

    @cached_property
    def setup(self) -> "Plan":
        """Return the whole Plan, of which a run behind a door executes one replica."""
        from launcher.plan.model import Plan

        return storage.decode(Plan, self.record["setup"]) if self.record.get("setup") else self.plan

    def create(self, record: Json, **status: Any) -> None:
        """Create the run's folder, whole or not at all."""
        head = {"run_id": self.id, "name": record["name"], "started_at": units.timestamp()}
        try:
            storage.write_text(self.dir / ".reserve", " " * _RESERVE_BYTES, durable=False)
            storage.write_json(self.dir / "record.json", head | record)
            os.close(storage.open_append(storage.state_dir() / "live" / self.id))
            self.write_status(head | {"state": "starting", "reason": "", "restarts": 0, "processes": [], **status})
        except OSError:
            import shutil

            shutil.rmtree(self.dir, ignore_errors=True)
            raise

    def write_status(self, status: Status | Json) -> None:
        status = status.to_json() if isinstance(status, Status) else status
        if has_ended := status["state"] in ENDED:
            (self.dir / ".reserve").unlink(missing_ok=True)
        storage.write_json(self.dir / "status.json", status, makes_folder=False)  # A deleted run stays deleted.
        if has_ended:
            (storage.state_dir() / "live" / self.id).unlink(missing_ok=True)

    def events(self) -> list[Json]:
        files = (self.dir / "events.jsonl.1", self.dir / "events.jsonl")
        return [event for file in files for event in storage.read_lines(file, _MOST_EVENTS_READ) if _is_whole(event)]

    def whole(self) -> Json:
        evidence = sorted(map(str, self.dir.glob("evidence/*.json")))
        return self.record | self.status() | {"dir": str(self.dir), "events": self.events(), "evidence": evidence}


def names_in(folder: str) -> list[str]:
    try:
        return sorted(name for name in os.listdir(storage.state_dir() / folder) if name[0] != ".")
    except FileNotFoundError:
        return []


def unfinished() -> list[Run]:
    """Return runs that have not recorded an end, oldest first. Their processes may be gone all the same."""
    return [run for run in map(Run, names_in("live")) if run.exists]


def newest_first() -> Iterator[tuple[Run, Json]]:
    for run in map(Run, reversed(names_in("runs"))):
        with suppress(OSError, LaunchError):  # One damaged folder must not hide the rest.
            status = run.status()
            Status.from_json(status)
            yield run, status


def find(text: str) -> Run:
    """Find a run by id, by a unique start or end of one, or by name: its live run, else its newest."""
    ids = names_in("runs")
    if text in ids:
        return Run(text)
    for run in reversed(unfinished()):  # Live runs come first, since ids go by a clock that may have been set back.
        with suppress(OSError, LaunchError):
            if run.read_status().name == text:
                return run
    if named := next((run for run, status in newest_first() if status["name"] == text), None):
        return named
    matches = [run_id for run_id in ids if len(text) > 3 and (run_id.startswith(text) or run_id.endswith(text))]
    if len(matches) != 1:
        problem = f"{len(matches)} runs match" if matches else "There is no run"
        raise ConfigError(f"{problem} {text!r}. `launch runs` lists them.")
    return Run(matches[0])


@dataclass(frozen=True)
class Record:
    """What was asked for. It is written once, when the run is created."""

    run_id: str
    name: str
    started_at: str
    user: str
    uid: int
    host: str
    lease_id: str
    plan: Json  # Run.plan decodes this, with imports that `status` does without.
    placement: Json
    verb: str = "up"
    launcher_version: str = ""
    group: str = ""  # The group is the head's run, since a node run has an id of its own.
    origin: str = ""  # The origin is the head's host and state folder.

    replaces: tuple[str, ...] = ()  # These are ids of leases.
    overlaps: tuple[str, ...] = ()  # The run starts beside these of them, and does not wait.
    previous: tuple[str, ...] = ()  # A rollback returns to the Plans of these runs.
    plan_of: str = ""  # A repeat names the run whose Plan it has.
    terms: Json | None = None  # `verify.terms` reads this.
    follow_up: bool = False  # Its first `ready` and its end may make another step due.
    foreground: bool = False
    owner: Identity | None = None  # An arm's owner is its sweep, with which it ends.
    measured: bool = False
    lingers: bool = False  # A node keeps its lease through a restart.

    # Behind a door:
    replica: int = 0
    door_port: int = 0
    door_url: str = ""

    engine: Json = field(default_factory=dict)
    gpu_details: tuple[Json, ...] = ()
    driver: str | None = None
    layers: tuple[Json, ...] | None = None
    settings: dict[str, Json] | None = None
    git: Json | None = None
    warnings: tuple[str, ...] | None = None

    @property
    def is_node_run(self) -> bool:
        """Return whether this is one program of a run whose head is another machine."""
        return self.verb == "part"


class Journal:
    """Events wait in memory until `flush`, which another thread may call."""

    def __init__(self, run: Run) -> None:
        self._path = run.dir / "events.jsonl"
        self._waiting: deque[dict[str, Any]] = deque(maxlen=_MOST_WAITING)

    def add(self, event: str, **facts: Any) -> None:
        self._waiting.append({"event": event, "at": units.timestamp(), **facts})

    def flush(self) -> None:
        if not self._waiting:
            return
        with (
            suppress(OSError),
            open(storage.open_append(self._path, makes_folder=False), "a") as file,
        ):  # The disk is full, so try again later.
            if self._ends_mid_line():
                file.write("\n")
            while self._waiting:
                print(json.dumps(self._waiting[0], default=repr), file=file, flush=True)
                self._waiting.popleft()

    def _ends_mid_line(self) -> bool:
        with self._path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            return size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"


def readable(among: Iterable[Run]) -> list[Run]:
    """A run with a damaged record keeps its lease, and so its place, until it is stopped."""
    found = []
    for run in among:
        with suppress(LaunchError, OSError, TypeError):
            run.read_record()
            found += [run] if run.plan else []
    return found
