"""The stand-ins as a small chat model, with vLLM's refusals and its counts of requests. Standard library only.

FAKE_TEMPLATE is none, raises or drops. FAKE_WEIGHTS is repeats, silent, forgets or "cannot decode". FAKE_CHAT is
garbage, hangs, crawls, thinks, wordy, stumbles or kills. The tool parser `hermes` fits this model, and any other
leaves a streamed call as text. FAKE_CLIENTS is the status that everybody but the launcher gets.
"""

import json
import os
import re
import sys
import threading
from collections import Counter

from core import knob

CHAT = "/v1/chat/completions"
HANGS = "hangs"
_KNOWN = {
    "Rome. The capital of France is": " Paris.",
    "Wednesday,": " Thursday,",
    "five,": " six,",
    "March,": " April,",
}
_RECALLED = re.compile(r"\n(The [a-z ]+ is) (\w+)\..*\n\1$", re.DOTALL)
_FACTS = {r"And my dog\?": r"dog is called (\w+)", r"And my cat\?": r"my cat (\w+)"}
_BUCKETS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000, float("inf"))
_counts, _lock, _seen = Counter(), threading.Lock(), set()


def values(name):
    following = sys.argv[sys.argv.index(name) + 1 :] if name in sys.argv else []
    return following[: next((at for at, word in enumerate(following) if word.startswith("--")), None)]


def context():
    given = "".join(values("--max-model-len"))
    return int(given) if given.isdigit() else 2**21


def count(metric, by=1, **labels):
    pairs = ",".join(f'{name}="{value}"' for name, value in labels.items())
    with _lock:
        _counts[f"{metric}{{{pairs}}}"] += by


def count_reply(path, status):
    count("http_requests_total", handler=path.partition("?")[0], method="POST", status=f"{status // 100}xx")


def metrics():
    with _lock:
        return "".join(f"{series} {value}\n" for series, value in _counts.items())


def _error(status, message):
    return status, {"error": {"message": message, "code": status}}


def answer(target, request, adapters=()):
    """The status and the body; or HANGS; or None for a plain completion, which is the caller's to make."""
    path, _, query = target.partition("?")
    names = values("--served-model-name") or values("--model-path") or [sys.argv[2]]
    if knob("clients") and query != "launch-probe":
        return _error(int(knob("clients")), "broken for clients")
    if request.get("max_tokens", 1) > 1 and knob("weights") == "cannot decode":
        return _error(500, "broken after the first token")
    if request.get("model", names[0]) not in (*names, *adapters):
        return _error(404, f"The model `{request['model']}` does not exist.")
    if request.get("model") in adapters:
        count("vllm:lora_requests_info", running_lora_adapters=request["model"])
    prompt = " ".join(message["content"] for message in request.get("messages", ())) or str(request.get("prompt", ""))
    if path == CHAT and knob("template") == "drops":
        prompt = "assistant"
    if (length := len(prompt.split())) >= context():
        return _error(400, f"This model's maximum context length is {context()} tokens.")
    count("vllm:request_prompt_tokens_sum", length)
    for bound in _BUCKETS:
        count("vllm:request_prompt_tokens_bucket", length <= bound, le=str(bound).replace("inf", "+Inf"))
    if path == CHAT:
        return _chat(request, prompt, length)
    if "logprobs" in request:
        likeliest = {"a": -float(knob("doubt", 0.1)), "b": -3.0}
        return 200, {"choices": [{"text": "a", "logprobs": {"top_logprobs": [likeliest]}}]}
    if prompt.startswith("The train") and (fact := _RECALLED.search(prompt)):
        return 200, {"choices": [{"text": " train" if knob("weights") == "forgets" else _spoilt(f" {fact[2]}")}]}
    if known := next((text for ending, text in _KNOWN.items() if prompt.endswith(ending)), None):
        return 200, {"choices": [{"text": _spoilt(known), "finish_reason": "length"}]}
    return None


def _text_of(path):
    with open(path) as file:
        return file.read()


def _spoilt(text):
    return {"repeats": " the the the", "silent": ""}.get(knob("weights"), text)


def _chat(request, prompt, length):
    if knob("template") in ("none", "raises") or any(
        "raise_exception" in _text_of(one) for one in values("--chat-template")
    ):
        return _error(400, "You must provide a chat template." if knob("template") == "none" else "No such role.")
    if request.get("tools") and not {"--enable-auto-tool-choice", "--tool-call-parser"} <= set(sys.argv):
        return _error(400, '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set')
    if knob("chat") in (HANGS, "crawls", "kills"):
        return os._exit(1) if knob("chat") == "kills" else HANGS
    if knob("chat") == "stumbles" and prompt not in _seen:
        _seen.add(prompt)
        return _error(500, "once")
    message, finish = {"content": _spoilt(_reply_to(request, prompt))}, "stop"
    if knob("chat") == "thinks":
        message, finish = {"content": None, "reasoning": "Let me see."}, "length"
    elif knob("chat") == "wordy" and request["max_tokens"] < 32:
        message, finish = {"content": "That is a fine question"}, "length"
    elif knob("chat") == "garbage" and len(request["messages"]) > 1:
        message, finish = {"content": "!" * request["max_tokens"]}, "length"
    elif request.get("tools") and (values("--tool-call-parser") == ["hermes"] or not request.get("stream")):
        message = {"tool_calls": [{"function": {"name": "get_weather", "arguments": '{"city": "Oslo"}'}}]}
        count("vllm:tool_call_parser_invocations_total", outcome="tool_call")
    if not request.get("stream"):
        return 200, {"choices": [{"message": message, "finish_reason": finish}], "usage": {"prompt_tokens": length}}
    events = [{"delta": {"role": "assistant"}}, {"delta": message}, {"delta": {}, "finish_reason": finish}]
    return 200, "".join(f"data: {json.dumps({'choices': [event]})}\n\n" for event in events) + "data: [DONE]\n\n"


def _reply_to(request, prompt):
    if request.get("response_format"):
        return '{"city": "Oslo"}'
    if request.get("tools"):
        return '<tool_call>{"name": "get_weather", "arguments": {"city": "Oslo"}}</tool_call>'
    for question, fact in _FACTS.items():
        if re.search(question, prompt):
            return f"It is {re.search(fact, prompt)[1]}."
    return f"Hello! We sell {knob('product', 'kayaks')}."
