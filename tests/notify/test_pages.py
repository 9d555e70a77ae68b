"""What is worth a page, and its delivery, without a supervisor."""

import random
import socket
import time

import apprise
import pytest
from harness import until
from pager import Pager

from launcher.engines.registry import is_routine
from launcher.notify import alarms, courier, messages, pages, store, targets
from launcher.notify.alarms import Alarms, Kind, Origin

HELLO = messages.Message("A test", "Hello.", "info")


@pytest.fixture
def pager(machine, monkeypatch):
    monkeypatch.setenv("LAUNCH_STATE", str(machine.state))
    with Pager() as server:
        yield server


def decided(story):
    """The alarms at the end, and the pages. Each step has a time, a kind and an origin; a new key is its position."""
    state, told = Alarms(), []
    for position, (now, kind, origin) in enumerate(story):
        state, notice = alarms.decide(state, kind, origin, 10_000 + now, 600, str(position))
        if notice:
            told.append((kind, notice.keys, notice.replicas))
    return state, told


def paged(*kinds):
    return [kind for kind, _, _ in decided((0, kind, Origin()) for kind in kinds)[1]]


def test_a_trouble_is_told_once_and_again_only_when_it_gets_worse():
    crash, down, recovered = Kind.CRASH, Kind.DOWN, Kind.RECOVERED
    assert paged(recovered) == []
    assert paged(crash, crash, Kind.DEGRADED, crash, recovered, recovered) == [crash, recovered]
    assert paged(Kind.DEGRADED, crash, down, down, crash, recovered) == [Kind.DEGRADED, crash, down, recovered]
    assert paged(Kind.ROLLED_BACK, recovered, Kind.REGRESSION) == [Kind.ROLLED_BACK, Kind.REGRESSION]


def test_the_last_page_always_says_whether_there_is_trouble():
    chance, kinds = random.Random(0), [Kind.DEGRADED, Kind.SUPERVISOR_DEAD, Kind.CRASH, Kind.DOWN, Kind.RECOVERED]
    for _ in range(300):
        story = [Kind.CRASH, *chance.choices(kinds, k=8)]
        assert (paged(*story)[-1] is Kind.RECOVERED) == (story[-1] is Kind.RECOVERED)


def test_planned_restarts_stops_and_watched_first_starts_are_no_news():
    quiet = [("restarting", 0, False), ("stopping", 1, False), ("stopped", 0, False), ("failed", 0, True)]
    assert {alarms.kind_of(*case) for case in quiet} == {None}
    assert (alarms.kind_of("restarting", 1, False), alarms.kind_of("failed", 0, False)) == (Kind.CRASH, Kind.DOWN)


@pytest.mark.parametrize(("calm", "patience"), [(120, 600), (3600, 30)])
def test_after_a_false_dawn_a_recovery_has_to_prove_stable(calm, patience):
    state, _ = decided([(0, Kind.CRASH, Origin()), (0, Kind.RECOVERED, Origin()), (calm, Kind.CRASH, Origin())])
    assert alarms.patience(state.of(0), Kind.RECOVERED, 600) == patience


def test_a_replica_that_fails_later_has_an_alarm_and_a_recovery_of_its_own():
    first, second = Origin(0, 2), Origin(1, 2)
    _, told = decided([(0, Kind.DOWN, first), (900, Kind.CRASH, second), (990, Kind.RECOVERED, second)])
    assert told == [(Kind.DOWN, ("0",), (0,)), (Kind.CRASH, ("1",), (1,)), (Kind.RECOVERED, ("1",), (1,))]


def test_replicas_that_are_started_again_and_fail_again_are_one_more_page():
    old, new = ([Origin(replica, 2, started) for replica in (0, 1)] for started in (0, 10_005))
    steps = ((0, Kind.DOWN, old), (10, Kind.DOWN, new), (20, Kind.RECOVERED, new))
    _, told = decided((now, kind, origin) for now, kind, origins in steps for origin in origins)
    assert told == [(Kind.DOWN, ("0",), (0,)), (Kind.DOWN, ("2",), (0,)), (Kind.RECOVERED, ("2", "0"), (0, 1))]


@pytest.mark.parametrize(("started", "is_over"), [(10_500, True), (0, False)])
def test_only_a_later_run_ends_the_alarm_of_a_replica_that_it_lacks(started, is_over):
    state, _ = decided([(0, Kind.DOWN, Origin(3, 4)), (900, Kind.RECOVERED, Origin(0, 2, started))])
    assert (not state.standing) is is_over


def test_a_crash_loop_is_one_page_after_the_clock_was_set_back():
    assert len(decided((now, Kind.CRASH, Origin(started=99_999)) for now in (0, 100, 200))[1]) == 1


def test_an_incident_stays_open_for_just_as_long_as_its_replicas_fail():
    chance = random.Random(0)
    for _ in range(300):
        story, failing, opened, now = [], set(), set(), 0
        for _ in range(12):
            now += chance.choice([1, 100])
            origin = Origin(chance.randrange(3), 3, chance.choice([0, 10_000 + now]))
            kind = chance.choice([Kind.CRASH, Kind.DOWN, Kind.RECOVERED, Kind.RECOVERED])
            story.append((now, kind, origin))
            failing = failing - {origin.replica} if kind is Kind.RECOVERED else failing | {origin.replica}
        state, told = decided(story)
        for kind, keys, _ in told:
            opened = opened - set(keys) if kind is Kind.RECOVERED else opened | set(keys)
        assert sorted(replica for alarm in state.standing for replica in alarm.failing) == sorted(failing)
        assert {key for alarm in state.standing for key in alarm.keys} == opened


def test_a_refused_page_is_tried_again_and_a_lasting_failure_is_kept_until_one_arrives(pager):
    (target,) = targets.parse(pager.url)
    pager.refusals = [500, 503]
    courier.deliver("a", target, HELLO, pauses=(0, 0, 0))
    assert (len(pager.heard), store.failures()) == (1, {})
    pager.status = 302
    courier.deliver("a", target, HELLO, pauses=(0, 0, 0))
    assert "URL 1 (json://…)" in store.failures()["a"]
    assert "302" in store.failures()["a"]
    pager.status = 200
    courier.deliver("a", target, HELLO)
    assert (len(pager.heard), store.failures()) == (2, {})


@pytest.mark.parametrize("options", ["", "&retry=1&wait=0"])
def test_a_topic_that_is_refused_costs_the_other_no_second_copy(pager, options):
    (target,) = targets.parse(f"ntfy://127.0.0.1:{pager.server_port}/good/bad?mode=private{options}")
    refusals = [403, 403, 403]
    pager.judge = lambda body: body["topic"] == "bad" and refusals and refusals.pop()
    courier.deliver("a", target, HELLO, pauses=(0, 0, 0))
    assert [page["topic"] for page in pager.heard] == ["good", "bad"]


def test_an_answer_that_takes_longer_than_apprise_would_wait_is_a_delivery(pager, monkeypatch):
    monkeypatch.setattr(apprise.URLBase, "socket_read_timeout", 0.01)
    pager.judge = lambda body: time.sleep(0.2)
    courier.deliver("a", *targets.parse(pager.url), HELLO, pauses=(0, 0))
    assert (len(pager.heard), store.failures()) == (1, {})


def test_a_mistyped_url_is_named_by_its_place_and_never_shown():
    (problem,) = targets.problems("json://127.0.0.1/a, slak://hunter2-token\n json://127.0.0.1/b?-tags=x,y")
    assert "URL 2 (slak://…)" in problem
    assert "hunter2" not in problem


def test_a_page_has_the_host_name_cause_and_command(machine, composed, pager):
    plan = composed(f"LAUNCH_NOTIFY={pager.url} {pager.url}2", "API_KEY=hunter2-key").plan
    sender = pages.page(Kind.ROLLED_BACK, plan, "b said hunter2-key" + " and more" * 500, run_id="RUN")
    until(lambda: not sender.alive)
    first, second = sorted(pager.heard, key=lambda page: page["path"])
    assert (first["title"], second["path"]) == (f"a on {socket.gethostname()} was rolled back", "/pager-token2")
    assert first["message"].startswith("b said <secret> and more")
    assert first["message"].endswith(f"run: LAUNCH_STATE={machine.state} launch incident RUN")
    assert len(first["message"]) < 1000


def test_urls_that_are_not_found_again_are_a_failure_and_no_error(composed, pager):
    plan = composed(sets=[f"LAUNCH_NOTIFY={pager.url}"], name="base").plan
    assert pages.page(Kind.DOWN, plan, "why") is None
    assert "not found again" in store.failures()["base"]


STATS = "Engine 000: Avg prompt throughput: 0.1 tokens/s, Avg generation throughput: {} tokens/s, Running: {} reqs, "


@pytest.mark.parametrize(
    ("line", "routine"),
    [
        ('INFO:     127.0.0.1:5 - "GET /metrics HTTP/1.1" 200 OK', True),
        ('INFO:     127.0.0.1:5 - "POST /v1/completions?launch-probe HTTP/1.1" 200 OK', True),
        ('INFO:     127.0.0.1:5 - "POST /v1/completions?launch-probe HTTP/1.1" 500 Internal Server Error', False),
        ('INFO:     127.0.0.1:5 - "POST /v1/completions HTTP/1.1" 200 OK', False),
        ('INFO:     127.0.0.1:5 - "GET /is_sleeping HTTP/1.1" 404 Not Found', True),
        (STATS.format("0.1", 0) + "Waiting: 0 reqs", True),
        (STATS.format("0.0", 3) + "Waiting: 0 reqs", False),
        (STATS.format("40.1", 0) + "Waiting: 0 reqs", False),
    ],
)
def test_only_our_own_successful_probes_are_routine(line, routine):
    assert is_routine(line) is routine
