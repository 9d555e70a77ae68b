"""The variables of remote DSpark, which its engine checks only minutes into a start, if at all."""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

from launcher import units
from launcher.errors import did_you_mean

REMOTE = "VLLM_DSPARK_REMOTE"
SPECULATION_FLAG = "speculative-config"
STATS_FILE = f"{REMOTE}_STATS_FILE"
_DEPTH_POLICY = "VLLM_DSPARK_DEPTH_POLICY"
_ENGRAM = "VLLM_ENGRAM_REMOTE"
_ENGRAM_HOOK = (f"{_ENGRAM}_ROOT", "PYTHONPATH", "DSV41_ENGRAM_OVERLAY")
Problem = tuple[Literal["error", "warning"], str, str]  # A problem names the variable that it is about.
_ENDPOINT = re.compile(r"(?:tcp|o1tcp|o1rdma)://(?:[\w.-]+|\[[\da-f:]+\]):(\d{1,5}|\$\{\w+\})(?:\?bind=(.+))?")


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}")
        return text.lower()

    return parse


def _identity(text: str) -> str:
    if not re.fullmatch(r"[0-9a-fA-F]{64}", text):
        raise ValueError("expected 64 hex digits")
    return text


def _milliseconds(text: str) -> float:
    if not re.fullmatch(r"\d+\.?\d*|\.\d+", text.strip()) or not math.isfinite(float(text)):
        raise ValueError("expected a number from 0")
    return float(text)


def _round_times(text: str) -> list[float]:
    times = [_milliseconds(part) for part in text.split(",")]
    if times[0] <= 0 or any(later < earlier for earlier, later in itertools.pairwise(times)):
        raise ValueError("expected positive numbers that never decrease")
    return times


_PARSERS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(("IDENTITY", "MARKOV_IDENTITY"), _identity),
    "POLICY": _one_of("shadow", "resilience", "capacity"),
    "ON_FAIL": _one_of("target_only", "raise"),
    "SHADOW_USE": _one_of("local", "remote"),
    "ASYNC_PROXY": _one_of("thread", "process"),
    "FUSED_GATHER": _one_of("auto", "0", "1"),
    "N_OUT": _one_of("auto", "0"),
    **dict.fromkeys(("TIMEOUT_MS", "CONNECT_TIMEOUT_MS", "BACKOFF_MS", "BACKOFF_MAX_MS", "COOLDOWN"), units.positive),
    **dict.fromkeys(("TRIP", "LOG_EVERY", "SWITCH_INTERVAL_US", "ASYNC_NAP_US", "ASYNC_SPIN_US"), units.count),
    **dict.fromkeys(("ASYNC_WATCHDOG_MS", "ASYNC_RESPAWNS", "ASYNC_RESPAWN_RESET_S"), units.count),
    **dict.fromkeys(("ASYNC", "STRICT_START", "WANT_MARGIN"), units.boolean),
    "DRAFT_MS": _milliseconds,
    "ROUND_MS": _round_times,
    **dict.fromkeys(("BIND", "OFL_DIR", "HOSTFLAG_LIB", "STATS_FILE"), str),
}
VARIABLES = (REMOTE, *(f"{REMOTE}_{name}" for name in _PARSERS))


def problems(env: Mapping[str, str], speculation: Mapping[str, Any] | None) -> Iterator[Problem]:
    values: dict[str, Any] = {}
    for variable, text in env.items():
        name = variable.removeprefix(f"{REMOTE}_")
        if name == variable or (not text and name in _PARSERS):
            continue
        if name not in _PARSERS:
            yield "error", variable, f"{variable} is no DSpark variable.{did_you_mean(variable, VARIABLES)}"
            continue
        try:
            values[name] = _PARSERS[name](text)
        except ValueError as error:
            values[name] = None
            yield "error", variable, f"{variable}={text}: {error}."
    yield from _engram_problems(env)
    if env.get(REMOTE):
        for level, name, message in (*_conflicts(env, values), *_cost_problems(env, values, speculation or {})):
            yield (level, f"{REMOTE}_{name}" if name in values else REMOTE, re.sub(r"\bR_", f"{REMOTE}_", message))
    elif values:
        yield (
            "warning",
            f"{REMOTE}_{next(iter(values))}",
            f"{REMOTE}_* do nothing without {REMOTE} (configs C and D).",
        )


def _engram_problems(env: Mapping[str, str]) -> Iterator[Problem]:
    """This gives only a warning, since an image may set the hook's variables itself."""
    names_a_server = ":" in env.get(_ENGRAM, "")
    if names_a_server and (missing := [name for name in _ENGRAM_HOOK if not env.get(name)]):
        message = f"Remote Engram is loaded by a sitecustomize hook, which needs {', '.join(missing)}."
        yield "warning", _ENGRAM, f"{message} Without it, the engine silently reads the local disk."


def _conflicts(env: Mapping[str, str], values: dict[str, Any]) -> Iterator[Problem]:
    endpoint = _ENDPOINT.fullmatch(env[REMOTE])
    if not endpoint or (endpoint[1].isdigit() and not 0 < int(endpoint[1]) < 65536):
        yield "error", "", "The drafter's endpoint must be tcp://, o1tcp:// or o1rdma:// with host:port."
    elif endpoint[2] and values.get("BIND", endpoint[2]) != endpoint[2]:
        yield "error", "BIND", f"R_BIND differs from the endpoint's ?bind={endpoint[2]}. Keep one."
    if "IDENTITY" not in values:
        yield "error", "", "R_IDENTITY is required with a remote drafter."
    if (values.get("BACKOFF_MAX_MS") or 30000) < (values.get("BACKOFF_MS") or 1000):
        culprit = "BACKOFF_MAX_MS" if "BACKOFF_MAX_MS" in values else "BACKOFF_MS"
        yield "error", culprit, "R_BACKOFF_MAX_MS is below the first backoff. Raise it."
    if values.get("ASYNC"):
        if values.get("POLICY", "shadow") not in ("capacity", None):
            yield "error", "ASYNC", "Async drafting needs R_POLICY=capacity."
        if values.get("ON_FAIL") == "raise":
            yield "error", "ON_FAIL", "Async drafting cannot go with R_ON_FAIL=raise. Use target_only."
        if values.get("ASYNC_PROXY") != "process" and env.get("CUDA_MODULE_LOADING") != "EAGER":
            yield ("warning", "ASYNC", "Async with the thread proxy can deadlock. Add the profile process, or eager.")


def _cost_problems(env: Mapping[str, str], values: dict[str, Any], speculation: Mapping[str, Any]) -> Iterator[Problem]:
    """A depth policy weighs what a round costs at each depth against what a draft costs."""
    has_depth_policy = env.get(_DEPTH_POLICY, "").lower() not in ("", "0", "off", "none")
    missing = [f"R_{name}" for name in ("ROUND_MS", "DRAFT_MS") if name not in values]
    if has_depth_policy and missing and values.get("POLICY") in ("capacity", "resilience"):
        message = f"With {_DEPTH_POLICY}, the policy {values['POLICY']} needs {' and '.join(missing)}."
        yield "error", "POLICY", f"{message} Add the profile cal1, or your own times."
    depth, times = speculation.get("num_speculative_tokens"), values.get("ROUND_MS")
    if times and isinstance(depth, int) and len(times) != depth + 1:
        depth_varies = has_depth_policy or "num_speculative_tokens_per_batch_size" in speculation
        message = f"R_ROUND_MS has {len(times)} numbers, but {depth} speculative tokens need {depth + 1}."
        yield "error" if depth_varies and values.get("POLICY") != "shadow" else "warning", "ROUND_MS", message
