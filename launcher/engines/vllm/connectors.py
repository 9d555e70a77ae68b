"""The ports that vLLM opens for the KV cache's events and transfer."""

from collections.abc import Iterator, Mapping

from launcher.storage import Json

NIXL_PORT, MOONCAKE_PORT = "VLLM_NIXL_SIDE_CHANNEL_PORT", "VLLM_MOONCAKE_BOOTSTRAP_PORT"
_LISTENING_MEMBERS = ("kv_port", "handshake_port", "notify_port", "bootstrap_port")


def event_ports(config: Json) -> Iterator[str]:
    """ZeroMQ's publisher listens on a wildcard address, and connects to any other."""
    if config.get("publisher", "zmq" if config.get("enable_kv_cache_events") else "null") != "null":
        endpoint = str(config.get("endpoint", "tcp://*:5557"))
        listening = [endpoint] if "*" in endpoint or "::" in endpoint else []
        yield from (address.rpartition(":")[2] for address in (*listening, str(config.get("replay_endpoint", ""))))


def transfer_ports(config: Json, env: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    connector, extra = config.get("kv_connector"), config.get("kv_connector_extra_config")
    extra = extra if isinstance(extra, dict) else {}
    if isinstance(connector, str) and connector.startswith("Nixl"):
        yield NIXL_PORT, env.get(NIXL_PORT, "5600")
    if connector == "MooncakeConnector" and config.get("kv_role") != "kv_consumer":
        yield MOONCAKE_PORT, env.get(MOONCAKE_PORT, "8998")
    for member in _LISTENING_MEMBERS:
        yield "KV_TRANSFER_CONFIG", str((config | extra).get(member, ""))
    for inner in extra.get("connectors") or ():  # A MultiConnector has connectors inside it.
        yield from transfer_ports(inner, env) if isinstance(inner, dict) else ()
