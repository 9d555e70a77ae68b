"""How a script reads its request and replies."""

from __future__ import annotations

import json
import os
import sys
from typing import Any

REPLY = "launch-inquiry "


def read_request() -> dict[str, Any]:
    """Read the first line of standard input. Its variables are set, and imports then find what the engine's would."""
    request: dict[str, Any] = json.loads(sys.stdin.readline())
    os.environ.update(request.get("environ", {}))
    sys.path[:] = [*request.get("script_dirs", ()), *filter(None, sys.path)]  # The working folder is left out.
    return request


def reply(answer: dict[str, Any]) -> None:
    """The last one counts, so an early one survives a crash in the engine's code."""
    print(f"\n{REPLY}{json.dumps(answer)}", flush=True)
