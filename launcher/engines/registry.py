"""The engines that there are, and what holds for any of them."""

import re

from launcher.engines import DEFAULT_ENGINE
from launcher.engines.interface import Engine
from launcher.engines.pairing import ROUTER_CONTROL_PATHS
from launcher.engines.sglang.engine import SGLANG
from launcher.engines.vllm.engine import VLLM

ENGINES: dict[str, Engine] = {engine.name: engine for engine in (VLLM, SGLANG)}
DEFAULT = ENGINES[DEFAULT_ENGINE]
VARIABLE_PREFIXES = tuple(engine.variable_prefix for engine in ENGINES.values())
INTERNAL_PORT_VARIABLES = tuple(engine.internal_port_variable for engine in ENGINES.values())
CONTROL_PATHS = "|".join((*(engine.control_paths for engine in ENGINES.values()), ROUTER_CONTROL_PATHS))
QUIET = {name: value for engine in ENGINES.values() for name, value in engine.quiet_variables.items()}
QUIET["DO_NOT_TRACK"] = "1"
_OUR_REQUESTS = (
    r'"GET /(?:metrics|health|ready|ping|version|v1/models)/? HTTP/[\d.]+" 200\b',
    r'"(?:GET|POST) \S*\?launch-probe HTTP/[\d.]+" 200\b',
)
_ROUTINE = re.compile("|".join(filter(None, (*_OUR_REQUESTS, *(engine.idle_pattern for engine in ENGINES.values())))))


def is_routine(line: str) -> bool:
    """Return whether an engine logs this only because it is watched. A probe that failed is never routine."""
    return bool(_ROUTINE.search(line))
