"""SGLang's metrics, paths, keys and last words, as 1.0.1 gave them on a CPU."""

import json
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from harness import REPO

from launcher.engines import metrics
from launcher.engines.client import EngineClient
from launcher.engines.registry import CONTROL_PATHS
from launcher.engines.sglang.engine import SGLANG
from launcher.verify.probabilities import read_passages

ENGINE = "LAUNCH_ENGINE=sglang"


@pytest.fixture
def answering():
    """Return a client of a server that answers each path with the next of its statuses, or with its JSON."""
    replies = {}

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            reply = replies[self.path.partition("?")[0]]
            self.send_response(reply.pop(0) if isinstance(reply, list) else 200)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        yield lambda given: replies.update(given) or EngineClient(SGLANG, url, url, "tiny")
        server.shutdown()


@pytest.mark.parametrize(
    ("running", "waiting", "open_requests", "load"),
    [(0, 0, 1, (1, 0)), (3, 2, 0, (0, 0)), (2, 3, 6, (3, 3))],
    ids=["in prefill", "stale gauges", "a queue"],
)
def test_the_load_goes_by_open_requests(running, waiting, open_requests, load):
    text = f"""
sglang:http_requests_active{{endpoint="/metrics",method="GET"}} 1.0
sglang:http_requests_active{{endpoint="/v1/completions",method="POST"}} {open_requests}
sglang:num_running_reqs{{tp_rank="0"}} {running}
sglang:num_queue_reqs{{tp_rank="0"}} {waiting}
"""
    found = metrics.total(metrics.parse(SGLANG, text))
    assert (found["running"], found["waiting"]) == load


@pytest.mark.parametrize(
    ("ready", "core", "is_paused"),
    [([200], [], False), ([503, 503], [200], True), ([503, 200], [200], False), ([503, 503], [500], False)],
    ids=["working", "paused", "only marked unhealthy", "broken"],
)
def test_a_pause_is_told_from_ill_health(answering, ready, core, is_paused):
    api = answering({"/ready": ready, "/server_info": core, "/health_generate": [200]})
    assert api.is_asleep(5) is is_paused


@pytest.mark.parametrize(
    ("logprobs", "perplexity"), [([None, -1, -3, -9], 7.389), ([-9], None)], ids=["engine", "router"]
)
def test_quality_comes_from_the_echo_without_the_generated_token(answering, logprobs, perplexity):
    api = answering({"/v1/completions": {"choices": [{"logprobs": {"token_logprobs": logprobs}}]}})
    assert read_passages(api, 5, str).perplexity == pytest.approx(perplexity, abs=0.001)


def test_the_door_blocks_what_steers_it_and_nothing_that_serves():
    steering = """pd_role_switch load_lora_adapter load_lora_adapter_from_tensors unload_lora_adapter server_info
        hicache/storage-backend/clear unified-cache/external-linker checkpoint/restore dumper/x add_external_corpus
        update_weights_from_disk start_expert_distribution_record set_trace_level abort_request workers add_worker"""
    serving = "v1/completions v1/chat/completions generate v1/tokenize detokenize v1/models model_info open_session"
    blocked = re.compile(rf"/({CONTROL_PATHS})([^a-z0-9_-]|$)")
    assert [path for path in (*steering.split(), *serving.split()) if blocked.search(f"/{path}")] == steering.split()


def test_its_keys_arrive_in_a_file_and_nowhere_else(machine):
    machine.config("a", ENGINE, "API_KEY=key-of-clients", "ADMIN_API_KEY=key-of-admins")
    copy = machine.folder / "copy.json"
    script = machine.write("engine.sh", f'for word; do :; done; cp "$word" {copy}; echo "$@"; exit 1')
    error = machine.launch("a", "--set", f"LAUNCH_ENGINE_CMD=sh {script}", code=1).stderr
    assert json.loads(copy.read_text()) == {"api-key": "key-of-clients", "admin-api-key": "key-of-admins"}
    assert "--config /dev/shm/" in error
    assert not any(b"key-of" in path.read_bytes() for path in machine.state.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["MAX_LEN=4096"], "Use CONTEXT_LENGTH"),
        (["API_KEY=old-key new-key"], "takes one word"),
        (["API_KEY=-a-key"], "cannot start with '-'"),
        (["ADMIN_API_KEY=key-of-admins", "CONFIG=own.yaml"], "Move ADMIN_API_KEY to CONFIG's"),
    ],
)
def test_advice_is_for_sglang(machine, lines, message):
    machine.config("a", ENGINE, *lines)
    assert message in machine.launch("check", "a", code=2).stderr


def test_the_error_before_it_kills_itself_is_the_cause(machine):
    words = "ValueError: Loaded weights leave no GPU memory for the KV cache\nReceived sigquit from a child process."
    script = machine.write("engine.sh", f"echo '{words}'; kill -9 $$")
    machine.config("a", ENGINE, f"LAUNCH_ENGINE_CMD=sh {script}", "MEM_FRACTION_STATIC=0.1")
    error = machine.launch("a", code=1).stderr
    assert "engine ended after an error: ValueError: Loaded weights" in error
    assert "Allow more memory" in error


def test_it_has_knobs_of_its_own(machine):
    machine.gpus({}, {})
    machine.config("a", ENGINE, "MAX_RUNNING_REQUESTS=4", "MEM_FRACTION_STATIC=0.8", "TP_SIZE=2")
    load = ("--input-tokens=1024", "--output-tokens=64", "--concurrency=32", "--set=SWEEP_BENCH_CMD=true")
    rows = machine.launch("tune", "a", "--dry-run", "--no-deep", "--lossy", *load).stdout.splitlines()[1:]
    assert [row.split()[0] for row in rows] == [
        *("MAX_RUNNING_REQUESTS", "CHUNKED_PREFILL_SIZE", "MEM_FRACTION_STATIC", "DISABLE_OVERLAP_SCHEDULE"),
        *("TP_SIZE", "KV_CACHE_DTYPE", "QUANTIZATION"),
    ]


def test_a_site_for_vllm_still_passes_a_check_of_everything(machine):
    machine.write("configs/sglang.env", (REPO / "configs/sglang.env").read_text())
    machine.write("configs/site.env", "_MODEL=tiny\nMAX_MODEL_LEN=4096\n")
    machine.config()
    machine.launch("check")
    assert "Use CONTEXT_LENGTH" in machine.launch("check", "sglang", code=2).stderr


def test_a_pasted_command_keeps_its_key(machine):
    machine.config("a", ENGINE, "LAUNCH_ENGINE_CMD=echo", "API_KEY=key-of-clients")
    shown = machine.launch("show", "a").stdout
    assert "key-of-clients" not in shown
    assert subprocess.check_output(["sh", "-c", shown], env={"API_KEY": "k"}, text=True).endswith("--api-key k\n")


def test_its_admin_key_is_not_taken_to_guard_vllm(machine):
    machine.config("a", "ADMIN_API_KEY=key-of-admins")
    assert "guards nothing" in machine.launch("check", "a").stderr
