"""One try at one check: asking its questions, and marking the answers."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple

from launcher.engines.client import EngineClient, ProbeFailed, TimedOut
from launcher.engines.probes import Answer
from launcher.storage import Json
from launcher.verify import garbage
from launcher.verify.checks import Check, Question
from launcher.verify.replies import Reply
from launcher.verify.results import Result, Verdict

_CLEAR_MAJORITY = 0.75
_MORE_TOKENS = 48  # A second try has twice the room and this much more, so that a wordy model gets to its answer.
_NO_FAULT_OF_THE_MODEL = (401, 429, 503)
_TOO_LONG = re.compile(r"maximum context length|max_model_len|maximum model length|model's context length")
_LONG_PROMPT = 10_000  # In characters. Reading such a prompt can take long, and moves no counter.
_MOST_TIMEOUTS = 2
_SHOWN = 240


class Mark(Enum):
    """The mark of one answer. The earlier in this list, the more it tells of a check that has not passed."""

    GARBAGE = auto()
    WRONG = auto()
    CUT = auto()  # It ran out of tokens or time before it was right.
    UNSURE = auto()
    RIGHT = auto()


class Marked(NamedTuple):
    mark: Mark
    request: str
    answer: str


class Try(NamedTuple):
    check: Check
    answers: list[Marked]

    def _is_mostly(self, *marks: Mark) -> bool:
        return sum(one.mark in marks for one in self.answers) >= _CLEAR_MAJORITY * len(self.check.questions)

    @property
    def has_garbage(self) -> bool:
        return any(one.mark is Mark.GARBAGE for one in self.answers)

    @property
    def looks_bad(self) -> bool:
        return self.has_garbage or self._is_mostly(Mark.WRONG, Mark.CUT)

    def result(self) -> Result:
        if self.has_garbage or self._is_mostly(Mark.WRONG):
            verdict = Verdict.FAILED
        else:
            verdict = Verdict.PASSED if self._is_mostly(Mark.RIGHT) else Verdict.UNJUDGED
        choose = max if verdict is Verdict.PASSED else min
        shown = choose(self.answers, key=lambda one: one.mark.value)
        return Result(self.check.name, verdict, shown.request, shown.answer)


class Grader:
    def __init__(self, api: EngineClient, timeout: float, redact: Callable[[str], str]) -> None:
        self._api, self._timeout, self._redact = api, timeout, redact
        self._timeouts = 0

    @property
    def is_out_of_patience(self) -> bool:
        """Without this, an engine that hangs would cost the deadline once for every check."""
        return self._timeouts >= _MOST_TIMEOUTS

    def attempt(self, check: Check, is_last: bool = False) -> Try:
        answers: list[Marked] = []
        for question in check.questions:
            body = question.body
            if body and question.may_run_out and is_last:
                body = body | {"max_tokens": 2 * body["max_tokens"] + _MORE_TOKENS}
            request = self._shown(f"{question.path} {json.dumps(body, ensure_ascii=False) if body else ''}")
            generated = self._generated() if is_last else None
            try:
                reply = Reply.parse(*self._api.send(question.path, body, self._timeout))
            except ProbeFailed as failure:
                mark = Mark.UNSURE
                if isinstance(failure, TimedOut):
                    self._timeouts += 1
                    mark = Mark.WRONG if self._has_hung(body, generated) else Mark.UNSURE if is_last else Mark.CUT
                # The other questions would only wait as long again.
                answers += [Marked(mark, request, self._shown(str(failure)))] * (len(check.questions) - len(answers))
                break
            answers.append(Marked(_mark(check, question, reply, is_last), request, self._shown(reply.in_words())))
        return Try(check, answers)

    def _generated(self) -> float | None:
        """Leave out the health check's probes, which go on meanwhile."""
        generated = self._api.metrics().get("generated")
        return None if generated is None else generated - self._api.probes_answered

    def _has_hung(self, body: Json | None, generated: float | None) -> bool:
        """Return whether the engine is idle and quick. A busy or slow one is late without being wrong."""
        if generated is None or (now := self._generated()) is None or now > generated or len(str(body)) > _LONG_PROMPT:
            return False
        with suppress(ProbeFailed):
            return bool(self._api.probe(self._timeout / 4))
        return False

    def _shown(self, text: str) -> str:
        text = self._redact(text.strip())
        return text if len(text) <= _SHOWN else f"{text[: _SHOWN // 2]} … {text[-_SHOWN // 2 :]}"


def _mark(check: Check, question: Question, reply: Reply, is_last: bool) -> Mark:
    if reply.is_error:
        # Our prompts need not fit a short context, but the user's own must.
        is_excused = reply.status in _NO_FAULT_OF_THE_MODEL or (_TOO_LONG.search(reply.raw) and not check.is_own)
        return Mark.UNSURE if is_excused else Mark.WRONG
    if garbage.in_answer(Answer(reply.text, len(reply.ids or reply.text), tuple(reply.ids))):
        return Mark.GARBAGE
    try:
        is_right = question.is_right(reply)
    except (ValueError, LookupError, TypeError, ArithmeticError):  # The answer has not even the right form.
        is_right = False
    if is_right:
        return Mark.RIGHT
    if is_right is None or reply.is_still_thinking:
        return Mark.UNSURE
    return Mark.CUT if reply.is_cut and question.may_run_out and not is_last else Mark.WRONG
