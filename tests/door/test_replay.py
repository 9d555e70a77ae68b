"""What the door sends again, what it passes on, and what it counts as failed."""

import http.client
import json
import signal

import pytest
from door_parts import needs_haproxy, read
from harness import until

from launcher.door.configuration import REPLAYABLE_BYTES

pytestmark = needs_haproxy


def is_whole(reply):
    try:
        content = reply.read()
    except http.client.IncompleteRead:
        return False
    return b"[DONE]" in content and b'"error"' not in content


@pytest.mark.parametrize("death", [signal.SIGKILL, signal.SIGUSR1], ids=["server", "core"])
def test_a_crash_loses_only_replies_that_had_begun(door, death):
    door.open()
    first = door.engine()
    begun = door.send(stream=True, max_tokens=10**4).getresponse()
    plain, stream = door.send(first=1, prompt="x" * (REPLAYABLE_BYTES - 100)), door.send(first=1, stream=True)
    until(lambda: first.fact("num_requests_running") == 3)
    first.process.send_signal(death)
    late = door.send(stream=True)
    until(lambda: door.view.waiting == 3)
    second = door.engine()
    assert json.loads(read(plain).content)["pid"] == second.process.pid
    assert [is_whole(reply) for reply in (begun, stream.getresponse(), late.getresponse())] == [False, True, True]
    assert door.view.failed == 1


def test_a_live_engines_error_is_the_answer_and_takes_no_engine_out(door):
    door.open()
    engine = door.engine()
    statuses = [400, 500, 502, 503, 504]
    replies = [door.ask(status=status) for status in statuses]
    assert [(reply.status, b"EngineDeadError" in reply.content) for reply in replies] == [(s, True) for s in statuses]
    assert {reply.headers["content-type"] for reply in replies} == {"application/json"}
    assert b"EngineDeadError" in door.ask(status=500, prompt="x" * 2 * REPLAYABLE_BYTES).content
    for token in (0, 2):
        assert not is_whole(door.send(stream=True, max_tokens=4, fails_at=token).getresponse())
    assert (engine.fact("received"), door.view.failed, door.view.waited) == (8, 7, 0)


def test_an_engine_that_closes_after_its_error_is_not_taken_for_dead(door):
    door.open()
    engine = door.engine(FAKE_FIRST="0", FAKE_STEP="0")
    replies = door.pool.map(lambda _: door.ask(stream=True, fails_at=0), range(200))
    assert ({reply.status for reply in replies}, engine.fact("received"), door.view.failed) == ({200}, 200, 200)


def test_a_token_that_looks_like_an_error_is_none(door):
    door.open()
    door.engine(FAKE_WORD='\ndata: {"error": 1}\nevent: error')
    assert (b"[DONE]" in door.ask(stream=True, max_tokens=3).content, door.view.failed) == (True, 0)


@pytest.mark.parametrize("kills", ["server", "core"])
def test_a_fatal_call_costs_three_engines_however_often_it_is_tried(door, kills):
    door.open()
    engines = [door.engine() for _ in range(4)]
    replies = [door.ask(kills=kills) for _ in range(5)]
    assert [(reply.status, json.loads(reply.content)["error"]["code"]) for reply in replies] == [(502, 502)] * 5
    assert [reply.headers["x-should-retry"] for reply in replies] == [None, *["false"] * 4]
    until(lambda: sum(engine.process.poll() is None for engine in engines) == 1)
    assert ([door.ask().status for _ in range(4)], door.view.failed) == ([200] * 4, 5)


@pytest.mark.parametrize("order", [1, -1], ids=["it retries first", "it retries last"])
def test_a_request_that_only_happened_to_be_there_is_served_at_its_retry(door, order):
    door.open()
    bodies = [{"first": 1}, {"kills": "server", "first": 0.5}][::order]
    links = [door.send(**body) for body in bodies]
    for _ in range(2):
        until(lambda: door.view.waiting == 2)
        door.engine().process.wait()
    assert [read(link).status for link in links] == [502, 502]
    links = [door.send(**body) for body in bodies]
    until(lambda: door.view.waiting == 2)
    door.engine().process.wait()
    door.engine()
    assert [read(link).status for link in links][::order] == [200, 502]
    assert [door.ask(**body).status for body in bodies][::order] == [200, 502]


def test_a_refused_connection_is_no_attempt(door):
    door.open()
    for engine in [door.engine() for _ in range(4)][1:]:
        engine.process.kill()
        engine.process.wait()
    assert ([door.ask().status for _ in range(3)], door.view.failed) == ([200] * 3, 0)


def test_a_cut_sends_again_what_had_not_begun_and_counts_the_rest(door):
    door.open()
    old = door.engine()
    begun, silent = door.send(stream=True, max_tokens=10**4).getresponse(), door.send(first=1, stream=True)
    until(lambda: old.fact("num_requests_running") == 2)
    door.engine()
    assert old.standing(is_admitted=False, cuts=True).in_flight == 2
    assert (is_whole(begun), is_whole(silent.getresponse()), door.view.failed) == (False, True, 1)
    until(lambda: old.fact("cancelled") == 2)
