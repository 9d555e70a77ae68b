"""vLLM as prefill and decode: decode reads the KV cache from prefill, over NIXL."""

import json
from collections.abc import Iterator

from launcher.engines import probes
from launcher.engines.flags import Flags, Option
from launcher.engines.pairing import DECODE, PREFILL, Pairing, RoleAddress
from launcher.engines.vllm.connectors import NIXL_PORT

_FLAG, _CONNECTOR = "kv-transfer-config", "NixlConnector"
_KV_ROLES = {PREFILL: "kv_producer", DECODE: "kv_consumer"}


class VllmPairing(Pairing):
    router = "vllm-router"
    router_words = ("--vllm-pd-disaggregation",)
    router_key_variable = "OPENAI_API_KEY"
    library = "nixl"
    same_flags = (
        "revision", "served-model-name", "tokenizer", "chat-template", "lora-modules", "max-model-len", "block-size",
        "dtype", "kv-cache-dtype", "attention-backend",
    )  # fmt: skip
    is_concurrent = False

    def role_of(self, flags: Flags) -> str:
        given = flags.document(_FLAG).get("kv_role")
        return next((role for role, theirs in _KV_ROLES.items() if theirs == given), "")

    def probe(self, flags: Flags) -> probes.Probe:
        """Other connectors may fail on a request that no router has prepared."""
        return probes.TEXT if self.uses_library(flags) else probes.HEALTH

    def uses_library(self, flags: Flags) -> bool:
        return bool(flags.document(_FLAG).get("kv_connector", _CONNECTOR) == _CONNECTOR)

    def joined(self, flags: Flags, address: RoleAddress) -> tuple[Flags, dict[str, str]]:
        defaults = {"kv_connector": _CONNECTOR, "kv_buffer_device": "${LAUNCH_DEVICE}"}
        config = defaults | flags.document(_FLAG) | {"kv_role": _KV_ROLES[address.role]}
        option = Option.of(_FLAG, json.dumps(config, separators=(",", ":")))
        return flags.without(_FLAG).plus(option), {
            "VLLM_NIXL_SIDE_CHANNEL_HOST": address.host,
            NIXL_PORT: address.transfer_port,
        }

    def router_entry(self, address: RoleAddress, url: str) -> Iterator[str]:
        yield from (f"--{address.role}", url)
