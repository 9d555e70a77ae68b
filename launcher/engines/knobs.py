"""The settings that tuning may change, as an engine describes them."""

from dataclasses import dataclass, field
from enum import StrEnum, auto

from launcher.engines.flags import Flags
from launcher.engines.installation import Installation
from launcher.host.gpus import Gpu


class Limit(StrEnum):
    """What a knob limits. The engine's queue and KV usage tell whether that limit is in the way."""

    REQUESTS = auto()
    TOKENS = auto()
    CACHE = auto()


@dataclass(frozen=True)
class Choice:
    label: str
    settings: dict[str, str] = field(default_factory=dict)  # The present choice has none.
    size: float = 0  # The choices of a knob that have sizes are in their order.
    hope: float = 0  # It usually gains about this share over the present choice.


@dataclass(frozen=True)
class Knob:
    name: str
    choices: tuple[Choice, ...]
    limit: Limit | None = None

    @property
    def present(self) -> int:
        return next(at for at, choice in enumerate(self.choices) if not choice.settings)

    @property
    def is_ordered(self) -> bool:
        return all(choice.size for choice in self.choices)


@dataclass(frozen=True)
class Situation:
    """The set-up that is tuned, and the load that it is tuned for."""

    flags: Flags
    installation: Installation
    gpu: Gpu | None  # This stands for all of its GPUs.
    clients: tuple[int, int]  # The load has at least the first and at most the second at once.
    input_tokens: int
    memory_fraction: float
    may_take_memory: bool = False  # Nothing else needs the memory of those GPUs.
    is_one_machine: bool = True
    cached_share: float | None = None  # Clients' prompts were seen to have so much in common.
    has_real_text: bool = False
    is_lossy: bool = False
