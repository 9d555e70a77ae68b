"""Bad and sound changes to the demo's real vLLM behind the door: which are taken back, and what the checks cost."""

import re
import threading
import time
from collections import Counter
from statistics import median

import httpx
from harness import REPO, Machine, free_port, until
from real_vllm import START, altered, fetched

from launcher.demo.install import MODEL

NAME, KEY = "chat", "first-key-of-the-bench"
_BASE = f"""\
LAUNCH_USE=vllm
LAUNCH_DOOR=1
SERVED_MODEL_NAME='chat old-chat'
API_KEY={KEY}
ENABLE_AUTO_TOOL_CHOICE=1
TOOL_CALL_PARSER=hermes
"""
_TURN = "<|im_start|>{{ m.role }}\n%s<|im_end|>\n"
_PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
_TURNS = "{%% for m in messages %%}%s{%% endfor %%}"
_TEMPLATES = {
    "raising": "{{ raise_exception('Conversation roles must alternate') }}",
    "dropping": _TURNS % (_TURN % "{{ m.text }}") + _PROMPT,
    "plain": _TURNS % (_TURN % "{{ m.content }}") + _PROMPT,
    "with a system prompt": "<|im_start|>system\nAnswer briefly.<|im_end|>\n"
    + _TURNS % (_TURN % "{{ m.content }}")
    + _PROMPT,
}
_DRAFTS = 'SPECULATIVE_CONFIG={"method":"ngram","num_speculative_tokens":%d,"prompt_lookup_max":4}'


class Service:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.port = machine, free_port()
        machine.env["LAUNCH_ROOT"] = str(REPO)
        self.change()

    def template(self, kind: str) -> str:
        return f"CHAT_TEMPLATE='{self.machine.write(f'{kind}.jinja', _TEMPLATES[kind])}'"

    def weights(self, how: str | int) -> str:
        return f"MODEL='{altered(self.machine.folder / f'model {how}', how)}'"

    def change(self, *lines: str, options: tuple[str, ...] = ()) -> tuple[int, str]:
        file = self.machine.write(f"{NAME}.env", f"{_BASE}PORT={self.port}\n" + "\n".join(lines))
        done = self.machine.launch(file, "--replace", *options, code=None)
        return done.returncode, done.stderr

    def ask(self, model: str = "chat", words: int = 1) -> int:
        body = {"model": model, "messages": [{"role": "user", "content": " a" * words}], "max_tokens": 1}
        headers = {"Authorization": f"Bearer {KEY}"}
        url = f"http://127.0.0.1:{self.port}/v1/chat/completions"
        return httpx.post(url, json=body, headers=headers, timeout=START, trust_env=False).status_code


class Client(threading.Thread):
    def __init__(self, service: Service, model: str) -> None:
        super().__init__(daemon=True)
        self._service, self._model, self._done, self.statuses = service, model, threading.Event(), Counter[int]()
        self.start()

    def run(self) -> None:
        while not self._done.wait(1):
            self.statuses[self._service.ask(self._model)] += 1

    def finish(self) -> str:
        self._done.set()
        self.join()
        return f"{self.statuses.total() - self.statuses[200]} of {self.statuses.total()} requests failed"


def _first_line(said: str, pattern: str) -> str:
    return next((line for line in said.splitlines() if re.search(pattern, line)), said.strip()[-300:])


def bad_changes(machine: Machine) -> None:
    service = Service(machine)
    assert service.ask(words=1500) == 200
    changes = {
        "no template": [service.weights("no template")],
        "a template that raises": [service.template("raising")],
        "a template that drops the user": [service.template("dropping")],
        "NaN weights": [service.weights("nan")],
        "2-bit weights": [service.weights(2)],
        "a wrong RoPE base": ['HF_OVERRIDES={"rope_parameters":{"rope_type":"default","rope_theta":1000}}'],
        "a lost tool parser": ["LAUNCH_UNSET=ENABLE_AUTO_TOOL_CHOICE TOOL_CALL_PARSER"],
        "a context shorter than the traffic": ["MAX_MODEL_LEN=1280"],
        "every name lost": ["SERVED_MODEL_NAME=renamed"],
        "the name in use lost": ["SERVED_MODEL_NAME=chat"],
    }
    caught = 0
    for title, lines in changes.items():
        client = Client(service, "old-chat")
        code, said = service.change(*lines)
        outcome = f"exit {code}: {_first_line(said, 'is refused|To keep both' if code else 'Verified')}"
        if not code:
            began = time.monotonic()
            until(lambda began=began: not machine.status(NAME)["probation"] or time.monotonic() > began + 60, 70)
            if not machine.status(NAME)["probation"]:
                code, outcome = 1, f"rolled back {time.monotonic() - began:.0f} s after the command"
                until(lambda: service.ask("old-chat") == 200, START)
            else:
                outcome = f"MISSED, {outcome}"
                machine.launch("rollback", "--no-deep")
        caught += bool(code)
        print(f"{title}: {outcome}; {client.finish()}", flush=True)
    print(f"Bad changes refused or rolled back: {caught} of {len(changes)}")


def sound_changes(machine: Machine) -> None:
    """Each takes the place of the one before. The deep check has no part in the result, and is left out."""
    service = Service(machine)
    changes = {
        "4-bit weights": [service.weights(4)],
        "back to bfloat16, with 2 sequences": ["MAX_NUM_SEQS=2"],
        "8-bit weights": [service.weights(8)],
        "16 sequences": ["MAX_NUM_SEQS=16"],
        "batches of 256 tokens": ["MAX_NUM_BATCHED_TOKENS=256"],
        "float32": ["DTYPE=float32"],
        "drafts on": [_DRAFTS % 5],
        "shorter drafts": [_DRAFTS % 2],
        "drafts off": [],
        "a template without a system prompt": [service.template("plain")],
        "a template with another system prompt": [service.template("with a system prompt")],
        "no prefix cache": ["ENABLE_PREFIX_CACHING=0"],
        "a longer context": ["MAX_MODEL_LEN=8192"],
        "a shorter context that fits the traffic": ["MAX_MODEL_LEN=1024"],
        "a smaller KV cache": ["KV_CACHE_MEMORY_BYTES=128M"],
        "a larger model": [f"MODEL={fetched(MODEL.replace('135M', '360M'))}"],
        "a smaller model": [],
        "a new key": [f"API_KEY='{KEY} second-key-of-the-bench'"],
        "one more name": ["SERVED_MODEL_NAME='chat old-chat new-chat'"],
        "sampling by default": ['OVERRIDE_GENERATION_CONFIG={"temperature":1.0}'],
        "5-bit weights": [service.weights(5)],
    }
    refused, seconds = 0, []
    for title, lines in changes.items():
        code, said = service.change(*lines, options=("--no-deep",))
        is_kept = not code and {service.ask() for _ in range(12)} == {200}
        refused += not is_kept
        seconds += map(float, re.findall(r"^Verified.* in ([\d.]+)s", said, re.MULTILINE))
        outcome = _first_line(said, "Verified|is refused") if code or "Verified" in said else "no change to check"
        print(f"{title}: {'' if is_kept else 'REFUSED, '}{outcome}", flush=True)
    print(f"Sound changes refused: {refused} of {len(changes)}")
    print(f"The checks took {median(seconds):.1f} s in the median, and at most {max(seconds):.1f} s; target 20 s")
