"""What a new engine has to pass besides giving a token: the lines of its log, and the warm-up."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from launcher.plan.model import Policy
from launcher.records.status import Cause
from launcher.supervise import lifetime
from launcher.supervise.child import Failure

if TYPE_CHECKING:
    from launcher.engines.api import Api

WARMUP_TOKENS = 16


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


async def warm_up(api: "Api", policy: Policy, enter: Callable[[str], object]) -> None:
    from launcher.engines.api import ProbeFailed

    def request(prompt: str) -> None:
        if api.embeds:
            api.probe(policy.start_timeout)
        elif (tokens := api.complete(prompt, WARMUP_TOKENS, policy.start_timeout, exactly=True)[1]) != WARMUP_TOKENS:
            raise ProbeFailed(f"{tokens} of {WARMUP_TOKENS} tokens came back")

    rounds = [
        (f"warm-up at concurrency {width}", [f"Warm-up {number}: count on." for number in range(width)])
        for width in policy.warmup
    ]
    if policy.warmup_prompt:
        rounds.append(("warm-up with a long prompt", [" a" * policy.warmup_prompt]))  # a token each
    for phase, prompts in rounds:
        enter(phase)
        try:
            await lifetime.all_of(*(lifetime.in_thread(request, prompt) for prompt in prompts))
        except ProbeFailed as failure:
            raise Failure(f"the {phase} failed: {failure}", cause=Cause.GATE) from None
