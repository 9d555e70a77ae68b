"""Prefill and decode on the demo's engines, behind their own routers."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import REPO, until
from real_pairs import PATIENCE, a_request_in_prefill, complete, core_of, long_prompt, metric, says_paris, url_of

from launcher.plan.machine import demo_dir

pytestmark = pytest.mark.long
ENGINES = pytest.mark.parametrize("engine", ["vllm", "sglang"])
TRANSFERRED = {
    "vllm": ("decode", "vllm:nixl_bytes_transferred_sum"),
    "sglang": ("prefill", "sglang:kv_transfer_total_mb_sum"),
}
KEY = "key-of-clients"


@ENGINES
def test_a_pair_transfers_and_loses_nothing_in_a_restart_or_a_stop(offline_demo, engine):
    machine, name = offline_demo, f"{engine}-pd"
    assert "8 passed" in machine.launch(name).stderr
    assert [entry["name"] for entry in machine.status(name)["processes"]] == ["prefill", "decode", "router"]
    role, counter = TRANSFERRED[engine]
    before = metric(url_of(machine, name, role), counter)
    assert says_paris(complete(machine.status(name)["url"]))
    until(lambda: metric(url_of(machine, name, role), counter) > before)
    for verb in ("restart", "stop"):
        with a_request_in_prefill(machine, name, "prefill"):
            machine.launch(verb, name)


@ENGINES
def test_a_lost_engine_comes_back_alone_while_requests_wait(offline_demo, engine):
    machine, name = offline_demo, f"{engine}-pd"
    machine.launch(name, "--no-verify", f"--set=API_KEY={KEY}")  # The key brings the door.
    url = machine.status(name)["url"]
    assert complete(url).status_code == 401
    assert machine.post("/workers", url=url, headers={"Authorization": f"Bearer {KEY}"}).status_code == 403
    faults = (("prefill", signal.SIGSTOP, "decode"), ("decode", signal.SIGKILL, "prefill"))
    for restarts, (role, number, other) in enumerate(faults, 1):
        spared = machine.pid(other, name)
        core_of(machine, name, role).send_signal(number)
        with ThreadPoolExecutor() as clients:
            replies = [clients.submit(complete, url, key=KEY) for _ in range(3)]
            until(lambda: machine.status(name)["health"]["serving"] is False)
        assert all(says_paris(reply.result()) for reply in replies), [reply.result().text for reply in replies]
        machine.reaches("ready", name, PATIENCE, restarts=restarts)
        assert machine.pid(other, name) == spared
    with a_request_in_prefill(machine, name, "prefill", KEY):
        machine.launch("stop", name)


@ENGINES
def test_a_second_engine_of_a_role_serves_while_the_first_comes_back(offline_demo, engine):
    machine, name = offline_demo, f"{engine}-pd"
    machine.launch(name, "--no-verify", "--set=LAUNCH_ROLES=prefill=2 decode=1")
    url, router = machine.status(name)["url"], machine.pid("router", name)
    core_of(machine, name, "prefill").kill()
    machine.reaches("degraded", name, PATIENCE)
    until(lambda: all(says_paris(complete(url)) for _ in range(4)))
    machine.reaches("ready", name, PATIENCE, restarts=0)
    assert machine.pid("router", name) == router
    returned, counter = url_of(machine, name, "prefill"), f"{engine}:prompt_tokens_total"
    until(lambda: complete(url, long_prompt()[:1500]).status_code == 200 and metric(returned, counter) > 200)


def test_the_hand_written_pair_loads_side_by_side_and_drains(offline_demo):
    machine, manual = offline_demo, (REPO / "docs/reference/pairs.md").read_text()
    example = re.search(r"```sh\n(# configs/by-hand\.env.*?)```", manual, re.DOTALL)[1]
    flags = "--device cpu --attention-backend torch_native --sampling-backend pytorch --grammar-backend none "
    flags += "--disable-overlap-schedule --sleep-on-idle --max-total-tokens 8192 --model-path"
    example = (
        example.replace("Qwen/Qwen3-8B", "${_MODEL}").replace("--model-path", flags).replace("GPUS=auto", "GPUS=none")
    )
    on_the_cpu = "LAUNCH_USE=sites/demo/sglang\nENV_MC_FORCE_TCP=1\nENV_MOONCAKE_PROTOCOL=tcp\n"
    machine.write("configs/hand.env", f"{example}{on_the_cpu}DISAGGREGATION_DECODE_RETRACTION_BACKUP=cpu_tensor\n")
    machine.env["PATH"] = f"{demo_dir() / 'sglang/bin'}:{machine.env['PATH']}"
    machine.launch("hand", "--no-verify")
    events = machine.json("runs", "hand")["events"]
    assert [event["process"] for event in events if event["event"] == "process started"][-1] == "router"
    assert says_paris(complete(machine.status("hand")["url"]))
    (core := core_of(machine, "hand", "prefill")).suspend()
    until(lambda: machine.status("hand")["health"]["serving"] is False)
    core.resume()
    until(lambda: machine.status("hand")["health"]["serving"], PATIENCE)
    with a_request_in_prefill(machine, "hand", "prefill"):
        machine.launch("stop", "hand")


@ENGINES
def test_a_sweep_compares_a_pair_with_a_plain_engine(offline_demo, engine):
    load = "SWEEP_CONCURRENCY=2\nSWEEP_INPUT_TOKENS=64\nSWEEP_OUTPUT_TOKENS=8\nSWEEP_PROMPTS=2\nSWEEP_ROUNDS=1\n"
    offline_demo.write("configs/sweeps/s.env", f"SWEEP_ARMS={engine} {engine}-pd\n{load}")
    report = offline_demo.json("sweep", "s", "--no-deep")
    assert [(cell["arm"], cell["reason"]) for cell in report["cells"]] == [(engine, ""), (f"{engine}-pd", "")]
    assert report["quality"][0]["perplexity"] > 1
