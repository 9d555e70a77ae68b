"""Runs in the engine's interpreter, not ours: ASGI middleware for vLLM's `--middleware`. Standard library only.

vLLM's own check covers a few prefixes, takes one key, and leaves the rest of its routes open.
"""

from __future__ import annotations

import hmac
import json
import os
import re
from typing import Any

OPEN_PATHS = ("/health", "/ping", "/metrics", "/version")
CONTROL_HEADER = "x-launch-control-key"
# These endpoints steer the engine.
DEVELOPMENT = "|".join((
    "sleep|wake_up|is_sleeping|release_kv_cache_memory|collective_rpc|server_info|reset_[a-z]+_cache",
    "pause|resume|is_paused|abort_requests?|get_world_size|(start|stop)_profile|scale_elastic_ep|fault_tolerance/apply",
    "[a-z_]*weights?(_[a-z_]+)?",
))  # fmt: skip
_IS_DEVELOPMENT = re.compile(rf"/({DEVELOPMENT})([^a-z0-9_-]|$)", re.IGNORECASE)
_POLICY_VIOLATION = 1008


def _variable(name: str) -> bytes:
    return os.fsencode(os.environ.get(name, ""))


def _route(scope: dict[str, Any]) -> str:
    """Return the path without the server's --root-path."""
    path, root = str(scope["path"]), scope.get("root_path", "")
    return path[len(root) :] if path.startswith(f"{root}/") else path


def _is_one_of(given: bytes, keys: list[bytes]) -> bool:
    return any(hmac.compare_digest(given, key) for key in keys if key)


async def _refuse(scope: dict[str, Any], send: Any, status: int, kind: str, message: str) -> None:
    if scope["type"] == "websocket":
        await send({"type": "websocket.close", "code": _POLICY_VIOLATION})
        return
    body = json.dumps({"error": {"message": message, "type": kind, "param": None, "code": status}}).encode()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


class Keys:
    """Everything but the open paths needs one of the words of VLLM_API_KEY. Without that variable, nothing passes."""

    def __init__(self, app: Any) -> None:
        self._app, self._whole = app, _variable("VLLM_API_KEY")
        self._keys = [self._whole.strip(), *self._whole.split()]

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan" or self._is_open(scope):
            await self._app(scope, receive, send)
            return
        scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer" or not _is_one_of(given, self._keys):
            lost = "The API key did not reach the engine: sudo and wrappers drop variables."
            await _refuse(
                scope, send, 401, "AuthenticationError", "This endpoint needs the API key." if self._whole else lost
            )
            return
        # vLLM's own check comes next, and knows the variable only as a whole.
        others = [header for header in scope["headers"] if header[0] != b"authorization"]
        scope["headers"] = [*others, (b"authorization", b"Bearer " + self._whole)]
        await self._app(scope, receive, send)

    def _is_open(self, scope: dict[str, Any]) -> bool:
        """A browser's preflight carries no key. vLLM's CORS middleware answers it, and no route sees it."""
        names = {name for name, _ in scope["headers"]}
        is_preflight = scope.get("method") == "OPTIONS" and {b"origin", b"access-control-request-method"} <= names
        return is_preflight or _route(scope).rstrip("/") in OPEN_PATHS


class Control:
    """The development endpoints, which a sleeping standby needs turned on, answer only the launcher."""

    def __init__(self, app: Any) -> None:
        self._app, self._keys = app, [_variable("LAUNCH_CONTROL_KEY")]

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        is_guarded = scope["type"] != "lifespan" and _IS_DEVELOPMENT.search(scope["path"])
        if is_guarded and not _is_one_of(dict(scope["headers"]).get(CONTROL_HEADER.encode(), b""), self._keys):
            await _refuse(scope, send, 403, "PermissionDeniedError", "Only the launcher may use this endpoint.")
        else:
            await self._app(scope, receive, send)
