"""A row of `status`. The functions read its JSON, which may come from a host with another version."""

from dataclasses import dataclass, field

from launcher.state.runs import SERVING
from launcher.state.status import Process, State, Status
from launcher.storage import Json

_OF_A_PROCESS = ("name", "pid", "state", "node", "gpus")
_OF_A_REPLICA = (
    "run_id", "state", "reason", "cause", "url", "restarts", "crashes", "health", "host_memory", "gpus", "processes",
    "standby", "downtime",
)  # fmt: skip


@dataclass(frozen=True)
class RunInfo:
    """A row of `launch status`. Behind a door, `url` is the door's."""

    name: str
    run_id: str
    state: State
    url: str = ""
    reason: str = ""
    phase: str = ""
    restarts: int = 0
    gpus: tuple[int, ...] = ()
    processes: tuple[Process, ...] = ()
    supervisor_pid: int | None = None
    started_at: str = ""
    ready_at: str | None = None
    health: Json | None = None
    warnings: dict[str, str] = field(default_factory=dict)
    hold: Json | None = None
    door: Json | None = None
    replicas: tuple[Json, ...] = ()
    is_new: bool = False  # The call that returned this has started it.
    cause: str | None = None
    serving: bool | None = None
    standby: Json | None = None
    downtime: Json | None = None
    host_memory: Json | None = None
    crashes: int = 0
    changed_files: tuple[str, ...] = ()
    overrides: tuple[str, ...] = ()
    probation: Json | None = None

    @classmethod
    def of(cls, status: Status) -> "RunInfo":
        """Describe one run by itself."""
        stored = status.to_json()
        shared = {name: getattr(status, name) for name in cls.__dataclass_fields__ if hasattr(status, name)}
        plain: Json = {
            "supervisor_pid": status.supervisor and status.supervisor.pid,
            "processes": tuple(
                Process(**{key: getattr(one, key) for key in _OF_A_PROCESS}) for one in status.processes
            ),
            "standby": status.standby and {key: stored["standby"][key] for key in ("kind", "state", "memory")},
            "downtime": stored.get("downtime"),
            "host_memory": stored.get("host_memory"),
        }
        return cls(**shared | plain)

    def to_json(self) -> Json:
        left_out = ("is_new",) if self.door else ("is_new", "door", "replicas")
        fields = {key: value for key, value in vars(self).items() if key not in left_out}
        processes = (process.to_json() for process in self.processes)
        return fields | {"processes": [{key: one[key] for key in _OF_A_PROCESS if key in one} for one in processes]}

    def as_replica(self, number: int, share: float | None) -> Json:
        fields = self.to_json()
        return {key: fields[key] for key in _OF_A_REPLICA} | {"replica": number, "share": share}


def replicas(row: Json) -> list[Json]:
    return list(row.get("replicas") or ())


def health(row: Json) -> Json:
    """The result is empty unless the run is up, since the last reading stays in a status."""
    return dict(row.get("health") or {}) if row["state"] in SERVING else {}


def host_memory(row: Json) -> Json:
    return dict(row.get("host_memory") or {}) if row["state"] in SERVING else {}


def is_serving(row: Json) -> bool | None:
    """Return whether tokens come back. None for a degraded run whose supervisor is gone, or too old to say."""
    if row.get("door") and not row["door"]["pid"]:
        return False
    if copies := [is_serving(replica) for replica in replicas(row)]:
        return True if any(copies) else None if None in copies else False
    found = health(row)
    if row["state"] not in SERVING or found.get("asleep"):
        return False
    return bool(found["serving"]) if "serving" in found else True if row["state"] == "ready" else None
