"""What is worth a page, and its delivery, without a supervisor."""

import random
import socket

import pytest
from harness import until
from pager import Pager

from launcher.engines.routine import is_routine
from launcher.notify import alarms, courier, messages, pages, store, targets
from launcher.notify.alarms import Alarm, Kind

HELLO = messages.write(Kind.TEST, "a", "Hello.", "launch status")


@pytest.fixture
def pager(machine, monkeypatch):
    monkeypatch.setenv("LAUNCH_STATE", str(machine.state))
    with Pager() as server:
        yield server


def paged(*kinds):
    alarm, told = Alarm(), []
    for kind in kinds:
        alarm, is_news = alarms.decide(alarm, kind, 10_000, 600)
        told += [kind] * is_news
    return told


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
    alarm, _ = alarms.decide(Alarm(since=10_000), Kind.CRASH, 10_000 + calm, 600)
    assert alarms.patience(alarm, Kind.RECOVERED, 600) == patience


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


def test_a_mistyped_url_is_named_by_its_place_and_never_shown():
    (problem,) = targets.problems("json://127.0.0.1/a, slak://hunter2-token\n json://127.0.0.1/b?-tags=x,y")
    assert "URL 2 (slak://…)" in problem
    assert "hunter2" not in problem


def test_a_page_has_the_host_name_cause_and_command_and_needs_no_disk(machine, composed, pager):
    plan = composed(f"LAUNCH_NOTIFY={pager.url} {pager.url}2", "API_KEY=hunter2-key").plan
    machine.state.mkdir(exist_ok=True)
    (machine.state / "pages").write_text("nothing can be stored under this")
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
