"""Real vLLM behind the door, and the `openai` client with its retries off."""

import os
import signal
import threading
from collections import Counter

import openai
from harness import until

RUN, OTHER = "D-kv6-async-pack-door-tiny", "vllm-door-tiny"
START = 900
QUESTION = [{"role": "user", "content": "Count from one to fifty."}]


class Clients:
    def __init__(self, url):
        self._client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, timeout=START)
        self._model = self._client.models.list().data[0].id
        self.served, self.failures, self.done = Counter(), [], threading.Event()
        self.is_streaming = threading.Event()
        self.threads = [threading.Thread(target=self._ask_forever, args=[s], daemon=True) for s in (False, True)]
        for thread in self.threads:
            thread.start()

    def _ask_forever(self, stream):
        while not self.done.wait(1):  # the pause leaves CPU for a successor's start
            has_begun = False
            try:
                reply = self._client.chat.completions.create(
                    model=self._model, messages=QUESTION, max_tokens=12, stream=stream
                )
                has_begun, chunks = True, []
                for chunk in reply if stream else [reply]:
                    chunks.append(chunk)
                    if stream:
                        self.is_streaming.set()
                assert chunks[-1].choices[0].finish_reason
                self.served[stream] += 1
            except Exception as error:
                self.failures.append((has_begun, repr(error)))

    def failures_so_far(self):
        before = self.served.copy()
        until(lambda: all(self.served[stream] > before[stream] for stream in (False, True)), START)
        return self.failures


def test_no_operation_fails_a_request(demo):
    tiny = "KV_CACHE_MEMORY_BYTES=64M\nMAX_MODEL_LEN=512\n"
    demo.write("profiles/tiny.env", tiny)
    demo.launch(RUN, "--gpus", "none")
    clients, pids = Clients(demo.status(RUN)["url"]), {demo.pid(name=RUN)}

    def fails_none(*command, serving=RUN, code=0):
        demo.launch(*command, code=code)
        assert clients.failures_so_far() == [], command
        pids.add(demo.pid(name=serving))

    try:
        fails_none("restart")
        demo.write("profiles/tiny.env", f"{tiny}MAX_NUM_SEQS=3\n")
        fails_none("restart", "--reload", "--no-deep")
        demo.write("profiles/tiny.env", f"{tiny}MAX_MODEL_LEN=1000000\n")
        fails_none("restart", "--reload", "--no-deep", code=1)
        demo.write("profiles/tiny.env", tiny)
        fails_none(OTHER, "--gpus", "none", "--replace", "--no-deep", serving=OTHER)
        fails_none("rollback", "--no-deep")
        assert len(pids) == 5  # the bad reload never touched the engine that served
        engine = demo.pid(name=RUN)
        clients.is_streaming.clear()
        assert clients.is_streaming.wait(START)
        os.kill(engine, signal.SIGKILL)
        demo.reaches("ready", RUN, START, restarts=1)
        assert [has_begun for has_begun, _ in clients.failures_so_far()] in ([], [True])
        requests = demo.json("runs", RUN)["requests"]
        assert (requests["waited"], requests["failed"]) == (2, len(clients.failures))
        print(f"served {dict(clients.served)}; in the crash: {requests}")
    finally:
        clients.done.set()
