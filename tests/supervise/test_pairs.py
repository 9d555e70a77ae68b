"""Prefill and decode, with stand-ins for the engines and the router."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from harness import ENGINE, ROUTER, free_port, until

PAIR = ("LAUNCH_ROLES='prefill=1 decode=1'", f"LAUNCH_ROUTER_CMD={ROUTER}")
IMPATIENT = ("LAUNCH_HEALTH_TIMEOUT=2", "LAUNCH_HEALTH_FAILURES=2")
KEY = {"Authorization": "Bearer key-of-clients"}


def pids(machine):
    return {entry["name"]: entry["pid"] for entry in machine.status()["processes"]}


def core(machine, name):
    return psutil.Process(machine.pid(name)).children()[0]


def facts(machine, name):
    words = psutil.Process(machine.pid(name)).cmdline()
    return machine.fetch(f"http://127.0.0.1:{words[words.index('--port') + 1]}/facts").json()


def by_hand(machine, more=""):
    prefill, router = free_port(), free_port()
    role = """--kv-transfer-config '{"kv_role":"kv_producer"}'"""
    machine.config(
        "a",
        f"LAUNCH_ROUTER_URL=http://127.0.0.1:{router}",
        f"SERVICE_PREFILL_CMD={ENGINE} serve tiny --host 127.0.0.1 --port {prefill} {role} {more}",
        f"SERVICE_PREFILL_READY=http://127.0.0.1:{prefill}/health",
        "SERVICE_PREFILL_REQUIRED=1",
        f"SERVICE_ROUTER_CMD={ROUTER} --host 127.0.0.1 --port {router} --prefill http://127.0.0.1:{prefill} "
        "--decode http://127.0.0.1:${LAUNCH_PORT}",
        "SERVICE_ROUTER_AFTER=prefill",
        "SERVICE_ROUTER_REQUIRED=1",
    )


def with_roles(machine):
    machine.config("a", *PAIR)


def events(machine, kind):
    return [event["process"] for event in machine.json("runs", "a")["events"] if event["event"] == kind]


def test_the_engines_load_side_by_side_on_gpus_of_their_own(machine):
    machine.gpus({}, {})
    machine.config("a", *PAIR)
    machine.knobs(delay=600)
    start = machine.begin("a")
    until(lambda: sum("engine.py serve" in line for line in machine.command_lines()) == 2)
    assert not any("router.py" in line for line in machine.command_lines())
    machine.launch("stop", "a")
    start.communicate()
    machine.knobs()
    machine.launch("a")
    assert list(pids(machine)) == ["prefill", "decode", "router"]
    assert {facts(machine, role)["env"]["CUDA_VISIBLE_DEVICES"] for role in ("prefill", "decode")} == {"0", "1"}
    assert machine.word()
    assert "already" in machine.launch("a").stdout + machine.launch("ensure").stdout + machine.launch("a").stderr


@pytest.mark.parametrize("set_up", [with_roles, by_hand])
@pytest.mark.parametrize("verb", ["stop", "restart"])
def test_a_request_in_prefill_is_finished_and_the_router_goes_first(machine, set_up, verb):
    set_up(machine)
    machine.launch("a")
    with ThreadPoolExecutor() as clients:
        reply = clients.submit(machine.post, url=machine.status()["url"], max_tokens=3, prefill_pause=2)
        until(lambda: facts(machine, "prefill")["counters"]["num_requests_running"])
        machine.launch(verb, "a")
    assert reply.result().json()["usage"]["completion_tokens"] == 3
    assert events(machine, "process ended")[0] == "router"


def test_the_halves_of_a_hand_written_pair_load_side_by_side(machine):
    by_hand(machine)
    machine.launch("a")
    assert events(machine, "process started")[-1] == "router"


@pytest.mark.parametrize("set_up", [with_roles, by_hand])
def test_a_frozen_prefill_is_not_serving_though_decode_moves(machine, set_up):
    set_up(machine)
    machine.launch("a")
    with ThreadPoolExecutor() as clients:
        clients.submit(machine.post, url=machine.status()["url"], max_tokens=100, pause=0.05)
        until(
            lambda: facts(machine, "decode" if set_up is with_roles else "engine")["counters"]["num_requests_running"]
        )
        (frozen := core(machine, "prefill")).suspend()
        until(lambda: machine.status()["health"]["serving"] is False)
        frozen.resume()
    until(lambda: machine.status()["health"]["serving"])


@pytest.mark.parametrize(
    ("lost", "kept"), [("prefill", ["decode"]), ("decode", ["prefill"]), ("router", ["prefill", "decode"])]
)
def test_only_what_is_lost_restarts_and_requests_wait_at_the_door(machine, lost, kept):
    machine.config("a", *PAIR, "API_KEY=key-of-clients")
    machine.launch("a")
    before, url = pids(machine), machine.status()["url"]
    assert machine.post(url=url, max_tokens=1).status_code == 401
    os.kill(before[lost], signal.SIGKILL)
    assert machine.post(url=url, headers=KEY, max_tokens=1).status_code == 200
    machine.reaches("ready", restarts=1)
    assert [name for name, pid in pids(machine).items() if pid == before[name]] == kept


def test_an_engine_that_hangs_is_told_from_the_sound_one(machine):
    own = machine.folder / "prefill.json"
    own.write_text("{}")
    machine.config("a", *PAIR, *IMPATIENT, f"ROLE_PREFILL_ENV_FAKE_KNOBS={own}")
    machine.launch("a")
    before = pids(machine)
    own.write_text('{"frozen_rank": 0}')
    assert "prefill gave no token in 2 probes" in until(lambda: (now := machine.status())["restarts"] and now)["reason"]
    own.write_text("{}")
    machine.reaches("ready", restarts=1)
    assert pids(machine)["decode"] == before["decode"]


def test_a_second_engine_serves_while_the_first_comes_back(machine):
    machine.config("a", *PAIR, "LAUNCH_ROLES='prefill=1 decode=2'")
    machine.launch("a")
    machine.serve(6, 10, 4)
    for victim in ("decode-2", "decode", "decode-2"):
        before = pids(machine)
        core(machine, victim).kill()
        until(lambda: pids(machine)[victim] != before[victim])  # noqa: B023 - it is called at once
        assert all(machine.word() for _ in range(4))
        machine.reaches("ready", restarts=0)
        assert [name for name, pid in pids(machine).items() if pid != before[name]] == [victim]
    assert machine.json("runs", "a")["traffic"]["requests"] >= 6  # A restart resets an engine's counters.


def test_a_new_supervisor_takes_the_pair_over(machine):
    machine.config("a", *PAIR)
    machine.launch("a")
    before = pids(machine)
    os.kill(machine.pid("supervisor"), signal.SIGKILL)
    machine.launch("ensure")
    assert pids(machine) == before
    core(machine, "prefill").kill()
    machine.reaches("ready", restarts=1)
    assert pids(machine)["decode"] == before["decode"]


def test_an_engine_that_cannot_start_is_named(machine):
    machine.config("a", *PAIR, "ROLE_PREFILL_ENV_FAKE_FAILS=ValueError: no room")
    error = machine.launch("a", code=1).stderr
    assert "prefill exited with code 1: ValueError: no room" in error
    assert "prefill.log" in error


def test_our_probes_are_not_clients_traffic(machine):
    machine.config("a", *PAIR)
    machine.launch("a")
    machine.serve(5, 10, 4)
    asked = facts(machine, "decode")["requests"]["/v1/completions"]
    until(lambda: facts(machine, "decode")["requests"]["/v1/completions"] > asked + 3)
    assert machine.json("runs", "a")["traffic"]["totals"]["finished"] == 5


def test_a_sweep_compares_a_pair_with_a_plain_engine(machine):
    machine.config()
    machine.write("profiles/pd.env", "\n".join(PAIR))
    machine.sweep("a a-pd")
    assert [(cell["arm"], cell["reason"]) for cell in machine.json("sweep", "s")["cells"]] == [("a", ""), ("a-pd", "")]


def test_a_service_that_is_not_where_its_flags_say_is_left_alone(machine):
    by_hand(machine, f"--port {free_port()}")  # The stand-in takes the first, as a wrapper may.
    machine.launch("a", "--set=LAUNCH_HEALTH_FAILURES=1")
    asked = facts(machine, "engine")["requests"]["/v1/completions"]
    until(lambda: facts(machine, "engine")["requests"]["/v1/completions"] > asked + 6)
    assert (machine.status()["state"], machine.status()["restarts"]) == ("ready", 0)


def test_a_kept_engine_that_hangs_too_does_not_hold_the_restart_up(machine):
    machine.config("a", *PAIR, *IMPATIENT)
    machine.launch("a")
    before = pids(machine)
    core(machine, "decode").suspend()
    os.kill(before["prefill"], signal.SIGKILL)
    machine.reaches("ready", restarts=2)
    assert pids(machine)["decode"] != before["decode"]
