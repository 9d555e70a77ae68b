"""The Plan: an immutable, serialisable value that says what to execute."""

import re
from dataclasses import asdict, dataclass, field, replace
from functools import partial

from launcher.config.expansion import fill
from launcher.config.names import Source
from launcher.engines import DEFAULT_ENGINE
from launcher.engines.catalogue import Catalogue
from launcher.engines.flags import Flags
from launcher.engines.interface import Engine
from launcher.engines.location import Location
from launcher.engines.pairing import DECODE, ROLES
from launcher.engines.registry import ENGINES, VARIABLE_PREFIXES
from launcher.host import ports
from launcher.host.containers import Container
from launcher.host.gpu_choice import GpuRequest
from launcher.host.ssh import Link
from launcher.overlay.staging import Overlay
from launcher.storage import Json

Seconds = int | float  # A whole number stays whole when it is read back, so that a Plan's digest does not change.
ENGINE = "engine"  # This program serves the API. With several nodes it is rank 0.
ROUTER = "router"  # With roles, this program serves the API in its place.
_OF_A_ROLE = re.compile(rf"({'|'.join(ROLES)})(?:-\d+)?")
CHAT = "/v1/chat/completions"
SUPERVISOR = "supervisor"  # A secret for this program is used by the launcher, and no program gets it.
CALLER = "environment"
LAUNCHER = "launcher"  # A secret of this origin is made up by the launcher.
# Of the caller's variables, these change what the engine does. They follow it into containers and to nodes.
TUNING = (*VARIABLE_PREFIXES, "NCCL_", "GLOO_", "OMP_", "TORCH_", "PYTORCH_", "CUDA_MODULE_", "CUDA_LAUNCH_")
_INCIDENTAL = ("name", "source", "folder", "link", "world_size", "hurries_stop", "checks_file")
OFF, IMPORTED, ASLEEP = STANDBYS = ("off", "imported", "asleep")
PREFIX = "prefix"
BALANCES = (PREFIX, "least")
_LONGEST_DRAIN, _LONGEST_DRAIN_BESIDE_SUCCESSOR = 600, 3600
_LATER_POLICY = ("gpu_allow", "warmup_prompt", "standby", "probation")


@dataclass(frozen=True)
class Pin:
    """A model from the hub, as the Plan's first start found it."""

    flag: str  # This flag names the model. The served model has none.
    name: str
    commit: str
    path: str = ""  # The rank finds the snapshot here.


@dataclass(frozen=True)
class Program:
    """One process of a Plan: a rank of the engine, or a service."""

    name: str
    argv: tuple[str, ...]
    env: dict[str, str] = field(default_factory=dict)
    is_rank: bool = False  # A rank is the engine itself, as opposed to a service.
    node: str = ""
    gpus: GpuRequest = field(default_factory=GpuRequest)
    cpus: str = "auto"
    ready: str = ""
    after: tuple[str, ...] = ()
    required: bool = True
    pins: tuple[Pin, ...] = ()
    flags: Flags = field(default_factory=Flags)  # A rank's `argv` ends with their words.

    @property
    def role(self) -> str:
        """The engines of a role are named after it."""
        return match[1] if self.is_rank and (match := _OF_A_ROLE.fullmatch(self.name)) else ""

    @property
    def command(self) -> tuple[str, ...]:
        """Return what comes before the flags."""
        return self.argv[: len(self.argv) - len(self.flags.words)]

    def with_flags(self, flags: Flags) -> "Program":
        return replace(self, argv=(*self.command, *flags.words), flags=flags)

    def filled(self, values: dict[str, str]) -> "Program":
        """Fill in the values that are chosen at the start."""
        text = partial(fill, values=values)
        env = {name: text(value) for name, value in self.env.items()}
        return replace(
            self, argv=tuple(map(text, self.argv)), flags=self.flags.mapped(text), env=env, ready=text(self.ready)
        )

    @property
    def model_pin(self) -> Pin | None:
        return next((pin for pin in self.pins if not pin.flag), None)


@dataclass(frozen=True)
class Policy:
    """Each field is the setting LAUNCH_<FIELD>."""

    start_timeout: Seconds = 3600
    stop_timeout: Seconds = 30
    drain_timeout: Seconds = 30  # Unless the user has set it, this is only how long a drain waits for progress.
    health_interval: Seconds = 10
    health_timeout: Seconds = 30
    health_failures: int = 3
    max_restarts: int = 5
    stable_after: Seconds = 600
    gpu_share: bool = False
    min_free_ram: int = 0
    log_max: int = 100 * 2**20
    expect_log: tuple[str, ...] = ()
    reject_log: tuple[str, ...] = ()
    warmup: tuple[int, ...] = ()
    before_start: tuple[str, ...] = ()
    on_event: tuple[str, ...] = ()
    gpu_allow: tuple[str, ...] = ()
    warmup_prompt: int = 0
    standby: str = OFF
    probation: Seconds = 300

    @property
    def drain_limit(self) -> float | None:
        """Return the user's own LAUNCH_DRAIN_TIMEOUT. A setting is read as a float, and the default is whole."""
        return self.drain_timeout if isinstance(self.drain_timeout, float) else None

    @property
    def time_to_give_up(self) -> float:
        """An engine that gives no token is restarted after this long."""
        return self.health_failures * (self.health_interval + self.health_timeout)

    def longest_drain(self, has_successor: bool = False) -> float:
        """Nobody waits for an engine whose successor serves, so its replies get more time."""
        if self.drain_limit is not None:
            return self.drain_limit
        return _LONGEST_DRAIN_BESIDE_SUCCESSOR if has_successor else _LONGEST_DRAIN


@dataclass(frozen=True)
class OwnCheck:
    """One entry of the file that LAUNCH_VERIFY names."""

    name: str
    path: str
    body: Json | None  # Without one, the request is a GET.
    expect: str


@dataclass(frozen=True)
class Secret:
    """Where a secret came from and where it goes. Its value is never part of a Plan."""

    key: str
    variable: str
    origin: str  # The origin is a file, `--set` or `environment`.
    program: str = ""  # Empty means all.


@dataclass(frozen=True)
class Door:
    """HAProxy, which owns the Plan's address."""

    command: tuple[str, ...] = ("haproxy",)
    wait: Seconds = 600
    queue: int = 1024  # This many requests may wait.
    certificate: str = ""
    key_file: str = ""
    ciphers: str = ""
    balance: str = PREFIX


@dataclass(frozen=True)
class Plan:
    """All that a set-up's files gave, which is enough to start it again without them."""

    name: str
    source: Source
    programs: tuple[Program, ...]  # They start in this order.
    engine: str = DEFAULT_ENGINE
    command: tuple[str, ...] = (DEFAULT_ENGINE,)
    folder: str = "/"  # This is the programs' working directory.
    model: str = ""
    served_name: str = ""
    host: str = "127.0.0.1"
    port: int = 0  # 0 means any free one.
    tls: bool = False
    router_url: str = ""  # Requests go here, if not straight to the engine.
    memory_fraction: float = 0.9
    speculation: str = ""  # This names the method of speculation.
    shutdown_timeout: Seconds = 0  # The engine itself waits this long for its requests.
    policy: Policy = field(default_factory=Policy)
    container: Container | None = None
    overlay: Overlay | None = None
    link: Link = field(default_factory=Link)
    secrets: tuple[Secret, ...] = ()
    inherited: dict[str, str] = field(default_factory=dict)  # The caller's environment contributed these.
    unset: tuple[str, ...] = ()
    door: Door | None = None
    replicas: int = 1
    world_size: int = 1  # One replica has this many workers, on all its nodes.
    hurries_stop: bool = False  # An engine with no work left is not given the time to free its memory piece by piece.
    checks: tuple[OwnCheck, ...] = ()
    checks_file: str = ""

    def __post_init__(self) -> None:
        """A Plan that was stored before version 0.3 has only its command lines, so its flags are read from those."""
        if any(rank.is_rank and not rank.flags.options for rank in self.programs):
            parse = partial(Flags.parse, catalogue=Catalogue(self.engine))
            programs = (replace(p, flags=parse(p.argv[len(self.command) :])) if p.is_rank else p for p in self.programs)
            object.__setattr__(self, "programs", tuple(programs))

    @property
    def kind(self) -> Engine:
        return ENGINES[self.engine]

    @property
    def ranks(self) -> list[Program]:
        """The first stands for the engine: rank 0, or with roles the first of decode."""
        return sorted((p for p in reversed(self.programs) if p.is_rank), key=lambda rank: rank.name != DECODE)

    @property
    def has_roles(self) -> bool:
        return any(program.role for program in self.programs)

    @property
    def server(self) -> Program | None:
        """This is None in a node's share of a Plan that holds only another rank, or a service."""
        name = ROUTER if self.has_roles else ENGINE
        return next((program for program in self.programs if program.name == name), None)

    @property
    def local(self) -> list[Program]:
        return [program for program in self.programs if not program.node]

    @property
    def remote(self) -> list[Program]:
        return [program for program in self.programs if program.node]

    @property
    def tuning(self) -> dict[str, str]:
        return {name: value for name, value in self.inherited.items() if name.startswith(TUNING)}

    @property
    def location(self) -> Location:
        first = self.ranks[0]
        outside = "" if self.container or first.node else self.inherited.get("PYTHONPATH", "")
        python_path = first.env.get("PYTHONPATH", outside)
        return Location(self.engine, self.command, python_path, self.container, first.node, self.link)

    def url(self, host: str, port: int) -> str:
        """Return where requests go, for an engine at this address."""
        return self.router_url or ports.url(host, port, self.tls)

    def has_clients_of(self, old: "Plan") -> bool:
        """Return whether it has the old Plan's name, which takes its clients along, or its port on the same machine."""
        machines = {"" if plan.door else plan.ranks[0].node for plan in (self, old)}
        return self.name == old.name or (self.port == old.port != 0 and len(machines) == 1)

    def secret_env(self, program: str, values: dict[str, str]) -> dict[str, str]:
        return {secret.variable: values[secret.key] for secret in self.secrets if secret.program in ("", program)}

    @property
    def has_api_key(self) -> bool:
        return any(secret.variable in ("API_KEY", self.kind.api_key_variable) for secret in self.secrets)

    def api_key(self, values: dict[str, str]) -> str:
        """Return a key that fits a header. The guard takes the whole value, and each of its words."""
        keys = values.get("API_KEY") or self.secret_env(ENGINE, values).get(self.kind.api_key_variable, "")
        return keys.strip() if keys.isprintable() else "".join(keys.split()[:1])

    def identity(self) -> Json:
        """Return a value that is equal for two Plans that run the same thing, whatever their names and sources.

        Stored sweeps know a Plan by a digest of this, so what later versions added counts only where it is used.
        """
        secrets = sorted(f"{secret.program} {secret.variable}".strip() for secret in self.secrets)
        facts: Json = asdict(self) | {"inherited": self.tuning, "secrets": secrets}
        for program in facts["programs"]:
            del program["pins"], program["flags"]
        for name in _LATER_POLICY:
            if getattr(self.policy, name) == getattr(Policy, name):
                del facts["policy"][name]
        if self.door and self.door.balance == PREFIX:
            del facts["door"]["balance"]
        if not any(rank.flags.has(self.kind.fraction_flag) for rank in self.ranks):
            facts["memory_fraction"] = Plan.memory_fraction  # The engine's default is none of the settings.
        unused = [*(() if self.door else ("door", "replicas")), *(() if self.checks else ("checks",))]
        return {key: value for key, value in facts.items() if key not in (*_INCIDENTAL, *unused)}

    def for_node(self, program: Program) -> "Plan":
        """Return what one node runs: a single program that is not restarted there, since the group restarts as one."""
        policy = replace(self.policy, max_restarts=0, on_event=())
        if program.name != ENGINE:
            policy = replace(policy, expect_log=())
        if not program.is_rank:
            policy = replace(policy, before_start=(), min_free_ram=0)
        return replace(
            self,
            name=f"{self.name}@{program.name}",
            programs=(replace(program, node="", after=(), required=True),),
            policy=policy,
            container=self.container if program.is_rank else None,
            overlay=self.overlay if program.is_rank else None,
            link=Link(),
            secrets=tuple(secret for secret in self.secrets if secret.program in ("", program.name)),
            inherited=self.tuning,
        )
