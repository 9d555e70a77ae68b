"""Running all the checks on an engine, and holding them against a predecessor's results. This blocks."""

import json
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace

from launcher.engines import probes
from launcher.engines.client import EngineClient, ProbeFailed
from launcher.plan.model import OwnCheck, Plan
from launcher.verify import checks, garbage, probabilities
from launcher.verify.checks import Check
from launcher.verify.grading import Grader, Try
from launcher.verify.results import Probabilities, Result, Results, Verdict

_AT_ONCE, _AT_ONCE_ON_A_CPU = 16, 4  # On a CPU, more requests would only wait until their deadline.
_PROMPTS = probabilities.PROMPTS[:4]


def examine(
    api: EngineClient,
    plan: Plan,
    has_gpu: bool,
    blank: Results,
    baseline: Results | None,
    redact: Callable[[str], str],
    own: Iterable[OwnCheck] | None = None,
    repeats_all: bool = False,
) -> Results:
    """Fill in `blank`, which says what is examined. Only a failure that would count is tried a second time.

    `own` takes the place of the Plan's own checks. With `repeats_all`, every failure counts.
    """
    began, timeout, before = time.monotonic(), plan.policy.health_timeout, baseline or Results()
    found = with_sample(api, timeout, blank, baseline, redact)
    if found.losses:  # The other checks would only get garbage too.
        return replace(found, seconds=round(time.monotonic() - began, 2))
    grader, is_text = Grader(api, timeout, redact), api.kind is probes.TEXT
    wanted = [*_built_in(api, plan, has_gpu, before), *map(checks.of_user, plan.checks if own is None else own)]

    def judge(check: Check, after: list[Future[Result]]) -> Result:
        wait(after)
        if grader.is_out_of_patience:
            return Result(check.name, Verdict.UNJUDGED, answer="it was not asked, since others got no answer in time")
        first, good = grader.attempt(check), before.good_answer(check.name)
        would_count = repeats_all or check.is_own or first.has_garbage or good is not None
        if first.looks_bad and would_count:
            return _after_two(first, grader.attempt(check, is_last=True), good)
        return first.result()

    def predict(prompt: str) -> Probabilities:
        return () if grader.is_out_of_patience else probabilities.next_tokens(api, prompt, timeout)

    with ThreadPoolExecutor(_AT_ONCE if has_gpu else _AT_ONCE_ON_A_CPU) as pool:
        judged: list[Future[Result]] = []
        for check in wanted:
            judged.append(pool.submit(judge, check, judged[-1:] if check.is_repeat else []))
        found = replace(found, probabilities=tuple(pool.map(predict, _PROMPTS if is_text else ())))
    return replace(
        found,
        checks=(*found.checks, *(future.result() for future in judged)),
        first_token_ms=_time_a_probe(api, timeout),
        seconds=round(time.monotonic() - began, 2),
        compared_with=before.run_id if before.checks else "",
        distance=probabilities.distance(before.probabilities, found.probabilities),
        first_token_ms_before=before.first_token_ms,
    )


def with_sample(
    api: EngineClient, timeout: float, blank: Results, baseline: Results | None, redact: Callable[[str], str]
) -> Results:
    """Make the one check that every start gets. Only the same subject is held to an earlier sample."""
    earlier = baseline.sample if baseline and baseline.subject == blank.subject else None
    try:
        if not api.kind:
            api.probe(timeout)
        sample, wrong = garbage.look_twice(api, timeout, earlier)
    except ProbeFailed as failure:
        return replace(blank, checks=(Result(garbage.NAME, Verdict.UNJUDGED, answer=redact(str(failure))),))
    if wrong:
        good = (baseline or Results()).good_answer(garbage.NAME) or ""
        result = Result(garbage.NAME, Verdict.FAILED, api.sample_request, redact(wrong), good, is_fatal=True)
        return replace(blank, checks=(result,))
    result = Result(garbage.NAME, Verdict.PASSED, api.sample_request, redact(json.dumps(sample.text)))
    return replace(blank, checks=(result,), sample=earlier or (sample if sample.is_varied else None))


def _built_in(api: EngineClient, plan: Plan, has_gpu: bool, before: Results) -> Iterable[Check]:
    if api.kind is not probes.TEXT:
        by_path = {probes.EMBEDDING.path: checks.of_embedding_model, probes.RERANK.path: checks.of_reranker}
        return by_path.get(api.kind.path if api.kind else "", tuple)()
    # Another model may rightly come without tools.
    had_tools = before.model == plan.model and before.good_answer(checks.TOOLS) is not None
    has_tools = had_tools or plan.kind.takes_tools(plan.ranks[0].flags)
    return checks.of_text_model(api.context_length(plan.policy.health_timeout), has_tools, has_gpu)


def _after_two(first: Try, second: Try, good: str | None) -> Result:
    result = second.result()
    if result.verdict is not Verdict.FAILED:
        return result
    is_fatal = second.check.is_own or (first.has_garbage and second.has_garbage)
    return replace(
        result, verdict=Verdict.FAILED if good is None else Verdict.LOST, before=good or "", is_fatal=is_fatal
    )


def _time_a_probe(api: EngineClient, timeout: float) -> float | None:
    began = time.monotonic()
    with suppress(ProbeFailed):
        api.probe(timeout)
        return round(1000 * (time.monotonic() - began), 1)
    return None
