"""What an engine that has just come up shows of itself. These functions block."""

from contextlib import suppress

from launcher.engines import probes
from launcher.engines.api import ProbeFailed
from launcher.plan import guard
from launcher.records.status import Cause
from launcher.supervise import answers
from launcher.supervise.child import Failure
from launcher.supervise.context import Context

_OPEN = "the engine answers without its API key"
_OPEN_ADVICE = "The key or the guard did not reach it. A wrapper has to pass on its arguments and variables."
_GARBAGE_ADVICE = "Look at the weights, the quantisation and the KV cache's type. `launch diff` shows what has changed."


def warnings(context: Context) -> dict[str, str]:
    """By kind, with "" for what is in order."""
    api, timeout = context.api, context.policy.health_timeout
    found = dict.fromkeys(("probe", "metrics"), "")
    if api.kind is probes.HEALTH:
        found["probe"] = "No probe is known for this kind of model. Only /health is checked, which can miss a hang."
    if "running" not in api.metrics(timeout) and not context.plan.router_url:
        found["metrics"] = (
            "The engine reports no metrics (DISABLE_LOG_STATS?). So its load and drafts are not watched, a hang may "
            "not be restarted, and a stop waits for the whole LAUNCH_DRAIN_TIMEOUT."
        )
    return found


def require_sound(context: Context) -> None:
    """An engine that is open to anybody, or answers garbage twice in a row, must not take a sound one's place."""
    plan, timeout = context.plan, context.policy.health_timeout
    is_known_to_be_open = bool(guard.warning(plan))  # `status` says so, and a crash must not end such a run
    if plan.api_key(context.secret_values) and not is_known_to_be_open and context.api.is_open(timeout):
        raise Failure(_OPEN, cause=Cause.GATE, advice=_OPEN_ADVICE)
    with suppress(ProbeFailed):
        if answers.garbage(context, timeout) and (garbage := answers.garbage(context, timeout)):
            raise Failure(garbage, cause=Cause.GATE, advice=_GARBAGE_ADVICE)
