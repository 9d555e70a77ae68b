"""Changes through the real commands: the comparison, the checks before traffic, and `launch verify`."""

import os
import signal
import sys

import pytest
from door_parts import needs_haproxy
from door_stories import Load, configure
from fake_nodes import FakeNodes
from harness import STANDIN, free_port, until
from standbys import importing, standby_pid

CHAT = "/v1/chat/completions"
TOOLS = ("ENABLE_AUTO_TOOL_CHOICE=1", "TOOL_CALL_PARSER=hermes")
OWN = """\
- name: knows our product
  body: {messages: [{role: user, content: What do we sell?}], max_tokens: 40}
  expect: (?i)kayaks
"""


def reload(machine, *lines, code=0, options=()):
    machine.config("a", *lines)
    return machine.launch("restart", "a", "--reload", "--no-deep", *options, code=code).stderr


def chats_seen(machine):
    return machine.facts()["requests"].get(CHAT, 0)


@pytest.mark.parametrize(
    ("bad", "check", "answer"),
    [
        ("FAKE_TEMPLATE=none", "a chat of several turns", "error 400: You must provide a chat template."),
        ("FAKE_TEMPLATE=drops", "the message reaches the model", "We sell kayaks"),
        ("TOOL_CALL_PARSER=mistral", "a streamed tool call", "<tool_call>"),
        ("FAKE_CHAT=garbage", "a chat of several turns", "!!!!"),
        ("FAKE_WEIGHTS=repeats", "known answers", "the the the"),
        ("FAKE_WEIGHTS='cannot decode'", "known answers", "error 500: broken after the first token"),
        ("FAKE_WEIGHTS=silent", "a streamed reply", '""'),
        ("FAKE_WEIGHTS=forgets", "recall from 400 cached tokens", '" train"'),
        ("FAKE_CHAT=hangs\nLAUNCH_HEALTH_TIMEOUT=4", "a streamed reply", "gave no answer in 4 s"),
    ],
    ids=lambda value: value.partition("\n")[0] if "=" in value else "",
)
def test_a_loss_is_refused_with_its_evidence_and_the_predecessor_comes_back(machine, bad, check, answer):
    machine.config("a", *TOOLS, "FAKE_WORD=old")
    machine.launch("a")
    said = reload(machine, *TOOLS, bad, code=1)
    for part in ("a is refused", f'"{check}"', "request  /v1/", "before   ", answer, "--no-verify"):
        assert part in said
    assert said.count("a is refused") == 1
    assert f"{bad.partition('=')[0]}: " in said.partition("Changed since run")[2]
    assert (machine.status()["state"], machine.word()) == ("ready", "old")
    assert chats_seen(machine) == 0  # The rollback is no change, and so has not been checked again.


@pytest.mark.parametrize(
    "sound",
    ["MAX_NUM_SEQS=8", "FAKE_CHAT=thinks", "FAKE_CHAT=wordy", "MAX_MODEL_LEN=100", "MODEL=other", "FAKE_DOUBT=2"],
)
def test_a_sound_change_passes_with_one_line(machine, sound):
    machine.config("a", "SERVED_MODEL_NAME=chat")
    machine.launch("a")
    first = machine.status()["run_id"]
    said = reload(machine, "SERVED_MODEL_NAME=chat", sound)
    (line,) = (line for line in said.splitlines() if line.startswith(("Verified", "warning: It")))
    assert line.startswith(f"Verified against run {first} in ") and "failed" not in line
    assert f"probabilities moved by {'0.770' if 'DOUBT' in sound else '0.000'}" in line


def test_a_first_start_warns_and_what_neither_passes_refuses_nothing(machine):
    machine.config("a", "FAKE_TEMPLATE=none")
    assert "warning: It fails" in machine.launch("a").stderr
    assert "chat template" in reload(machine, "FAKE_TEMPLATE=none", "MAX_NUM_SEQS=8")
    assert machine.status()["state"] == "ready"


@pytest.mark.parametrize("bad", ["FAKE_CHAT=garbage", "FAKE_TOKEN_IDS=0", "FAKE_PRODUCT=canoes"])
def test_garbage_or_a_check_of_the_user_fails_a_first_start_and_every_retry(machine, bad):
    machine.write("checks.yaml", OWN)
    machine.config("a", "LAUNCH_VERIFY=checks.yaml", bad)
    assert "--no-verify" in machine.launch("a", code=1).stderr
    assert "is refused" in machine.launch("ensure", "a", code=1).stderr
    assert "is refused" in machine.launch("restart", "a", code=1).stderr
    machine.launch("restart", "a", "--no-verify")


def test_a_check_of_the_user_has_to_fit_the_context(machine):
    machine.write("checks.yaml", OWN.replace("What do", "a " * 200))
    machine.config("a", "LAUNCH_VERIFY=checks.yaml", "MAX_MODEL_LEN=150")
    assert "maximum context length" in machine.launch("a", code=1).stderr


def test_a_warm_up_reads_its_answer(machine):
    machine.config("a", "LAUNCH_WARMUP_PROMPT=50", "FAKE_TOKEN_IDS=0")
    assert "the warm-up with a long prompt failed: the engine answers only" in machine.launch("a", code=1).stderr


def test_an_engine_that_dies_of_a_check_names_the_way_past(machine):
    machine.config("a", "FAKE_CHAT=kills")
    assert "ended during the checks. --no-verify" in machine.launch("a", code=1).stderr


def test_an_engine_that_is_only_too_slow_for_the_deadline_is_not_refused(machine):
    machine.config("a")
    machine.launch("a")
    assert "not judged" in reload(machine, "FAKE_CHAT=crawls", "LAUNCH_HEALTH_TIMEOUT=2")


def test_a_failure_that_is_seen_once_refuses_nothing(machine):
    machine.config("a")
    machine.launch("a")
    assert "failed" not in reload(machine, "FAKE_CHAT=stumbles")


def test_a_predecessor_that_was_stopped_still_counts_at_its_port_only(machine):
    port = f"PORT={free_port()}"
    machine.config("a", port)
    machine.launch("a")
    machine.launch("stop")
    machine.config("b", port, "FAKE_TEMPLATE=raises")
    assert "b is refused" in machine.launch("b", code=1).stderr
    assert "b is refused" in machine.launch("b", code=1).stderr
    machine.launch("b", "--set", "PORT=auto", "--name", "elsewhere")


def test_no_verify_skips_every_stage_and_the_next_change_takes_results_first(machine):
    machine.config("a", *TOOLS)
    machine.launch("a")
    assert "Verified" not in reload(machine, "FAKE_WEIGHTS=forgets", options=["--no-verify"])
    assert (machine.status()["probation"], chats_seen(machine)) == (None, 0)
    said = reload(machine, "FAKE_WEIGHTS=forgets", "FAKE_TEMPLATE=raises", code=1)
    assert "Checking the answers of run" in said and "a streamed reply" in said
    assert "recall" not in said.partition("error: a is refused")[2]


def test_a_start_of_the_same_thing_is_not_checked_again(machine):
    machine.config("a", "API_KEY=the-first-key")
    machine.launch("a")
    assert chats_seen(machine) > 0
    os.kill(machine.pid(), signal.SIGKILL)
    machine.reaches("ready", restarts=1)
    assert chats_seen(machine) == 0
    for commands in (["restart"], ["stop", "a"]):
        assert not any("Verified" in machine.launch(command).stderr for command in commands)
        assert chats_seen(machine) == 0
    reload(machine, "API_KEY=the-second-key")
    assert (chats_seen(machine), machine.status()["probation"]) == (0, None)


@pytest.mark.parametrize("kind", ["embed", "rerank"])
def test_other_kinds_of_model_have_checks_of_their_own(machine, kind):
    machine.config("a", f"FAKE_KIND={kind}")
    assert "2 passed" in machine.launch("a").stderr
    assert "is refused" in reload(machine, f"FAKE_KIND={kind}", "FAKE_WEIGHTS=repeats", code=1)


@pytest.mark.parametrize(
    ("request_", "change", "remedy"),
    [
        ({"model": "old"}, "SERVED_MODEL_NAME=new", "SERVED_MODEL_NAME='new old'"),
        ({"prompt": " a" * 700}, "MAX_MODEL_LEN=600", "MAX_MODEL_LEN above 700"),
        ({"model": "sql"}, "LAUNCH_UNSET=LORA_MODULES", "add sql=/tmp to LORA_MODULES"),
        ({}, "LAUNCH_UNSET=TOOL_CALL_PARSER", "TOOL_CALL_PARSER=hermes"),
    ],
    ids=["name", "context", "adapter", "tools"],
)
def test_what_clients_need_is_kept_before_anything_stops(machine, request_, change, remedy):
    base = (*TOOLS, "SERVED_MODEL_NAME=old", "ENABLE_LORA=1", "LORA_MODULES=sql=/tmp", "LAUNCH_HEALTH_INTERVAL=1h")
    machine.config("a", *base)
    machine.launch("a")
    engine = machine.pid()
    assert machine.post(max_tokens=1, **request_).status_code == 200
    said = reload(machine, *base, change, code=2)
    assert remedy in said and "--no-verify" in said
    assert remedy in machine.launch("a", "--replace", "--dry-run", code=2).stderr
    assert machine.pid() == engine
    assert remedy in reload(machine, *base, change, "MODEL=other").partition("warning")[2]


def test_our_own_requests_are_not_taken_for_clients(machine):
    machine.config("a", "SERVED_MODEL_NAME=old", "FAKE_TEMPLATE=raises", "LAUNCH_HEALTH_INTERVAL=0.1")
    machine.launch("a")
    probes = machine.facts()["requests"]["/v1/completions"]
    machine.launch("verify")
    until(lambda: machine.facts()["requests"]["/v1/completions"] > probes + 20)
    # A probe that is in flight as the count begins again may be taken for a client's. The other twenty must not be.
    assert not machine.status()["health"]["error_share"] and machine.json("runs", "a")["traffic"]["requests"] <= 2
    said = reload(machine, "SERVED_MODEL_NAME=new", "FAKE_TEMPLATE=raises", "MAX_MODEL_LEN=100")
    assert "warning: " in said and "The model name old would be gone" in said and "context" not in said


@needs_haproxy
def test_the_first_replica_decides_and_no_request_fails(machine):
    port = free_port()
    configure(machine, "a", f"PORT={port}", "LAUNCH_REPLICAS=2")
    machine.launch("a")
    before = [replica["run_id"] for replica in machine.status()["replicas"]]
    configure(machine, "a", f"PORT={port}", "LAUNCH_REPLICAS=3", "FAKE_TEMPLATE=raises", "FAKE_CLIENTS=500")
    with Load(port) as load:
        assert "Keeping a" in machine.launch("restart", "--reload", "--no-deep", code=1).stderr
        assert not load.take()
    assert [replica["run_id"] for replica in machine.status()["replicas"]] == before
    assert len(machine.json("runs")) == 3
    assert [each["run_id"] for each in machine.json("verify", code=0)] == before


@pytest.mark.parametrize("door", [0, pytest.param(1, marks=needs_haproxy)])
def test_an_engine_that_was_upgraded_in_place_is_a_change(machine, door):
    def install(version, template):
        for old in machine.root.glob("site/*-info/METADATA"):
            old.unlink()
            old.parent.rmdir()
        machine.write(f"site/vllm-{version}.dist-info/METADATA", f"Name: vllm\nVersion: {version}\n")
        machine.write("site/vllm/__init__.py", f"import os; os.environ['FAKE_TEMPLATE'] = {template!r}")

    script = f"import runpy, sys, vllm; sys.path.append({str(STANDIN)!r}); runpy.run_module('engine', None, '__main__')"
    install("0.33.0", "")
    command = f"LAUNCH_ENGINE_CMD={sys.executable} {machine.write('site/serve.py', script)}"
    machine.config("a", command, f"LAUNCH_DOOR={door}")
    machine.launch("a")
    install("0.34.0", "raises")
    said = machine.launch("restart", code=1).stderr
    assert "No such role" in said and "--no-verify" in said
    if door:
        assert "the installed engine: 0.33.0 -> 0.34.0" in said
        assert machine.status()["state"] == "ready"
        os.kill(machine.pid(), signal.SIGKILL)  # A recovery runs the new installation, and is checked afterwards.
    assert "which its predecessor passed" in machine.reaches("degraded", restarts=1)["reason"]
    assert "is degraded" in machine.launch("restart", code=1).stderr
    install("0.34.1", "")
    assert "Verified against" in machine.launch("restart").stderr
    assert machine.status()["state"] == "ready"


def test_a_refusal_is_not_blamed_on_the_standby(machine):
    importing(machine, "FAKE_WORD=old")
    machine.launch("a")
    standby_pid(machine)
    importing(machine, "FAKE_TEMPLATE=raises")
    assert "is refused" in machine.launch("restart", "--reload", "--no-deep", code=1).stderr
    refused = next(run for run in machine.json("runs") if run["state"] == "failed")
    events = [event["event"] for event in machine.json("runs", refused["run_id"])["events"]]
    assert (events.count("verified"), "started from a standby" in events, machine.word()) == (1, True, "old")


def test_an_engine_on_a_node_is_checked_there(machine):
    FakeNodes(machine)
    lines = ("LAUNCH_USE=ssh", "LAUNCH_NODES=node0", f"PORT={free_port()}")
    machine.config("a", *lines)
    assert "Verified in" in machine.launch("a").stderr
    assert "request  /v1/chat" in reload(machine, *lines, "FAKE_TEMPLATE=raises", code=1)
    assert machine.json("verify", code=0)[0]["checks"][1]["stored_verdict"] == "passed"


def test_verify_shows_each_check_beside_its_stored_result(machine):
    file = machine.write("configs/checks.yaml", OWN)
    machine.config("a", "LAUNCH_VERIFY=checks.yaml", "API_KEY=a-secret-key")
    machine.launch("a")
    assert "knows our product" in machine.launch("verify").stdout
    machine.knobs(product="a-secret-key")
    shown = machine.launch("verify", code=1).stdout
    assert "passed  lost" in shown and "We sell kayaks" in shown and "a-secret-key" not in shown
    (found,) = machine.json("verify", "a", code=1)
    assert [one["name"] for one in found["checks"] if one["verdict"] == "lost"] == ["knows our product"]
    file.write_text("- {name: lists it, path: /v1/models, expect: tiny}")
    assert "lists it" in machine.launch("verify").stdout
    machine.launch("stop")
    machine.launch("verify", "a", code=3)


def test_a_pattern_that_backtracks_for_ever_has_a_deadline(machine):
    machine.write("checks.yaml", OWN.replace("(?i)kayaks", "'sell (a+)+$'"))
    machine.config("a", "LAUNCH_VERIFY=checks.yaml", f"FAKE_PRODUCT={'a' * 60}")
    assert "knows our product" in machine.launch("a", code=1).stderr


def test_a_sweeps_arm_that_loses_a_check_cannot_win(machine):
    machine.config("a")
    machine.write("profiles/p.env", "FAKE_TEMPLATE=drops\nFAKE_SPEED=200\n")
    machine.sweep("a a-p", "SWEEP_CONCURRENCY=1", "SWEEP_OUTPUT_TOKENS=1")
    assert "a-p fails the quality check and cannot win" in machine.launch("sweep", "s", code=1).stdout
    assert '"a chat of several turns"' in machine.json("report")["quality"][1]["reason"]
