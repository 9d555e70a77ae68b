"""The demo, from a hub mirror that knows files only under `main` and names two commits for it."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from launcher.demo.install import MODEL

OF_THE_LIST, OF_THE_FILES = "1" * 40, "2" * 40


class Mirror(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        files, path = self.server.files, self.path.partition("?")[0]
        name = path.removeprefix(f"/{MODEL}/resolve/main/")
        if path in (f"/api/models/{MODEL}", f"/api/models/{MODEL}/revision/main"):
            body = json.dumps({"id": MODEL, "sha": OF_THE_LIST, "siblings": [{"rfilename": one} for one in files]})
            content = body.encode()
        else:
            content = files[name].read_bytes() if name in files else b""
        self.send_response(200 if content else 404)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.send_header("X-Repo-Commit", OF_THE_FILES)
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


def test_the_demo_installs_from_it_and_then_starts_without_any_hub(demo):
    demo.launch("fetch", "vllm")
    cache = Path(
        demo.env.get("HF_HUB_CACHE") or Path(demo.env.get("HF_HOME", Path.home() / ".cache/huggingface"), "hub")
    )
    folder = cache / f"models--{MODEL.replace('/', '--')}"
    snapshot = folder / "snapshots" / (folder / "refs/main").read_text()
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as mirror:
        mirror.files = {path.name: path for path in snapshot.iterdir() if path.is_file()}
        threading.Thread(target=mirror.serve_forever, daemon=True).start()
        demo.env |= {"HF_ENDPOINT": f"http://127.0.0.1:{mirror.server_port}", "HF_HUB_CACHE": str(demo.folder / "hub")}
        assert "Fetched" in demo.launch("demo", "install").stderr
        mirror.shutdown()
    demo.launch("vllm", "--gpus", "none")
    answer = demo.post(name="vllm", model=MODEL, prompt="The capital of France is", max_tokens=3).json()
    assert "Paris" in answer["choices"][0]["text"]
    assert demo.json("runs", "vllm")["model_revision"] == OF_THE_LIST
