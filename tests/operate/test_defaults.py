"""With nothing but default settings: no wrong result, and no loss."""

import dataclasses
import json
import os
import signal
import socket
import time
from types import SimpleNamespace

import pytest
from door_parts import needs_haproxy
from harness import ENGINE, REPO, free_port, until

from launcher import api
from launcher.config.names import Source
from launcher.engines.vllm.log import diagnose
from launcher.sweep.spec import Spec


def errors(composition):
    return [finding.message for finding in composition.findings if finding.level == "error"]


@pytest.mark.parametrize("replicas", [1, pytest.param(3, marks=needs_haproxy)])
def test_garbage_never_takes_the_place_of_sound_engines(machine, replicas):
    lines = (f"PORT={free_port()}", f"LAUNCH_REPLICAS={replicas}")
    machine.config("a", *lines, "FAKE_WORD=sound")
    machine.launch("a")
    machine.config("a", *lines, "FAKE_TOKEN_IDS=0")
    assert "!!!!" in machine.launch("a", "--replace", code=1).stderr
    machine.reaches("ready")
    assert {machine.word() for _ in range(2 * replicas)} == {"sound"}


@pytest.mark.parametrize("has_own_root", [True, False])
def test_a_set_up_of_ones_own_gets_nothing_of_the_demo(machine, has_own_root):
    machine.env["LAUNCH_DEMO"] = "/absent/demo"  # an installed one would be asked for its flags, slowly
    if has_own_root:
        assert "launch import" in machine.launch("init", machine.root).stderr
    script = machine.write("start.sh", "vllm serve acme/chat --port 8123\n")
    config = machine.write("configs/chat.env", machine.launch("import", script).stdout)
    if not has_own_root:  # a clone's, whose default site is the demo
        machine.launch("init", machine.root)
        machine.write("configs/site.env", "LAUNCH_USE=sites/demo\n")
    shown = machine.json("show", config.stem, code=0)
    assert ("temperature" in " ".join(shown["argv"]), "OMP_NUM_THREADS" in shown["env"]) == (False, False)
    assert "temperature" in " ".join(machine.json("show", "chat", "--site", "demo", code=0)["argv"])


def test_another_model_on_the_demos_engine_keeps_its_own_sampling(machine):
    machine.env["LAUNCH_DEMO"] = "/absent/demo"
    machine.launch("init", machine.root)
    machine.write("configs/site.env", "LAUNCH_USE=sites/demo\n")
    machine.write("profiles/mine.env", "MODEL=acme/chat\n")
    argv = " ".join(machine.json("show", "vllm-mine", code=0)["argv"])
    assert ("demo/bin/vllm serve acme/chat" in argv, "temperature" in argv) == (True, False)


def test_a_sweep_of_the_demo_is_not_told_that_it_does_without():
    assert Spec.load(Source("demo", str(REPO), str(REPO / "configs/site.env"))).warnings == ()


def test_naming_the_same_root_keeps_the_site(machine):
    machine.config()
    site = machine.write("configs/sites/mine.env", "FAKE_WORD=first\n")
    machine.launch("a", "--site", "mine")
    site.write_text("FAKE_WORD=second\n")
    assert "second" in machine.launch("diff", "a", "--root", machine.root).stdout
    machine.launch("restart", "--reload", "--root", machine.root)
    assert machine.word() == "second"


def test_diff_names_a_changed_secret_and_each_override_is_shown(machine):
    machine.config("a", "API_KEY=first-key", "MAX_NUM_SEQS=4")
    machine.launch("a", "--set", "MAX_NUM_SEQS=8")
    machine.config("a", "API_KEY=second-key", "MAX_NUM_SEQS=4")
    found = {(entry["section"], entry["name"]): (entry["a"], entry["b"]) for entry in machine.json("diff", "a")}
    assert found == {("secrets", "API_KEY"): ("<secret>", "<another secret>"), ("--set", "MAX_NUM_SEQS"): ("8", "4")}
    assert "MAX_NUM_SEQS=8 is kept" in machine.launch("restart", "--reload").stderr
    assert "MAX_NUM_SEQS=8" in machine.launch("status").stdout


def test_ensure_tries_a_failed_run_again_after_1_2_4_and_at_most_15_minutes(machine):
    machine.config("a", "LAUNCH_MAX_RESTARTS=0")
    machine.launch("a")
    machine.knobs(fails="ValueError: not now")
    os.kill(machine.pid(), signal.SIGKILL)
    machine.reaches("failed")
    machine.launch("ensure", code=1)
    path = machine.state / "intents/a.json"

    def is_retried_after(seconds):
        stored = json.loads(path.read_text())
        path.write_text(json.dumps(stored | {"retried_at": time.time() - seconds}))
        machine.launch("ensure", code=None)
        return json.loads(path.read_text())["run_id"] != stored["run_id"]

    for minutes in (1, 2, 4, 8, 15):
        assert (is_retried_after(minutes * 60 - 30), is_retried_after(minutes * 60)) == (False, True), minutes
    machine.knobs()
    assert is_retried_after(15 * 60)
    assert machine.status()["state"] == "ready"


def test_ensure_waits_for_tokens_whoever_has_adopted_the_run(machine):
    machine.config()
    machine.launch("a")
    engine = machine.pid()
    machine.knobs(delay=3)
    for pid in (machine.pid("supervisor"), engine):
        os.kill(pid, signal.SIGKILL)
    first = machine.begin("ensure")
    until(lambda: machine.status()["state"] == "restarting")
    machine.launch("ensure")
    assert (machine.status()["serving"], machine.word(), first.wait()) == (True, "token", 0)


def test_a_request_that_the_gauges_do_not_show_yet_is_not_cut(machine):
    idle = json.dumps({"num_requests_running": 0})
    machine.config("a", f"FAKE_GAUGES='{idle}'", "LAUNCH_UNSET=LAUNCH_STOP_TIMEOUT", "SHUTDOWN_TIMEOUT=20")
    machine.launch("a")
    body = json.dumps({"max_tokens": 12, "pause": 0.25})
    with socket.create_connection(("127.0.0.1", int(machine.status()["url"].rpartition(":")[2]))) as link:
        link.sendall(f"POST /v1/completions HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        until(lambda: machine.facts()["counters"]["num_requests_running"])
        machine.launch("stop")
        assert link.makefile().read().count("token ") == 11


def test_prune_works_after_a_deep_check(machine):
    machine.config("a", "FAKE_FAILS=no")
    machine.launch("a", code=1)
    machine.launch("a", code=1)
    (machine.state / "engines").mkdir(exist_ok=True)
    (machine.state / "engines/deep-0123.json").write_text('{"format": 1, "answer": {}}')
    assert machine.launch("runs", "--prune").stdout == "Deleted 1 runs.\n"


def test_adapters_need_lora_to_be_on(composed):
    assert "ENABLE_LORA" in errors(composed("LORA_MODULES=sql=/adapter"))[0]
    assert errors(composed("LORA_MODULES=sql=/adapter", "ENABLE_LORA=1")) == []


@pytest.mark.parametrize(("engine", "key"), [("vllm", "LORA_MODULES"), ("sglang", "LORA_PATHS")])
def test_status_names_the_adapters_that_a_crash_has_lost(machine, engine, key):
    machine.config("a", f"LAUNCH_ENGINE={engine}", "ENABLE_LORA=1")
    machine.launch("a")
    machine.post("/v1/load_lora_adapter", lora_name="sql")
    until(lambda: machine.json("runs", "a").get("adapters") == ["sql"], 10)
    os.kill(machine.pid(), signal.SIGKILL)
    warning = machine.reaches("ready", restarts=1)["warnings"]["adapters"]
    assert "sql" in warning and key in warning
    machine.post("/v1/load_lora_adapter", lora_name="sql")
    until(lambda: "adapters" not in machine.status()["warnings"])


@pytest.mark.parametrize(
    ("line", "port"),
    [
        ('KV_EVENTS_CONFIG={"enable_kv_cache_events":true}', 5557),
        ('KV_EVENTS_CONFIG={"publisher":"zmq","endpoint":"tcp://*:6001"}', 6001),
        ('KV_TRANSFER_CONFIG={"kv_connector":"NixlConnector","kv_role":"kv_both"}', 5600),
        ('KV_TRANSFER_CONFIG={"kv_connector":"MooncakeConnector","kv_role":"kv_producer"}', 8998),
        ('KV_TRANSFER_CONFIG={"kv_connector":"P2pNcclConnector","kv_role":"kv_both","kv_port":14579}', 14579),
    ],
)
def test_replicas_cannot_share_a_connectors_port(composed, line, port):
    assert errors(composed(line)) == []
    assert str(port) in " ".join(errors(composed(line, "LAUNCH_REPLICAS=2", "LAUNCH_DOOR_CMD=/bin/true")))


def test_a_service_without_gpus_does_not_get_the_empty_list_that_kills_a_cpu_vllm(machine):
    port = free_port()
    service = f"SERVICE_SIDE_CMD={ENGINE} serve tiny --host 127.0.0.1 --port {port}"
    machine.config("a", service, f"SERVICE_SIDE_READY=tcp://127.0.0.1:{port}")
    machine.launch("a")
    facts = machine.fetch(f"http://127.0.0.1:{port}/facts").json()
    assert facts["env"]["CUDA_VISIBLE_DEVICES"] == "-1"


def test_run_info_has_every_field_of_a_status_row(machine, composed):
    machine.config()
    machine.launch("a")
    machine.config("a", "SEED=1")
    (info,), row = api.status(), machine.status()
    assert set(row) <= {field.name for field in dataclasses.fields(info)}
    assert (info.serving, list(info.changed_files)) == (True, row["changed_files"])


def test_advice_for_a_long_socket_path_and_for_a_crash_after_the_compile_cache():
    too_long = 'zmq.error.ZMQError: ipc path "/a/b" is longer than 107 characters (sizeof(sockaddr_un.sun_path)).'
    assert {"TMPDIR", "VLLM_RPC_BASE_PATH"} <= set(diagnose(too_long).keys)
    loaded = (
        "INFO 12-29 10:00:00 [backends.py:1] Using cache directory: /c/torch_compile_cache/ab/rank_0_0 for vLLM\n"
        "INFO 12-29 10:00:01 [backends.py:2] Directly load the compiled graph(s) from the cache, took 1 s\n"
    )
    crash = "RuntimeError: CUDA error: an unknown one\n"
    assert "Delete /c/torch_compile_cache" in diagnose(loaded + crash).advice
    assert "cache" not in diagnose(f"{loaded}INFO: Application startup complete.\n{crash}").advice


def test_damaged_events_are_skipped_and_a_huge_file_is_capped(machine):
    machine.config("a", "LAUNCH_LOG_MAX=0")
    machine.launch("a")
    (events,) = machine.state.glob("runs/*/events.jsonl")
    with events.open("ab") as file:
        file.write(b'[]\n3\n{"event": "state"}\n{"event": 1, "at": []}\n\xff\n' + b"[" * 10**5 + b"\n")
    assert machine.story() == ["starting", "ready"]
    machine.launch("incident")
    os.truncate(events, 2**31)
    machine.launch("runs", "a")
    until(lambda: events.stat().st_size < 2**24)


def test_the_drafters_stats_are_read_from_the_container_that_serves(composed, tmp_path):
    from launcher.supervise.health.drafter_stats import DrafterStats

    program = dataclasses.replace(composed("").plan.ranks[0], env={"VLLM_DSPARK_REMOTE_STATS_FILE": "/tmp/stats"})
    container = SimpleNamespace(read=lambda name, path: json.dumps({"container": name}))
    context = SimpleNamespace(fill=str, run=SimpleNamespace(dir=tmp_path))
    engines = (SimpleNamespace(program=program, container=container, slot=slot) for slot in (0, 1))
    assert len({DrafterStats(context, engine)._read()["container"] for engine in engines}) == 2


@pytest.mark.parametrize(("site", "checked"), [("", ["mine"]), ("_MODEL=m", ["mine", "vllm"])])
def test_a_check_of_everything_leaves_out_shipped_configs_that_the_site_is_not_for(machine, site, checked):
    root = machine.folder / "own"
    machine.launch("init", root)
    (root / "configs/site.env").write_text(f"{site}\nLAUNCH_ENGINE_CMD=true\n")
    (root / "configs/mine.env").write_text("MODEL=m\n")
    assert machine.launch("check", "--root", root).stdout.splitlines() == [f"{name}: ok" for name in checked]
