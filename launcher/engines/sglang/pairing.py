"""SGLang as prefill and decode: prefill writes the KV cache to decode, over Mooncake."""

from collections.abc import Iterator

from launcher.engines.flags import Flags, Option
from launcher.engines.pairing import PREFILL, ROLES, Pairing, RoleAddress
from launcher.engines.probes import Probe

_MODE, _BOOTSTRAP, _BACKEND = "disaggregation-mode", "disaggregation-bootstrap-port", "disaggregation-transfer-backend"


class SglangPairing(Pairing):
    router = "sglang-router"
    router_verb = "launch"
    router_words = ("--pd-disaggregation",)
    # Its /health generates a token, and takes a second.
    router_defaults = Pairing.router_defaults | {"health-check-endpoint": "/ready", "log-level": "warn"}
    library = "mooncake"
    system_library = "libibverbs.so.1"
    same_flags = (
        "revision", "served-model-name", "tokenizer-path", "chat-template", "lora-paths", "context-length",
        "page-size", "dtype", "kv-cache-dtype", _BACKEND,
    )  # fmt: skip
    is_concurrent = True

    def role_of(self, flags: Flags) -> str:
        return mode if (mode := flags.value(_MODE)) in ROLES else ""

    def probe(self, flags: Flags) -> Probe:
        return Probe("/health_generate", "")  # Either role refuses an ordinary request.

    def uses_library(self, flags: Flags) -> bool:
        return flags.value(_BACKEND, self.library) == self.library

    def joined(self, flags: Flags, address: RoleAddress) -> tuple[Flags, dict[str, str]]:
        bootstrap = [Option.of(_BOOTSTRAP, address.transfer_port)] if address.role == PREFILL else []
        return flags.without(_BOOTSTRAP).plus(Option.of(_MODE, address.role), *bootstrap), {
            "SGLANG_HOST_IP": address.host
        }

    def router_entry(self, address: RoleAddress, url: str) -> Iterator[str]:
        yield from (f"--{address.role}", url)
        if address.role == PREFILL:
            yield address.transfer_port
