"""A run is a folder of plain files: what was asked for, how it stands, what happened, and the logs."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher import storage, units
from launcher.errors import ConfigError, LaunchError
from launcher.host.processes import Identity
from launcher.records.status import Status
from launcher.storage import Json

if TYPE_CHECKING:
    from launcher.plan.model import Plan
    from launcher.plan.placement import Placement
    from launcher.records.record import Record

ENDED = ("stopped", "failed")
SERVING = ("ready", "degraded")
DOOR_DIED = "door died"  # an event
_RESERVE_BYTES = 2**15  # given back at the end, so that even a full disk has room for how a run ended
_MOST_EVENTS_READ = 50 * 2**20
_EVENT_FIELDS: dict[str, dict[str, type | tuple[type, ...]]] = {
    "state": {"state": str},
    "serving": {"serving": (bool, type(None))},
    "process started": {"process": str, "pid": int},
    "process ended": {"process": str, "pid": int},
    DOOR_DIED: {"reason": str, "died_at": (int, float)},
    "downtime": {"seconds": (int, float), "phases": dict},
}


def _is_whole(event: Json) -> bool:
    """Whether it has what its readers go by."""
    try:
        datetime.fromisoformat(event["at"])
        fields = {"event": str} | _EVENT_FIELDS.get(event["event"], {})
        return all(isinstance(event[name], kind) for name, kind in fields.items())
    except (KeyError, TypeError, ValueError):
        return False


def new_id() -> str:
    """Sorts by time, in UTC."""
    now = time.time()
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(now))}-{int(now % 1 * 1000):03}{os.urandom(2).hex()}"


def identity(data: Json | None) -> Identity | None:
    return Identity(**data) if data else None


@dataclass(frozen=True)
class Run:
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
        """The file as it is, for rendering. Decisions go by `read_status`."""
        return storage.read_json(self.dir / "status.json")

    def read_status(self) -> Status:
        return Status.from_json(self.status(), self.dir / "status.json")

    def read_record(self) -> "Record":
        from launcher.records.record import Record

        return storage.validate(Record, self.record, self.dir / "record.json")

    @cached_property
    def setup(self) -> "Plan":
        """The whole Plan, of which a run behind a door executes one replica."""
        from launcher.plan.model import Plan

        return storage.decode(Plan, self.record["setup"]) if self.record.get("setup") else self.plan

    def create(self, record: Json, **status: Any) -> None:
        """Whole or not at all."""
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
        storage.write_json(self.dir / "status.json", status)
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
    """Runs that have not recorded an end, oldest first. Their processes may be gone all the same."""
    return [run for run in map(Run, names_in("live")) if run.exists]


def newest_first() -> Iterator[tuple[Run, Json]]:
    for run in map(Run, reversed(names_in("runs"))):
        with suppress(OSError, LaunchError):  # one damaged folder must not hide the rest
            status = run.status()
            Status.from_json(status)
            yield run, status


def find(text: str) -> Run:
    """By id, by a unique start or end of one, or by name: its live run, else its newest."""
    ids = names_in("runs")
    if text in ids:
        return Run(text)
    for run in reversed(unfinished()):  # first, since ids go by a clock that may have been set back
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
