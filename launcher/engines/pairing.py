"""What the launcher needs to know to run an engine as prefill and decode, behind the engine's own router."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from launcher.engines.flags import Flags
from launcher.engines.probes import Probe

PREFILL, DECODE = ROLES = ("prefill", "decode")
# Left alone, both routers take a minute to notice a lost engine and as long to take it back, shut an engine out for
# its clients' errors, and send nearly all requests to one engine.
_QUICK_ROUTER = {
    "policy": "round_robin",
    "worker-startup-check-interval": "1",
    "health-check-interval-secs": "1",
    "health-failure-threshold": "3",
    "health-success-threshold": "1",
    "disable-circuit-breaker": "",
    "prometheus-host": "127.0.0.1",
}
ROUTER_CONTROL_PATHS = "(add_|remove_|list_)?workers?|wasm|tokenizers"  # These need no key.
ROUTER_LIVENESS = "/liveness"


class RoleAddress(NamedTuple):
    """One engine of a role. Its ports may be names that are filled in at the start."""

    role: str
    host: str
    port: str
    transfer_port: str


class Pairing(ABC):
    router: str  # This is the name of its command and of its package.
    router_verb = ""  # Its command takes this before any flag.
    router_words: tuple[str, ...]
    router_defaults: dict[str, str] = _QUICK_ROUTER
    router_key_variable = ""  # Without one, the router passes on each client's own key.
    library: str  # The name of the package that transfers the KV cache begins so.
    system_library = ""  # That package loads this one, which pip does not bring.
    same_flags: tuple[str, ...]  # The roles have to agree in these.
    is_concurrent: bool  # A request is in both roles at once, and not in one after the other.

    @abstractmethod
    def role_of(self, flags: Flags) -> str:
        """Return the role that these flags give an engine, if any."""

    @abstractmethod
    def probe(self, flags: Flags) -> Probe:
        """Return a request that this engine answers without the other role."""

    @abstractmethod
    def uses_library(self, flags: Flags) -> bool:
        """The user may have chosen another way to transfer."""

    @abstractmethod
    def joined(self, flags: Flags, address: RoleAddress) -> tuple[Flags, dict[str, str]]:
        """Return the engine's flags and further variables for its place in a pair."""

    @abstractmethod
    def router_entry(self, address: RoleAddress, url: str) -> Iterator[str]: ...
