"""What was asked for. `record.json` is written once, and also holds the Plan and the Placement."""

from dataclasses import dataclass, field

from launcher.host.processes import Identity
from launcher.storage import Json


@dataclass(frozen=True)
class Record:
    run_id: str
    name: str
    started_at: str
    user: str
    uid: int
    host: str
    lease_id: str
    plan: Json  # decoded by Run.plan, which takes imports that `status` does without
    placement: Json
    verb: str = "up"
    launcher_version: str = ""
    group: str = ""  # the run that it serves; a node's part of a run has an id of its own
    origin: str = ""  # the host and state folder of that run

    replaces: tuple[str, ...] = ()  # leases
    overlaps: tuple[str, ...] = ()  # those of them that it starts beside, and does not wait for
    previous: tuple[str, ...] = ()  # runs whose Plans a rollback returns to
    plan_of: str = ""  # the run whose Plan this repeats
    managed: bool = False  # by an intent or a sweep
    follow_up: bool = False  # its first `ready` and its end may make another step due
    foreground: bool = False
    owner: Identity | None = None  # a sweep, with which it ends
    measured: bool = False
    lingers: bool = False  # a node keeps its lease through a restart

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
