"""Helpers for the tests on the demo's vLLM."""

import hashlib
import json
import os
import re
import subprocess
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import psutil
from harness import until

from launcher.demo.install import MODEL
from launcher.engines.registry import QUIET
from launcher.plan.machine import demo_dir

START = 600
PYTHON = demo_dir() / "bin/python"
_FETCH = """
import os, sys; from huggingface_hub import hf_hub_download, list_repo_files
names = [name for name in list_repo_files(sys.argv[1]) if name.endswith((".json", ".txt", ".safetensors"))]
(folder,) = {os.path.dirname(hf_hub_download(sys.argv[1], name)) for name in names if "/" not in name}
"""
_ALTER = """
import json, shutil, torch; from safetensors.torch import load_file, save_file
folder, how = shutil.copytree(folder, sys.argv[2]), sys.argv[3]
weights = load_file(f"{folder}/model.safetensors")
if how == "nan":
    weights["model.norm.weight"].fill_(float("nan"))
elif how == "no template":
    config = json.load(open(f"{folder}/tokenizer_config.json"))
    del config["chat_template"]
    json.dump(config, open(f"{folder}/tokenizer_config.json", "w"))
else:
    for name in [name for name in weights if name.endswith("proj.weight")]:
        groups = weights[name].float().reshape(-1, 32)
        low, high = groups.aminmax(dim=1, keepdim=True)
        step = ((high - low) / (2 ** int(how) - 1)).clamp(min=1e-9)
        weights[name] = (((groups - low) / step).round() * step + low).reshape(weights[name].shape).bfloat16()
save_file(weights, f"{folder}/model.safetensors", {"format": "pt"})
"""


def _folder_from(script, *arguments):
    command = [PYTHON, "-c", f"{script}\nprint(folder)", *arguments]
    return subprocess.check_output(command, env=os.environ | QUIET, text=True).strip()


def fetched(model):
    return _folder_from(_FETCH, model)


def altered(folder, how):
    """A copy of the demo's model: "nan", "no template", or rounded to this many bits in groups of 32 weights."""
    return _folder_from(_FETCH + _ALTER, MODEL, folder, str(how))


def metric(machine, name, run):
    return sum(map(float, re.findall(rf"^vllm:{name}\S* (\S+)", machine.get("/metrics", run).text, re.MULTILINE)))


def core(machine, run):
    return next(child.pid for child in psutil.Process(machine.pid(name=run)).children() if "Core" in child.name())


class Clients:
    """Two `openai` clients with their retries off, one of them streaming."""

    def __init__(self, url, key="unused"):
        self._client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=START)
        self._model = self._client.models.list().data[0].id
        self.served, self.failures, self._done = Counter(), [], threading.Event()
        self.is_streaming = threading.Event()
        self._threads = [threading.Thread(target=self._ask_forever, args=[s], daemon=True) for s in (False, True)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()

    def _ask_forever(self, stream):
        question = [{"role": "user", "content": "Count from one to fifty."}]
        while not self._done.wait(3):  # The pause leaves CPU for a successor's start.
            has_begun = False
            try:
                reply = self._client.chat.completions.create(
                    model=self._model, messages=question, max_tokens=8, stream=stream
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


class Mirror(ThreadingHTTPServer):
    """A hub with the demo's model, which knows files only under `main` and names two commits for it."""

    OF_THE_LIST, OF_THE_FILES = "1" * 40, "2" * 40

    def __init__(self, snapshot):
        super().__init__(("127.0.0.1", 0), _MirrorHandler)
        self.files = {path.name: path for path in snapshot.iterdir() if path.is_file()}
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _MirrorHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        files, path = self.server.files, self.path.partition("?")[0]
        name = path.removeprefix(f"/{MODEL}/resolve/main/")
        if path in (f"/api/models/{MODEL}", f"/api/models/{MODEL}/revision/main"):
            body = json.dumps(
                {"id": MODEL, "sha": Mirror.OF_THE_LIST, "siblings": [{"rfilename": one} for one in files]}
            )
            content = body.encode()
        else:
            content = files[name].read_bytes() if name in files else b""
        self.send_response(200 if content else 404)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.send_header("X-Repo-Commit", Mirror.OF_THE_FILES)
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())
