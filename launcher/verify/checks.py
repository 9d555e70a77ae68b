"""The checks: what is asked of each kind of model, and what counts as a right answer.

A check of knowledge has several questions, so that one near tie cannot decide it. The checks of form need no
knowledge, and so also work on a poor model. Names are stored with runs: a check that changes needs a new one.
"""

import json
import math
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from launcher.engines import probes
from launcher.host import commands
from launcher.plan.model import CHAT, OwnCheck
from launcher.storage import Json
from launcher.verify.replies import Reply

TOOLS = "a request with tools"
_GREEDY = {"temperature": 0}
_RECALL_LENGTHS = (400, 3000, 12000)  # These are in tokens, roughly.
_LEAST_USUAL_CONTEXT = 2048
_TOKENS_A_LINE = 13
_MATCH = "import json, re, sys; print(bool(re.search(*json.load(sys.stdin))))"
_LONGEST_MATCH = 5


class Question(NamedTuple):
    path: str
    body: Json | None
    is_right: Callable[[Reply], bool | None]  # None means that there is no telling.
    may_run_out: bool = False  # More tokens could make a wrong answer right.


class Check(NamedTuple):
    name: str
    questions: tuple[Question, ...]
    is_own: bool = False
    is_repeat: bool = False  # It waits for the check before it, which fills the prefix cache.


def _chat(*turns: str, tokens: int, **more: object) -> Json:
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]
    return {"messages": messages, "max_tokens": tokens, **_GREEDY, **more}


def _mentions(word: str, reply: Reply) -> bool:
    return word.lower() in f"{reply.reasoning} {reply.text}".lower()


def _asking(word: str, room: int, *turns: str) -> Question:
    return Question(CHAT, _chat(*turns, tokens=room, return_token_ids=True), partial(_mentions, word), may_run_out=True)


def _completing(word: str, prompt: str) -> Question:
    body = {"prompt": prompt, "max_tokens": 2, **_GREEDY}
    return Question(probes.TEXT.path, body, partial(_mentions, word))


def _conversation(room: int) -> Check:
    pets = "My dog is called Rex, and my cat Luna."
    questions = (
        _asking("Rex", room, f"{pets} What is my cat called?", "Luna.", "And my dog?"),
        _asking("Luna", room, f"{pets} What is my dog called?", "Rex.", "And my cat?"),
    )
    return Check("a chat of several turns", questions)


def _known_answers() -> Check:
    facts = {
        "Paris": "The capital of Italy is Rome. The capital of France is",
        "Thursday": "Monday, Tuesday, Wednesday,",
        "six": "one, two, three, four, five,",
        "April": "January, February, March,",
    }
    return Check("known answers", tuple(_completing(word, prompt) for word, prompt in facts.items()))


def _stream() -> Check:
    def is_whole(reply: Reply) -> bool:
        return bool(reply.finish and not reply.document and (reply.text.strip() or reply.reasoning))

    return Check("a streamed reply", (Question(CHAT, _chat("Say hello.", tokens=4, stream=True), is_whole, True),))


def _whole_prompt() -> Check:
    """Templates add text of their own, so only a message that is longer than that can show that it was dropped."""
    words = 100

    def has_read(reply: Reply) -> bool | None:
        counted = (reply.document.get("usage") or {}).get("prompt_tokens")
        return None if counted is None else bool(counted >= words)

    return Check("the message reaches the model", (Question(CHAT, _chat(" a" * words, tokens=1), has_read),))


def _json_to_a_schema() -> Check:
    cities = ["Oslo", "Rome"]
    schema = {
        "type": "object",
        "properties": {"city": {"type": "string", "enum": cities}},
        "required": ["city"],
        "additionalProperties": False,
    }
    form = {"type": "json_schema", "json_schema": {"name": "place", "schema": schema}}

    def fits(reply: Reply) -> bool | None:
        if reply.is_cut and re.fullmatch(r'[\s{}":]*(city)?[\s":]*(Oslo|Rome)?[\s"]*', reply.text):
            return None  # A schema allows any number of blanks, and a poor model may write nothing else.
        return json.loads(reply.text) in [{"city": city} for city in cities]

    body = _chat("Name the capital of Norway, in JSON.", tokens=16, response_format=form)
    return Check("JSON to a schema", (Question(CHAT, body, fits, may_run_out=True),))


def _tools(tokens: int) -> Iterator[Check]:
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_weather", "description": "Get the weather in a city.", "parameters": parameters}
    ask = partial(
        _chat, "What is the weather in Oslo? Use the tool.", tools=[{"type": "function", "function": function}]
    )

    def is_call(reply: Reply) -> bool:
        return reply.tool == "get_weather" and (reply.is_cut or '"city"' in reply.arguments)

    yield Check(TOOLS, (Question(CHAT, ask(tokens=1), lambda reply: True),))
    yield Check("a streamed tool call", (Question(CHAT, ask(tokens=tokens, stream=True), is_call, may_run_out=True),))


def _recall(length: int) -> Iterator[Check]:
    """As a plain completion this takes two tokens, also for a model that would reason first in a chat."""
    facts = {"tiger": "The secret password is", "Oscar": "The name of the dog is"}
    lines = ["The train leaves the station, and it arrives on time."] * (length // _TOKENS_A_LINE)
    for place, (word, opening) in enumerate(facts.items(), 1):
        lines.insert(place * len(lines) // 4, f"{opening} {word}.")
    questions = tuple(_completing(word, "\n".join([*lines, opening])) for word, opening in facts.items())
    yield Check(f"recall from {length:,} tokens", questions)
    yield Check(f"recall from {length:,} cached tokens", questions, is_repeat=True)


def of_text_model(context: int | None, has_tools: bool, has_gpu: bool) -> Iterator[Check]:
    """A CPU is spared long prompts and long answers, which would take it minutes."""
    yield from (_conversation(48 if has_gpu else 10), _stream(), _known_answers(), _whole_prompt(), _json_to_a_schema())
    for length in _RECALL_LENGTHS if has_gpu else _RECALL_LENGTHS[:1]:
        if 1.3 * length <= (context or _LEAST_USUAL_CONTEXT):
            yield from _recall(length)
    if has_tools:
        yield from _tools(112 if has_gpu else 12)


_NEIGHBOURS = (
    ("A dog runs in the park.", "A puppy plays on the grass.", "The invoice is due on Friday."),
    ("How do I bake bread?", "A recipe for a loaf.", "The train was late again."),
)


def of_embedding_model() -> Iterator[Check]:
    def is_nearer(reply: Reply) -> bool:
        query, near, far = (entry["embedding"] for entry in reply.document["data"])
        return _cosine(query, near) > _cosine(query, far)

    questions = (Question(probes.EMBEDDING.path, {"input": texts}, is_nearer) for texts in _NEIGHBOURS)
    yield Check("similar texts lie closer", tuple(questions))


def _cosine(a: list[float], b: list[float]) -> float:
    return sum(x * y for x, y in zip(a, b, strict=True)) / (math.hypot(*a) * math.hypot(*b))


def of_reranker() -> Iterator[Check]:
    def is_ranked_first(reply: Reply) -> bool:
        return bool(max(reply.document["results"], key=lambda entry: entry["relevance_score"])["index"] == 1)

    bodies = ({"query": query, "documents": [far, near]} for query, near, far in _NEIGHBOURS)
    yield Check(
        "the relevant text ranks first", tuple(Question(probes.RERANK.path, b, is_ranked_first) for b in bodies)
    )


def of_user(own: OwnCheck) -> Check:
    def matches(reply: Reply) -> bool:
        """The search has a process of its own, since nothing can interrupt a pattern that backtracks."""
        search = json.dumps([own.expect, reply.said])
        return commands.run([sys.executable, "-I", "-S", "-c", _MATCH], search, _LONGEST_MATCH).stdout == "True\n"

    body = _GREEDY | own.body if own.body and own.path.endswith("/completions") else own.body
    return Check(own.name, (Question(own.path, body, matches),), is_own=True)
