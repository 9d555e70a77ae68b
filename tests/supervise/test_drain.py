"""How long a stop waits for replies, with the door and without, and what it says of those that it cuts."""

import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from door_parts import connect, needs_haproxy, read, send
from door_stories import Load, configure
from harness import free_port, until

from launcher import storage
from launcher.host import connections
from launcher.plan.model import Policy

DOORS = ["LAUNCH_DOOR=0", pytest.param("LAUNCH_DOOR=1", marks=needs_haproxy)]


def start(machine, *lines, patience=None):
    """`patience` stands for the default 30 s, which no file can shorten: a value of the user's is a hard limit."""
    configure(
        machine, "a", f"PORT={(port := free_port())}", "LAUNCH_STOP_TIMEOUT=1", "LAUNCH_HEALTH_INTERVAL=600", *lines
    )
    machine.launch("a")
    if patience:
        path = machine.state / "runs" / machine.status()["run_id"] / "record.json"
        path.write_text(path.read_text().replace('"drain_timeout": 30', f'"drain_timeout": {patience}'))
        os.kill(machine.pid("supervisor"), signal.SIGKILL)
        machine.launch("ensure")
    return port


def engine_url(machine):
    status = machine.status()
    return status.get("replicas", [status])[0]["url"]


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("command", [["restart"], ["stop"], ["a", "--replace", "--set=SEED=1"]], ids=" ".join)
def test_replies_that_make_progress_finish_once(machine, door, command):
    port = start(machine, door, patience=3)
    links = [send(connect(port), max_tokens=500, stream=stream) for stream in (True, False)]
    until(lambda: machine.fetch(f"{engine_url(machine)}/facts").json()["received"] == 2)
    engine, said = machine.pid(), machine.launch(*command).stderr
    stream, plain = map(read, links)
    assert stream.content.count(b"token") == 500 and f'"pid": {engine}'.encode() in plain.content
    assert "draining (2 requests), for up to" in said and " cut " not in said


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize(
    ("lines", "patience", "options", "why"),
    [
        (["LAUNCH_DRAIN_TIMEOUT=1"], None, [], "the drain may take 1s (LAUNCH_DRAIN_TIMEOUT)"),
        ([], None, ["--now"], "--now does not wait"),
        ([], 2, [], "no token came for 2s"),
    ],
    ids=["a limit", "now", "no progress"],
)
def test_the_command_tells_what_it_has_cut(machine, door, lines, patience, options, why):
    port = start(machine, door, *lines, patience=patience)
    stream = send(connect(port), max_tokens=10**5, stream=True).getresponse()
    if patience:
        machine.post("/become", url=engine_url(machine), step=1000)
    said = machine.launch("restart", *options).stderr
    assert f"warning: a cut 1 request: {why}." in said
    if door.endswith("1"):
        assert "and 1 failed." in said
        until(lambda: machine.json("runs", "a")["requests"]["failed"] == 1)
    stream.close()


def test_a_sweep_tells_what_it_has_cut(machine):
    port = start(machine, "LAUNCH_DOOR=0", "LAUNCH_DRAIN_TIMEOUT=0")
    machine.config("b")
    machine.sweep("b")
    stream = send(connect(port), max_tokens=10**5, stream=True).getresponse()
    assert "warning: a cut 1 request" in machine.launch("sweep", "s", "--replace").stderr
    stream.close()


def test_without_a_door_new_requests_do_not_prolong_the_drain(machine):
    port = start(machine, "LAUNCH_DOOR=0", "LAUNCH_STOP_TIMEOUT=30", patience=1)
    with Load(port, long_tokens=20), ThreadPoolExecutor() as pool:
        stream = send(connect(port), max_tokens=300, stream=True, headers={"Connection": "close"}).getresponse()
        content = pool.submit(stream.read)
        machine.launch("stop")
        assert content.result().count(b"token") == 300


def test_a_connections_age_is_that_of_its_last_request():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        with socket.create_connection(("127.0.0.1", port)) as client, server.accept()[0] as served:
            assert connections.seconds_since_requests(port) == []
            client.sendall(b"request")
            until(lambda: connections.seconds_since_requests(port) > [0.3])
            served.sendall(b"reply")
            assert connections.seconds_since_requests(port) > [0.3]
            began = time.monotonic()
            client.sendall(b"another")
            assert connections.seconds_since_requests(port) <= [time.monotonic() - began + 0.02]


def test_only_the_users_own_time_is_a_hard_limit_also_once_stored():
    default, own = (storage.decode(Policy, {"drain_timeout": seconds}) for seconds in (30, 30.0))
    assert (default.longest_drain(), default.longest_drain(has_successor=True)) == (600, 3600)
    assert (own.longest_drain(has_successor=True), replace(own, drain_timeout=0.0).longest_drain()) == (30, 0)
