"""The Plan: an immutable, serialisable value that says what to execute."""

from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING

from launcher.config.names import Source
from launcher.config.secrets import CONTROL_KEY
from launcher.engines.installation import Location
from launcher.engines.kinds import ENGINES, Engine
from launcher.host import ports
from launcher.host.containers import Container
from launcher.host.gpu_choice import GpuRequest
from launcher.host.nodes import Link
from launcher.overlay.staging import Overlay
from launcher.storage import Json

if TYPE_CHECKING:
    from launcher.engines.api import Api

ENGINE = "engine"  # the program that serves the API; with several nodes, rank 0
SUPERVISOR = "supervisor"  # as a secret's program: the launcher uses it, and no program gets it
CALLER = "environment"
LAUNCHER = "launcher"  # as a secret's origin: the launcher makes it up
# Of the caller's variables, these change what the engine does. They follow it into containers and to nodes.
TUNING = ("VLLM_", "SGLANG_", "NCCL_", "GLOO_", "OMP_", "TORCH_", "PYTORCH_", "CUDA_MODULE_", "CUDA_LAUNCH_")
_INCIDENTAL = ("name", "source", "folder", "link", "world_size", "hurries_stop")
OFF, IMPORTED, ASLEEP = STANDBYS = ("off", "imported", "asleep")
_LATER_POLICY = ("gpu_allow", "warmup_prompt", "standby")


@dataclass(frozen=True)
class Pin:
    """A model from the hub, as the Plan's first start found it."""

    flag: str  # the one that names it; empty for the model that is served
    name: str
    commit: str
    path: str = ""  # its snapshot, as the rank sees it


@dataclass(frozen=True)
class Program:
    name: str
    argv: tuple[str, ...]
    env: dict[str, str] = field(default_factory=dict)
    is_rank: bool = False  # the engine itself, as opposed to a service
    node: str = ""
    gpus: GpuRequest = field(default_factory=GpuRequest)
    cpus: str = "auto"
    ready: str = ""
    after: tuple[str, ...] = ()
    required: bool = True
    pins: tuple[Pin, ...] = ()

    @property
    def model_pin(self) -> Pin | None:
        return next((pin for pin in self.pins if not pin.flag), None)


@dataclass(frozen=True)
class Policy:
    """Each field is the setting LAUNCH_<FIELD>."""

    start_timeout: float = 3600
    stop_timeout: float = 30
    drain_timeout: float = 30
    health_interval: float = 10
    health_timeout: float = 30
    health_failures: int = 3
    max_restarts: int = 5
    stable_after: float = 600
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


@dataclass(frozen=True)
class Secret:
    """Where a secret came from and where it goes. Its value is never part of a Plan."""

    key: str
    variable: str
    origin: str  # a file, `--set` or `environment`
    program: str = ""  # empty: all


@dataclass(frozen=True)
class Door:
    """HAProxy, which owns the Plan's address."""

    command: tuple[str, ...] = ("haproxy",)
    wait: float = 600
    queue: int = 1024  # places for requests that wait
    certificate: str = ""
    key_file: str = ""
    ciphers: str = ""


@dataclass(frozen=True)
class Plan:
    name: str
    source: Source
    programs: tuple[Program, ...]  # in the order in which they start
    engine: str = "vllm"
    command: tuple[str, ...] = ("vllm",)
    folder: str = "/"  # the programs' working directory
    model: str = ""
    served_name: str = ""
    host: str = "127.0.0.1"
    port: int = 0  # 0: any free one
    tls: bool = False
    router_url: str = ""  # where requests go, if not straight to the engine
    memory_fraction: float = 0.9
    speculation: str = ""  # the method
    shutdown_timeout: float = 0  # the engine's own
    policy: Policy = field(default_factory=Policy)
    container: Container | None = None
    overlay: Overlay | None = None
    link: Link = field(default_factory=Link)
    secrets: tuple[Secret, ...] = ()
    inherited: dict[str, str] = field(default_factory=dict)  # what the caller's environment contributed
    unset: tuple[str, ...] = ()
    door: Door | None = None
    replicas: int = 1
    world_size: int = 1  # the workers of one replica, on all its nodes
    hurries_stop: bool = False  # an engine with no work left is not given the time to free its memory piece by piece

    @property
    def kind(self) -> Engine:
        return ENGINES[self.engine]

    @property
    def ranks(self) -> list[Program]:
        return [program for program in reversed(self.programs) if program.is_rank]

    @property
    def server(self) -> Program | None:
        """None in a node's part of a Plan that holds only another rank, or a service."""
        return next((program for program in self.programs if program.name == ENGINE), None)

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
        """Where requests go, for an engine at this address."""
        return self.router_url or ports.url(host, port, self.tls)

    def api(self, port: int, secrets: dict[str, str]) -> "Api":
        from launcher.engines.api import Api

        own = ports.url(self.host, port, self.tls)
        keys = self.api_key(secrets), secrets.get(CONTROL_KEY, "")
        return Api(self.kind, self.url(self.host, port), own, self.served_name, *keys)

    def secret_env(self, program: str, values: dict[str, str]) -> dict[str, str]:
        return {secret.variable: values[secret.key] for secret in self.secrets if secret.program in ("", program)}

    @property
    def has_api_key(self) -> bool:
        return any(secret.variable in ("API_KEY", self.kind.api_key_variable) for secret in self.secrets)

    def api_key(self, values: dict[str, str]) -> str:
        """One that fits a header. The guard takes the whole value, and each of its words."""
        keys = values.get("API_KEY") or self.secret_env(ENGINE, values).get(self.kind.api_key_variable, "")
        return keys.strip() if keys.isprintable() else "".join(keys.split()[:1])

    def essence(self) -> Json:
        """Equal for two Plans that run the same thing, whatever they are called and wherever they came from.

        Stored sweeps know a Plan by a digest of this, so what later versions added counts only where it is used.
        """
        secrets = sorted(f"{secret.program} {secret.variable}".strip() for secret in self.secrets)
        facts: Json = asdict(self) | {"inherited": self.tuning, "secrets": secrets}
        for program in facts["programs"]:
            del program["pins"]
        for name in _LATER_POLICY:
            if getattr(self.policy, name) == getattr(Policy, name):
                del facts["policy"][name]
        words = (word.replace("_", "-") for rank in self.ranks for word in rank.argv)
        if not any(word.startswith(f"--{self.kind.fraction_flag}") for word in words):
            facts["memory_fraction"] = Plan.memory_fraction  # the engine's default is none of the settings
        unused = () if self.door else ("door", "replicas")
        return {key: value for key, value in facts.items() if key not in (*_INCIDENTAL, *unused)}

    def part(self, program: Program) -> "Plan":
        """What one node runs: a single program that is not restarted there, since the group restarts as one."""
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
