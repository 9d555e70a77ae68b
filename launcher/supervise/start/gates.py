"""What a new engine has to pass besides giving a token: the lines of its log, and the warm-up."""

import re
from collections.abc import Callable

from launcher.engines import probes
from launcher.engines.client import EngineClient, ProbeFailed
from launcher.engines.metrics import Metrics
from launcher.plan import guard
from launcher.plan.model import Policy
from launcher.state.status import Cause
from launcher.supervise.context import Context
from launcher.supervise.process import lifetime
from launcher.supervise.programs.child import Failure
from launcher.verify import garbage

WARMUP_TOKENS = 16
_OPEN = "the engine answers without its API key"
_OPEN_ADVICE = "The key or the guard did not reach it. A wrapper has to pass on its arguments and variables."


class LogGates:
    def __init__(self, policy: Policy, has_new_engine: bool) -> None:
        self._expected, self._rejected = list(policy.expect_log) if has_new_engine else [], policy.reject_log

    def see(self, program: str, line: str) -> None:
        self._expected = [pattern for pattern in self._expected if not re.search(pattern, line)]
        if rejected := next((pattern for pattern in self._rejected if re.search(pattern, line)), None):
            raise Failure(f"{program} logged {rejected!r} (LAUNCH_REJECT_LOG): {line.strip()[:300]}", cause=Cause.GATE)

    def require_expected(self) -> None:
        if self._expected:
            raise Failure(f"the engine never logged {self._expected[0]!r} (LAUNCH_EXPECT_LOG)", cause=Cause.GATE)


async def warm_up(api: "EngineClient", policy: Policy, enter: Callable[[str], object]) -> None:
    def request(prompt: str) -> None:
        if api.embeds:
            api.probe(policy.start_timeout)
            return
        answer = api.complete(prompt, WARMUP_TOKENS, policy.start_timeout, exactly=True)
        if wrong := garbage.in_answer(answer):
            raise ProbeFailed(wrong)
        if answer.tokens != WARMUP_TOKENS:
            raise ProbeFailed(f"{answer.tokens} of {WARMUP_TOKENS} tokens came back")

    rounds = [
        (f"warm-up at concurrency {width}", [f"Warm-up {number}: count on." for number in range(width)])
        for width in policy.warmup
    ]
    if policy.warmup_prompt:
        rounds.append(("warm-up with a long prompt", [" a" * policy.warmup_prompt]))  # Each " a" is one token.
    for phase, prompts in rounds:
        enter(phase)
        try:
            await lifetime.all_of(*(lifetime.in_thread(request, prompt) for prompt in prompts))
        except ProbeFailed as failure:
            raise Failure(f"the {phase} failed: {failure}", cause=Cause.GATE) from None


def warnings(context: Context, metrics: Metrics) -> dict[str, str]:
    """Return the warnings by kind, with "" for what is in order."""
    found = dict.fromkeys(("probe", "metrics"), "")
    if context.api.kind is probes.HEALTH:
        found["probe"] = "No probe is known for this kind of model. Only /health is checked, which can miss a hang."
    if "running" not in metrics and not context.plan.router_url:
        found["metrics"] = (
            "The engine reports no metrics (DISABLE_LOG_STATS?). So its load, its drafts and clients' errors are not "
            "watched, a hang may not be restarted, and every stop waits as if there were requests."
        )
    return found


def require_guarded(context: Context) -> None:
    """An engine that is open to anybody must not take a guarded one's place."""
    plan, timeout = context.plan, context.policy.health_timeout
    is_known_to_be_open = bool(guard.warning(plan))  # `status` says so, and a crash must not end such a run.
    if plan.api_key(context.secret_values) and not is_known_to_be_open and context.api.is_open(timeout):
        raise Failure(_OPEN, cause=Cause.GATE, advice=_OPEN_ADVICE)
