"""The door by itself: real HAProxy, its keeper, and stand-in engines."""

import json
import os
import shutil
import signal
import socket
import threading
import time

import psutil
import pytest
from door_parts import HAPROXY, certificate, connect, needs_haproxy, read, send
from door_stories import Load
from harness import free_port, is_alive, until

from launcher.door import control, history, protocol
from launcher.door import keeper as sockets
from launcher.door.configuration import Setup
from launcher.door.haproxy import Haproxy
from launcher.door.keeper import Keeper
from launcher.errors import Busy, ConfigError
from launcher.host import leases
from launcher.host.processes import MARKER
from launcher.state.holds import Hold

pytestmark = needs_haproxy
KEY = "a 'key' with #$ in it"


def refusal(reply):
    assert (reply.status, reply.headers["Retry-After"]) == (503, "5")
    return json.loads(reply.content)["error"]["message"]


def test_requests_wait_for_an_engine_but_probes_do_not(door):
    door.open()
    waiting, leaving = [door.send() for _ in range(3)], door.send()
    until(lambda: door.view.waiting == 4)
    assert [door.ask(path, "GET").status for path in ("/health", "/metrics")] == [503, 503]
    leaving.close()
    until(lambda: door.view.waiting == 3)
    engine = door.engine()
    assert [read(link).status for link in waiting] == [200] * 3
    assert (door.ask("/health", "GET").status, engine.fact("received")) == (200, 3)
    view, told = door.view, history.between(door.port, 0)
    assert (view.waiting, view.waited, view.failed) == (0, 4, 0)
    assert told.waited == 4 and 0 < told.longest_wait < told.waited_seconds
    assert not history.between(door.port, time.time() + 1)


def test_waiting_is_bounded_in_time_number_and_size(door):
    door.open(wait=0.2)
    assert "LAUNCH_DOOR_WAIT" in refusal(door.ask())
    assert (door.view.waited, door.view.failed) == (1, 1)
    door.open(queue=8)
    waiting = [door.send(prompt="x" * 1_000_000), door.send()]
    until(lambda: door.view.waiting == 2)
    assert "LAUNCH_DOOR_QUEUE" in refusal(door.ask(prompt="x" * 200_000))
    assert "LAUNCH_DOOR_QUEUE" in refusal(door.ask(prompt="x" * 8_000_000))
    waiting.append(door.send())
    until(lambda: door.view.waiting == 3)
    assert "LAUNCH_DOOR_QUEUE" in refusal(door.ask())
    control.refuse(door.port, True)
    assert {refusal(read(link)) for link in [*waiting, door.send()]} == {"No engine is serving."}
    engine = door.engine()
    assert door.ask().status == 200
    engine.steer(False)
    assert refusal(door.ask())
    control.refuse(door.port, False)
    last = door.send()
    until(lambda: door.view.waiting == 1)
    control.close(door.port)
    assert refusal(read(last))


def test_a_hold_refuses_only_while_it_stands(door):
    door.open()
    Hold("a").take()
    assert refusal(door.ask()) == "No engine is serving."
    Hold("a", until=time.time()).take()
    links = []
    until(lambda: links.append(door.send()) or door.view.waiting)


def test_five_hundred_long_prompts_can_wait(door):
    door.open()
    links = [door.send(prompt="x" * 140_000) for _ in range(500)]
    until(lambda: door.view.waiting == 500)
    door.engine()
    assert {read(link).status for link in links} == {200}


def test_idle_connections_give_way_and_a_full_door_says_so(door):
    keeper = psutil.Process(door.open().keeper_pid)
    keeper.rlimit(psutil.RLIMIT_NOFILE, (1024, 1024))
    door.open(wait=5)
    engine = door.engine()
    silent = [socket.create_connection(("127.0.0.1", door.port)) for _ in range(200)]
    used = [link for link in (door.send() for _ in range(200)) if read(link).status == 200]
    assert (len(used), door.ask("/health", "GET").status, engine.standing().trouble) == (200, 200, "")
    silent[0].sendall(b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n")
    assert silent[0].recv(12) == b"HTTP/1.1 200"
    busy = [door.send(first=1000) for _ in range(160)]
    until(lambda: "its door is full" in engine.standing().trouble)
    for link in busy:
        link.close()
    until(lambda: not engine.standing().trouble)


def test_an_admitted_engine_that_the_door_cannot_reach_is_reported(door):
    door.open()
    server = protocol.Server("run", "127.0.0.1", free_port(), is_admitted=True)
    with pytest.raises(Busy, match="no good /health"):
        until(lambda: not control.steer(door.port, server))


def test_streams_are_live_balanced_drained_exactly_and_cancelled(door):
    door.open()
    slow, other = door.engine(FAKE_STEP="1000"), door.engine(FAKE_STEP="1000")
    links = [door.send(stream=True, max_tokens=2) for _ in range(4)]
    replies = [link.getresponse() for link in links]
    assert all(b"token" in reply.readline() for reply in replies)
    assert (slow.steer(False), other.fact("num_requests_running")) == (2, 2)
    assert json.loads(door.ask().content)["pid"] == other.process.pid
    silent = [door.send(first=1000), door.send(first=1000, stream=True)]
    until(lambda: other.fact("num_requests_running") == 4)
    for closable in (*replies, *links, *silent):
        closable.close()
    until(lambda: (slow.steer(False), slow.fact("cancelled"), other.fact("cancelled")) == (0, 2, 4))
    assert door.view.failed == 0


def test_a_million_tokens_wait_and_pass(door):
    door.open()
    reply = door.pool.submit(door.ask, prompt=" ".join(["million"] * 10**6))
    until(lambda: door.view.waiting == 1)
    door.engine()
    assert json.loads(reply.result().content)["usage"]["prompt_tokens"] == 10**6


def test_development_endpoints_and_keyless_invocations_do_not_pass(door, machine):
    door.open(KEY)
    engine = door.engine(VLLM_API_KEY=KEY)
    names = "sleep wake_up collective_rpc update_weights init_weight_transfer_engine pause reset_prefix_cache"
    for name in [*names.split(), "invocations"]:
        spellings = ("/{}", "//{}", "/{}/", "/{}?level=1", "/v1/../{}", "/%2f{}", "/{}%0a", "http://127.0.0.1/{}")
        for path in [*(spelling.format(name) for spelling in spellings), f"/%{ord(name[0]):x}{name[1:]}"]:
            assert door.ask(path).status == (401 if name == "invocations" else 403), path
    assert door.ask("/%zz").status == 400
    assert [door.ask("/invocations", headers={"Authorization": f"Bearer {k}"}).status for k in ("no", "")] == [401] * 2
    assert (engine.fact("received"), door.ask().status) == (0, 401)
    for path in ("/invocations", "/v1/completions"):
        assert door.ask(path, headers={"Authorization": f"Bearer {KEY}"}).status == 200
    stored = "".join(path.read_text() for path in machine.state.rglob("*") if path.is_file())
    shown = " ".join(machine.command_lines())
    assert KEY not in stored + shown and control.storage.digest(KEY.encode()) not in stored + shown


def test_tls_is_served_renewed_and_never_stored(door, machine):
    files = certificate(machine.folder)
    settings = {"certificate": files[0], "key_file": files[1], "ciphers": "HIGH:!aNULL"}
    before = door.open(**settings)
    door.engine("--ssl-certfile", files[0], "--ssl-keyfile", files[1])
    assert read(send(connect(door.port, tls=True), status=500)).status == 500  # A check over TLS shows that it lives.
    old = send(connect(door.port, tls=True))
    assert read(old).status == 200
    with pytest.raises(ConfigError, match="did not start"):
        door.open(**settings | {"ciphers": "none\n    bind 127.0.0.1:1 #"})
    assert door.open(**settings).pid == before.pid
    certificate(machine.folder)
    assert door.open(**settings).pid != before.pid
    new = send(connect(door.port, tls=True))
    assert new.sock.getpeercert(True) != old.sock.getpeercert(True)
    assert read(new).status == read(send(old)).status == 200
    assert not any("PRIVATE" in path.read_text() for path in machine.state.rglob("*") if path.is_file())


def test_new_settings_take_over_without_failing_a_request(door):
    first = door.open()
    engine, done, statuses = door.engine(FAKE_FIRST="0", FAKE_STEP="1000"), threading.Event(), []

    def load(is_kept_alive):
        link = connect(door.port)
        while not done.wait(0.002):
            reply = read(send(link if is_kept_alive else connect(door.port)))
            statuses.append(reply.status == 200 or reply.content)

    stream = door.send(stream=True, max_tokens=2)
    reply, clients = stream.getresponse(), [door.pool.submit(load, number % 2) for number in range(4)]
    try:
        pids = {door.open(wait=100 + number).pid for number in range(4)}
        assert engine.steer(False) >= 1
        until(lambda: door.view.waiting == 4)
        pids.add(door.open(wait=200).pid)
        door.engine()
        count = len(statuses)
        until(lambda: len(statuses) > count + 8)
    finally:
        done.set()
    assert [client.result() for client in clients] == [None] * 4
    assert (set(statuses), len(pids), engine.steer(False), is_alive(first.pid)) == ({True}, 5, 1, True)
    reply.close()
    stream.close()
    until(lambda: not is_alive(first.pid))
    door.open(host="127.0.0.2")
    assert read(send(connect(door.port, host="127.0.0.2"))).status == 200


def lose_keeper(door):
    os.kill(pid := door.view.keeper_pid, signal.SIGKILL)
    until(lambda: not is_alive(pid))


@pytest.mark.skipif(not shutil.which("strace"), reason="strace is not installed")
@pytest.mark.parametrize("has_new_keeper", [False, True])
def test_a_successor_that_is_slow_to_listen_fails_no_request(door, has_new_keeper):
    """On a busy host, HAProxy can lose the CPU between binding a socket and listening on it."""
    first, _ = door.open(), door.engine()
    slow = ("strace", "-DD", "-o", os.devnull, "-e", "inject=listen:delay_enter=500000", HAPROXY)
    with Load(door.port) as load:
        if has_new_keeper:
            lose_keeper(door)
        assert door.open(command=slow).pid != first.pid
        assert not load.take()


def test_a_new_keeper_whose_haproxy_does_not_start_leaves_the_old_one_serving(door):
    first, _ = door.open(), door.engine()
    lose_keeper(door)
    with pytest.raises(ConfigError, match="did not start"):
        door.open(command=("/bin/false",))
    assert (door.ask().status, door.view.pid) == (200, first.pid)
    assert (door.open(wait=5).pid != first.pid, door.ask().status) == (True, 200)


def test_haproxy_and_its_keeper_each_outlive_the_other(door, machine):
    first = door.open()
    link = door.send()
    until(lambda: door.view.waiting)
    door.engine()
    assert read(link).status == 200
    os.kill(first.pid, signal.SIGKILL)
    until(lambda: not is_alive(first.pid))
    assert door.ask().status == 200
    second = door.view
    assert second.keeper_pid == first.keeper_pid and second.waited >= 1
    os.kill(second.keeper_pid, signal.SIGKILL)
    until(lambda: not is_alive(second.keeper_pid))
    assert (door.ask().status, control.view(door.port), protocol.ports()) == (200, None, [door.port])
    assert [lease.ports for lease in leases.live()] == [(door.port,)]
    third = door.open()
    assert (third.pid, third.waited) == (second.pid, second.waited)
    assert door.open(wait=5).pid != third.pid and door.ask().status == 200
    shutil.rmtree(machine.state)
    until(lambda: control.view(door.port) and (protocol.folder(door.port) / "inner.sock").exists())
    assert door.ask().status == 200
    for path in protocol.folder(door.port).iterdir():
        path.unlink()
        path.write_text("")
    psutil.Process(third.keeper_pid).suspend()


def test_a_keeper_that_may_not_copy_the_socket_still_takes_over(door, monkeypatch):
    door.open()
    door.engine()
    stream, kept = door.send(stream=True, max_tokens=50), door.send()
    assert read(kept).status == 200
    lose_keeper(door)
    start = Haproxy.start
    monkeypatch.setattr(Haproxy, "start", lambda *arguments: send(kept) and start(*arguments))
    monkeypatch.setattr(sockets, "borrow", lambda *_: None)
    monkeypatch.setenv(MARKER, protocol.lease_id(door.port))
    reply, keeper = stream.getresponse(), Keeper(door.port)
    keeper.open(Setup(door.plan.door, "127.0.0.1", key_digest="new"), "a", is_revival=False)
    assert (door.ask().status, door.ask("/invocations").status, b"[DONE]" in reply.read()) == (200, 401, True)
    assert read(kept).status == 200  # It was sent after the old HAProxy had retired, and before the new one ran.
    del keeper


def test_a_door_that_cannot_open_leaves_nothing(door):
    with socket.create_server(("127.0.0.1", door.port)), pytest.raises(Busy, match=f"in use by pid {os.getpid()}"):
        door.open()
    with pytest.raises(ConfigError, match=r"HAProxy 2\.6"):
        door.open(command=("/bin/false",))
    control.revive(door.plan, door.port, {})
    assert protocol.ports() == []
