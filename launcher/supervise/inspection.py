"""What an engine that has just come up shows of itself. None of it fails the start."""

from contextlib import suppress

from launcher.engines import probes
from launcher.engines.api import ProbeFailed
from launcher.supervise import answers
from launcher.supervise.context import Context

_REFUSAL_COMES_WITHIN = 5.0


def warnings(context: Context) -> dict[str, str]:
    """By kind, with "" for what is in order. It blocks."""
    api, timeout = context.api, context.policy.health_timeout
    found = dict.fromkeys(("key", "probe", "metrics"), "")
    if context.plan.api_key(context.secret_values) and api.is_open(_REFUSAL_COMES_WITHIN):
        found["key"] = (
            "THE ENGINE ANSWERS WITHOUT ITS API KEY: anybody who reaches its port can use it. Either the key did not "
            "arrive (sudo and wrappers drop variables), or the engine does not guard this model's endpoint."
        )
    if api.kind is probes.HEALTH:
        found["probe"] = "No probe is known for this kind of model. Only /health is checked, which can miss a hang."
    if "running" not in api.metrics(timeout) and not context.plan.router_url:
        found["metrics"] = (
            "The engine reports no metrics (DISABLE_LOG_STATS?). So its load and drafts are not watched, a hang may "
            "not be restarted, and a stop waits for the whole LAUNCH_DRAIN_TIMEOUT."
        )
    return found


def garbage(context: Context) -> str:
    with suppress(ProbeFailed):
        return answers.garbage(context, context.policy.health_timeout)
    return ""
