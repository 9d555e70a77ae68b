"""Putting the guard (`launcher/guard`) into an engine that has an API key or a sleeping standby."""

import os
from dataclasses import replace
from pathlib import Path

from launcher.config.secrets import CONTROL_KEY
from launcher.engines.kinds import VLLM
from launcher.plan.model import ASLEEP, ENGINE, LAUNCHER, Plan, Program, Secret
from launcher.plan.variables import Variables

FOLDER = Path(__file__).parent.parent / "guard/sent"
IN_CONTAINER = "/launch-guard"
_KEYS, _CONTROL = "launch_guard.Keys", "launch_guard.Control"


def with_guard(plan: Plan, variables: Variables) -> Plan:
    """vLLM runs its last middleware first, so ours come after the user's."""
    if plan.kind is not VLLM or _has_rust_frontend(plan):
        return plan
    words: list[str] = []
    if plan.policy.standby == ASLEEP:
        variables.add_secret(Secret(CONTROL_KEY, CONTROL_KEY, LAUNCHER, ENGINE), new_control_key())
        words += ["--middleware", _CONTROL]
    if plan.has_api_key:
        words += ["--middleware", _KEYS]
    programs = (replace(p, argv=(*p.argv, *words)) if p.is_rank else p for p in plan.programs)
    return replace(plan, programs=tuple(programs), secrets=tuple(variables.secrets))


def new_control_key() -> str:
    return os.urandom(16).hex()


def is_used_by(program: Program) -> bool:
    return program.is_rank and (_KEYS in program.argv or _CONTROL in program.argv)


def checks_keys(plan: Plan) -> bool:
    return any(_KEYS in rank.argv for rank in plan.ranks)


def warning(plan: Plan) -> str:
    """For a vLLM that should have the guard, and has not."""
    if plan.kind is not VLLM or not plan.server or is_used_by(plan.server):
        return ""
    if not plan.has_api_key and plan.policy.standby != ASLEEP:
        return ""
    way_out = "Its Rust frontend takes none" if _has_rust_frontend(plan) else "`launch restart --reload` adds it"
    return f"It runs without the launcher's guard, so endpoints outside /v1 need no key. {way_out}."


def _has_rust_frontend(plan: Plan) -> bool:
    return (plan.tuning | plan.ranks[0].env).get("VLLM_USE_RUST_FRONTEND", "0") not in ("", "0")
