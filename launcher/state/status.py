"""How a run stands. `status.json` and the supervisor's replies are renderings of this."""

from dataclasses import asdict, dataclass, field
from enum import StrEnum, auto

from launcher import storage, units
from launcher.host.processes import Identity
from launcher.storage import Json

# These fields are stored under another key. `runs RUN --json` merges the status with the record, which has `warnings`.
_STORED_AS = {
    "warnings": "live_warnings",
    "is_prewarming": "is_ahead",
    "restart_reason": "hopeless",
    "standby_processes": "spares",
}
_PROCESS_LISTS = ("processes", "standby_processes")
LEAST_ERRORS = 10  # Fewer failed requests than this prove nothing.
SAMPLES_COMPARED = 3
_NULLABLE = ("supervisor", "model_revision")


class State(StrEnum):
    STARTING = auto()
    READY = auto()
    DEGRADED = auto()
    RESTARTING = auto()
    STOPPING = auto()
    STOPPED = auto()
    FAILED = auto()


class Cause(StrEnum):
    """Why a run left `ready`, or never got there. `reason` says it in words."""

    ASKED = auto()
    EXITED = auto()
    KILLED = auto()  # The signal was not ours.
    NO_TOKEN = auto()
    TIMED_OUT = auto()
    GATE = auto()  # A hook, a log gate or the warm-up has failed.
    REFUSED = auto()  # Its answers have failed the checks.
    BUSY = auto()  # The cause may pass by itself.
    LOST = auto()  # The processes went with their supervisor, as in a reboot.
    ABANDONED = auto()
    OTHER = auto()

    @classmethod
    def _missing_(cls, value: object) -> "Cause":
        return cls.OTHER  # A later version may know more causes.


@dataclass(frozen=True)
class Process:
    """One program of a run, as it stands."""

    name: str
    state: str = "stopped"  # The others are starting, ready and stopping.
    pid: int | None = None
    started: float = 0
    log_offset: int = 0
    identity: Identity | None = None
    family: tuple[Identity, ...] = ()
    slot: int = 0  # A rank and its standby take turns in two.
    # Of a program on another node:
    node: str = ""
    gpus: tuple[int, ...] = ()
    machine: Json | None = None
    part_id: str = ""
    part_offset: int = 0
    extra: Json = field(default_factory=dict)

    def to_json(self) -> Json:
        fields = asdict(self)
        absent = ("identity", "family") if self.node else ("node", "gpus", "machine", "part_id", "part_offset")
        if not self.slot:
            del fields["slot"]
        unsaid = (*absent, "extra")
        return self.extra | {key: value for key, value in fields.items() if key not in unsaid}


@dataclass(frozen=True)
class StandbyStatus:
    """The standby that waits beside the engine."""

    kind: str
    state: str  # It is preparing, ready or none.
    memory: int = 0  # This is host memory, in bytes.
    installation: str = ""  # This is the signature of what a sleeper has loaded.


@dataclass(frozen=True)
class Downtime:
    """The latest gap from a last token to the next first one."""

    seconds: float
    phases: dict[str, float]
    total: float = 0  # This sums all downtime of the run.


@dataclass(frozen=True)
class Cut:
    """The latest stop or restart that could not wait for all requests."""

    at: float
    requests: int
    why: str


@dataclass(frozen=True)
class HostMemory:
    """A run's use of host memory, in bytes."""

    used: int  # The run's processes hold this much, without the files that they have mapped.
    at_start: int
    available: int
    limit: int  # The limit is the machine's, or a control group's.
    node: str = ""

    def in_words(self) -> str:
        used, at_start, available, limit = map(units.gib, (self.used, self.at_start, self.available, self.limit))
        return f"{used} in use ({at_start} at the start), {available} of {limit} left"


@dataclass(frozen=True)
class Shape:
    """What a typical request of a run's clients is like."""

    requests: int  # The means are over this many.
    input_tokens: int
    output_tokens: int
    concurrency: int  # A typical request was one of this many in the engine.
    cached_share: float | None  # This share of the prompt tokens came from the prefix cache, if there is one.

    def in_words(self) -> str:
        cached = "" if self.cached_share is None else f", {self.cached_share:.0%} of prompt tokens cached"
        lengths = f"{self.input_tokens:,} tokens in and {self.output_tokens:,} out"
        return f"{lengths}, {self.concurrency} at once{cached} (the means of {self.requests:,} requests)"


@dataclass(frozen=True)
class Traffic:
    """What clients have asked of a run. It holds none of their text."""

    requests: int = 0
    errors: int = 0
    longest_prompt: int = 0  # Some prompt had at least this many tokens.
    has_tool_calls: bool = False
    adapters: tuple[str, ...] = ()
    shape: Shape | None = None
    totals: dict[str, float] = field(default_factory=dict)  # The shape is made from these, which add up over runs.

    @property
    def mostly_fails(self) -> bool:
        return self.errors >= LEAST_ERRORS and 2 * self.errors > self.requests


@dataclass(frozen=True)
class Status:
    """How a run stands, or how it ended. Its supervisor keeps this up to date."""

    run_id: str
    name: str
    started_at: str
    state: State
    reason: str = ""
    cause: Cause | None = None
    phase: str = ""
    restarts: int = 0
    processes: tuple[Process, ...] = ()
    url: str = ""
    gpus: tuple[int, ...] = ()
    ready_at: str | None = None  # Only the first time is kept.
    ended_at: str | None = None
    # There is one warning for each kind, and none changes the state.
    warnings: dict[str, str] = field(default_factory=dict)

    starter: Identity | None = None
    supervisor: Identity | None = None
    launcher_version: str = ""
    streak: int = 0
    failing: bool = False  # The stop under way ends as `failed`.
    waiting: bool = False  # A hold, a node or a process that will not die is in the way, so a command stops waiting.
    blocked: bool = False  # A port, a GPU or memory is taken, so a command goes on waiting.
    restart_reason: str = ""  # This is why a node would have its run restarted.
    is_lost: bool = False
    is_unchecked: bool = False  # It was adopted as serving, and no check has shown that yet.
    crashes: int = 0  # Nobody asked for these restarts.

    standby: StandbyStatus | None = None
    standby_processes: tuple[Process, ...] = ()
    is_prewarming: bool = False  # The run only imports so far, and needs no other to make way.
    down_since: float | None = None  # Its last token, while it gives none.
    downtime: Downtime | None = None

    # Of the latest start:
    timings: dict[str, float] = field(default_factory=dict)
    start_seconds: float | None = None
    kv_cache_tokens: int | None = None
    model_revision: str | None = None
    last_probe: str = ""
    engine: Json | None = None  # This is set if the engine has changed since the record was written.

    verification: Json | None = None  # `verify.results` reads this.
    traffic: Traffic | None = None
    health: Json | None = None
    sample_seconds: tuple[float, ...] = ()  # The door compares these, of the latest checks, between replicas.
    host_memory: HostMemory | None = None
    adapters: tuple[str, ...] = ()  # The engine has these LoRA adapters, or had them before its last start.
    lost_adapters: tuple[str, ...] = ()
    door_died_at: float = 0  # The last time that HAProxy died in front of this run.
    requests: Json | None = None  # These are the door's counts for the latest start or restart.
    cut: Cut | None = None
    degradations: int = 0
    last_degradation: str = ""

    # Of the latest failure:
    ended_in: str = ""  # A start that has failed was in this phase.
    advice: str = ""
    keys: tuple[str, ...] = ()
    log: str = ""
    code: int | None = None

    extra: Json = field(default_factory=dict)  # Another version wrote these keys.

    @classmethod
    def from_json(cls, data: Json, origin: object = "a supervisor's reply") -> "Status":
        fields = {key: value for key, value in data.items() if key not in (*_STORED_AS, *_STORED_AS.values())}
        fields |= {name: data[key] for name, key in _STORED_AS.items() if key in data}
        for name in _PROCESS_LISTS:
            if isinstance(entries := fields.get(name), list):
                fields[name] = [_with_extra(Process, entry) for entry in entries]
        return storage.decode(cls, _with_extra(cls, fields), origin)

    def to_json(self) -> Json:
        """What is not known is left out, so that it hides nothing of the record when the two are merged."""
        fields = asdict(self) | {name: [entry.to_json() for entry in getattr(self, name)] for name in _PROCESS_LISTS}
        del fields["extra"]
        known = (name for name, value in fields.items() if value is not None or name in _NULLABLE)
        return self.extra | {_STORED_AS.get(name, name): fields[name] for name in known}

    @property
    def has_ended(self) -> bool:
        return self.state in (State.STOPPED, State.FAILED)

    @property
    def is_serving(self) -> bool:
        return self.state in (State.READY, State.DEGRADED)

    @property
    def has_sleeper(self) -> bool:
        return self.standby is not None and (self.standby.kind, self.standby.state) == ("asleep", "ready")

    @property
    def server(self) -> Process | None:
        """Return the process that serves the API. Importing these names from the Plan would slow every command."""
        return self.process("engine") or self.process("router")

    def process(self, name: str) -> Process | None:
        return next((process for process in self.processes if process.name == name), None)


def _with_extra(kind: type[Process | Status], data: object) -> object:
    """Keep the keys of another version, since two versions may share a state folder."""
    if not isinstance(data, dict):
        return data
    return data | {"extra": {key: value for key, value in data.items() if key not in kind.__dataclass_fields__}}
