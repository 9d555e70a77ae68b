"""Before anything stops: what a new Plan takes away from the clients of the old one. Pure."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from launcher import units
from launcher.engines.catalogue import key_of
from launcher.engines.flags import json_object
from launcher.errors import Findings
from launcher.plan.model import Plan
from launcher.state.status import Traffic
from launcher.verify import checks
from launcher.verify.results import Results
from launcher.verify.wording import WAY_PAST

_NAMES = "served-model-name"


class Gone(NamedTuple):
    flag: str
    what: str
    remedy: str
    is_needed: bool  # Some client is known to need it.


def compare(old: Plan, new: Plan, traffic: Traffic, before: Results, where: Callable[[str], str]) -> Findings:
    """With other weights, clients are expected to change too, so nothing is an error."""
    findings = Findings()
    if new.ranks[0].flags.has("config"):  # The engine's own file may set any of this.
        return findings
    had_tools = traffic.has_tool_calls or before.good_answer(checks.TOOLS) is not None
    for gone in (
        *_names(old, new, traffic),
        *_adapters(old, new, traffic),
        *_context(new, traffic),
        *_tools(old, new, had_tools),
    ):
        message = f"{gone.what} To keep both: {gone.remedy}"
        if gone.is_needed and old.model == new.model:
            findings.error(where(key_of(gone.flag)), f"{message}\n  {WAY_PAST}")
        else:
            findings.warn(where(key_of(gone.flag)), message)
    return findings


def _served_names(plan: Plan) -> list[str]:
    return plan.ranks[0].flags.values(_NAMES) or [plan.model]


def _names(old: Plan, new: Plan, traffic: Traffic) -> Iterator[Gone]:
    """Metrics do not say which of several names a client has sent. Probation finds that out."""
    before, after = _served_names(old), _served_names(new)
    if gone := [name for name in before if name not in after]:
        served = traffic.requests - traffic.errors if gone == before else 0
        clients = f"Clients have sent {served} requests for it, and" if served else "A client that sends it"
        remedy = f"{key_of(_NAMES)}='{' '.join([*after, *gone])}'"
        yield Gone(
            _NAMES, f"The model name {' or '.join(gone)} would be gone. {clients} would get 404.", remedy, served > 0
        )


def _adapters(old: Plan, new: Plan, traffic: Traffic) -> Iterator[Gone]:
    def listed(plan: Plan) -> dict[str, str]:
        entries = plan.ranks[0].flags.values(plan.kind.adapters_flag)
        return {str(json_object(entry).get("name") or entry.partition("=")[0]): entry for entry in entries}

    flag, after = new.kind.adapters_flag, listed(new)
    for name, entry in listed(old).items():
        if name not in after:
            used = ", and clients have used it" if name in traffic.adapters else ""
            yield Gone(flag, f"The adapter {name} would be gone{used}.", f"add {entry} to {key_of(flag)}", bool(used))


def _context(new: Plan, traffic: Traffic) -> Iterator[Gone]:
    flag, longest = new.kind.context_flag, traffic.longest_prompt
    if (given := new.ranks[0].flags.value(flag))[:1].isdigit() and units.size(given) <= longest:
        what = f"A context of {given} is too short: clients have sent prompts of at least {longest} tokens."
        yield Gone(flag, what, f"set {key_of(flag)} above {longest}, with room for the reply", True)


def _tools(old: Plan, new: Plan, had_tools: bool) -> Iterator[Gone]:
    before, after = old.ranks[0].flags, new.ranks[0].flags
    if old.kind.takes_tools(before) and not new.kind.takes_tools(after):
        missing = [flag for flag in new.kind.tool_flags if not after.has(flag)]
        remedy = " ".join(f"{key_of(flag)}={before.value(flag, '1')}" for flag in missing)
        yield Gone(missing[0], "Requests with tools work now, and would be refused.", remedy, had_tools)
