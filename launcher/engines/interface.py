"""What the launcher needs to know of an engine. Each engine's folder has one subclass of Engine.

Flags that every engine spells alike, such as `host`, `port`, `revision` and `config`, need no entry here.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from launcher.engines.diagnosis import Diagnosis
from launcher.engines.flags import Flags, Option
from launcher.engines.installation import Installation
from launcher.engines.knobs import Knob, Situation
from launcher.engines.pairing import Pairing
from launcher.storage import Json

USUAL_WEIGHTS = ("*.safetensors", "*.bin", "*.pt")


@dataclass(frozen=True)
class Problem:
    """A finding of the deep check, with the settings that it is about."""

    level: Literal["error", "warning"]
    message: str
    keys: tuple[str, ...] = ()  # The first of these that is set gives the file and line.
    flag: str | None = None  # It is about this flag. The empty name stands for the model.

    @classmethod
    def unchecked(cls, why: object) -> "Problem":
        return cls("warning", f"The deep check was not finished: {str(why).rstrip('.')}.")


class SleepMode(NamedTuple):
    flag: str
    variable: str  # Set to 1, this turns on the paths below.
    sleep_path: str
    wake_path: str
    state_paths: tuple[str, ...]  # Each answers {"NAME": true} while the engine is meant not to work.


class PauseSigns(NamedTuple):
    """For an engine that does not say that it is paused. It says only that it is not ready, as a hung one does too."""

    ready_path: str
    core_path: str  # A paused core still answers this.
    healing_path: str  # After this, a working engine is ready again even if an earlier check has failed.


class Series(NamedTuple):
    """A metric, with the label that matters and perhaps the one value of it."""

    name: str = ""
    label: str = ""
    value: str = ""


class UsageMetrics(NamedTuple):
    """The metrics that tell what clients ask for."""

    responses: str
    status_label: str
    prompts: str  # This is a histogram of their lengths.
    shed: str = ""  # This counts the requests that a limit of the user's has turned away.
    tool_calls: Series = Series()
    adapters: Series = Series()
    outputs: str = ""  # These are histograms of the replies' lengths, and of their seconds.
    durations: str = ""


class Guard(NamedTuple):
    """Our middleware inside the engine."""

    folder: Path  # This goes on the engine's PYTHONPATH.
    checks_keys: Option
    checks_control: Option
    control_header: str
    defeated_by: str  # With this variable the engine has a frontend that takes no middleware.
    why_defeated: str


class ConfigCheck(ABC):
    """Has the engine build its whole configuration without a GPU. An `answer` is the reply of `script`."""

    script: Path
    device_variable = ""
    cache_variable = ""

    def of_sockets(self, sockets: Json) -> Iterator[Problem]:
        yield from ()

    @abstractmethod
    def of_answer(self, flags: Flags, answer: Json, runs_on_cpu: bool) -> Iterator[Problem]: ...

    @abstractmethod
    def may_keep(self, answer: Json, runs_on_cpu: bool) -> bool:
        """Return whether the answer refuses nothing for certain, so that a kept one never holds a corrected mistake."""


class Engine(ABC):
    """An empty name of a flag or a variable means that the engine has none."""

    name: str  # This is also its folder here, its package and its default command.
    title: str
    inquiry: Path  # This script reports its flags.
    quiet_variables: Mapping[str, str] = {}  # With these, our scripts need no GPU and send no statistics.

    # How other people start it, for `launch import`.
    server_modules: tuple[str, ...] = ()
    command_modules: tuple[str, ...] = ()  # These take `serve`.
    listens_everywhere: bool = False  # Without --host it does so.
    drains_by_itself: bool = False  # After SIGTERM it finishes its requests, with no flag to ask for that.
    successors: Mapping[str, str] = {}  # The key of a removed flag maps to a sentence on what to do now.
    own_keys: Mapping[str, str] = {}  # A key of the default engine maps to this engine's own.

    # Its flags.
    default_port: int
    model_flag: str = ""  # Without one, the model is positional.
    fraction_flag: str
    context_flag: str
    cache_size_flag: str = ""
    batch_flags: tuple[str, str]  # These limit the requests and the tokens of one step.
    tokenizer_flag: str
    model_config_flag: str = ""
    adapters_flag: str
    tool_flags: tuple[str, ...]  # A model chooses tools only with all of these.
    parallel_flags: tuple[str, ...]  # Their product is the number of workers.
    rank_flags: tuple[str, ...]  # These are derived from the nodes.
    worker_flag: str = ""  # A rank with this flag has no HTTP server.
    portless_flags: tuple[str, ...] = ()
    counting_flags: str  # This pattern matches the flags that count from 1.
    memory_flags: tuple[str, ...]  # These change how much memory the weights or a token take.
    precision_flags: tuple[str, ...] = ("dtype", "kv-cache-dtype", "quantization")  # These change the answers.
    saving_flags: tuple[str, ...] = ()  # With one of these it writes something out as it exits.
    key_flags: tuple[str, ...] = ()  # It takes its keys only as these, so they go into a `--config` file that we write.

    # Its variables.
    api_key_variable: str = ""
    address_variable: str = ""  # This variable holds the address that other nodes connect to.
    socket_variable: str = ""
    compatibility_variable: str = ""
    cache_variables: tuple[str, ...] = ()
    port_variables: tuple[str, ...] = ()  # Each names a port that it listens on.

    # What it shows while it runs.
    metrics: Mapping[str, str]  # Our name gives theirs.
    histograms: Mapping[str, str]  # Their name gives ours.
    usage: UsageMetrics
    open_requests: Series = Series()  # This is exact where the gauges of the running and the waiting lag.
    rank_label: str = ""  # This label tells the metrics of the data-parallel ranks apart.
    rank_header: str = ""
    phases: Mapping[str, str]  # A log fragment gives a phase, in the order in which the phases first come.
    kv_pattern: str
    eager_pattern: str = ""  # This shows a start that compiles nothing.
    compile_pattern: str = ""  # It logs this when it compiles a kernel while it serves.
    idle_pattern: str = ""  # It logs this only because of our probes.
    self_kill_pattern: str = ""  # It logs this before it sends itself SIGKILL.
    core_titles: tuple[str, ...]  # No token comes without the processes whose titles begin so.
    control_paths: str  # This pattern matches the paths that steer it.

    pairing: Pairing

    # What only some engines can do.
    sleep: SleepMode | None = None
    pause: PauseSigns | None = None
    guard: Guard | None = None
    config_check: ConfigCheck | None = None
    has_benchmark: bool = False
    prompt_scoring: Json  # With this, a completion has the log-probabilities of its prompt.

    @property
    def variable_prefix(self) -> str:
        return f"{self.name.upper()}_"

    @property
    def internal_port_variable(self) -> str:
        """People take this one for the API's port."""
        return f"{self.variable_prefix}PORT"

    def takes_tools(self, flags: Flags) -> bool:
        return all(map(flags.has, self.tool_flags))

    @abstractmethod
    def default_options(self, installation: Installation, stop_timeout: float | None) -> list[Option]:
        """Return what it gets unless the user says otherwise. `stop_timeout` is None if the user has set its own."""

    @abstractmethod
    def rank_options(self, rank: int, nodes: int, master: str) -> list[Option]: ...

    @abstractmethod
    def gpus_needed(self, flags: Flags, machines: int) -> int:
        """Count them on all the machines together."""

    @abstractmethod
    def weight_shares(self, flags: Flags) -> int:
        """Count the GPUs that one copy of the weights is divided among."""

    @abstractmethod
    def weight_patterns(self, flags: Flags) -> tuple[str, ...]:
        """Return the kinds of weight files in its order of preference, or none for a format that we do not fetch."""

    @abstractmethod
    def speculation(self, flags: Flags) -> str:
        """Return the method of speculative decoding, if any."""

    @abstractmethod
    def draft_model(self, flags: Flags) -> tuple[str, str, str]:
        """Return the flag that names the draft model, the name and the revision."""

    @abstractmethod
    def side_ports(self, flags: Flags, env: Mapping[str, str]) -> Iterator[tuple[str, str]]:
        """Yield the key and the number of each port that is a default or stands inside JSON."""

    @abstractmethod
    def diagnose(self, log: str) -> Diagnosis: ...

    def problems(self, flags: Flags) -> Iterator[Problem]:
        """Yield the combinations that it accepts, and then fails on late or serves otherwise than meant."""
        yield from ()

    def knobs(self, situation: Situation) -> Iterator[Knob]:
        """Yield what tuning may change. The caller drops the flags that the installed version lacks."""
        yield from ()

    def lasting_caches(self, env: Mapping[str, str]) -> dict[str, str]:
        """Return the variables, with their folders, that keep its compiled kernels from one start to the next."""
        return {}
