"""Putting the launcher's guard into an engine that has an API key or a sleeping standby."""

import os
from dataclasses import replace

from launcher.config.secrets import CONTROL_KEY
from launcher.engines.interface import Guard
from launcher.plan.model import ASLEEP, ENGINE, LAUNCHER, Plan, Program, Secret
from launcher.plan.variables import Variables

IN_CONTAINER = "/launch-guard"


def with_guard(plan: Plan, variables: Variables) -> Plan:
    """The engine runs its last middleware first, so ours come after the user's."""
    if not (guard := plan.kind.guard) or _is_defeated(plan, guard):
        return plan
    options = []
    if plan.policy.standby == ASLEEP:
        variables.add_secret(Secret(CONTROL_KEY, CONTROL_KEY, LAUNCHER, ENGINE), new_control_key())
        options.append(guard.checks_control)
    if plan.has_api_key:
        options.append(guard.checks_keys)
    programs = (p.with_flags(p.flags.plus(*options)) if p.is_rank else p for p in plan.programs)
    return replace(plan, programs=tuple(programs), secrets=tuple(variables.secrets))


def new_control_key() -> str:
    return os.urandom(16).hex()


def used_by(plan: Plan, program: Program) -> Guard | None:
    guard = plan.kind.guard
    return guard if guard and {guard.checks_keys, guard.checks_control} & set(program.flags.options) else None


def checks_keys(plan: Plan) -> bool:
    guard = plan.kind.guard
    return guard is not None and any(guard.checks_keys in rank.flags.options for rank in plan.ranks)


def warning(plan: Plan) -> str:
    """Tell of an engine that should have the guard, and does not."""
    if not (guard := plan.kind.guard) or not plan.server or used_by(plan, plan.ranks[0]):
        return ""
    if not plan.has_api_key and plan.policy.standby != ASLEEP:
        return ""
    way_out = guard.why_defeated if _is_defeated(plan, guard) else "`launch restart --reload` adds it"
    return f"It runs without the launcher's guard, so endpoints outside /v1 need no key. {way_out}."


def _is_defeated(plan: Plan, guard: Guard) -> bool:
    return (plan.tuning | plan.ranks[0].env).get(guard.defeated_by, "0") not in ("", "0")
