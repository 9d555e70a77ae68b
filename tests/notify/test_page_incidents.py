"""What a service with incidents hears from real couriers: whose key a page has, and in which order pages come."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import pytest
from harness import until
from pager import Pager

from launcher import storage
from launcher.notify import pages, store
from launcher.notify.alarms import Kind
from launcher.state import runs

PAGERDUTY = "pagerduty://integration-key@api-key"
# Every process that sends pages runs this first, and ends if it cannot point the services at loopback.
REDIRECTION = """\
import os, sys
if {"launcher.notify.courier", "notify"} & set(sys.orig_argv):
    try:
        from apprise.plugins import jira, opsgenie, pagerduty, splunk
        server = os.environ["TEST_PAGER"]
        for table in (pagerduty.PAGERDUTY_API_LOOKUP, opsgenie.OPSGENIE_API_LOOKUP, jira.JIRA_API_LOOKUP):
            table.update(dict.fromkeys(table, server + "/alerts"))
        splunk.NotifySplunk.notify_url = server
    except BaseException:
        os._exit(1)
"""


class Name:
    """The name `a`, whose runs are only records."""

    def __init__(self, plan, urls):
        self.plan, self.urls = plan, urls

    def run(self, replica=0, replicas=1, verb="up", has_served=True):
        run, plan = runs.Run(runs.new_id()), asdict(self.plan)
        record = {"name": "a", "user": "ops", "uid": 0, "host": "box", "lease_id": run.id, "placement": {}}
        record |= {"plan": plan, "setup": plan | {"replicas": replicas}, "replica": replica, "verb": verb}
        run.create(record, ready_at="2026-01-01T00:00:00+00:00" if has_served else None)
        return run.id

    def begin(self, kind, run_id):
        return pages.page(kind, self.plan, "Why.", run_id=run_id, secret_values={"LAUNCH_NOTIFY": self.urls})

    def page(self, kind, run_id):
        """Returns once the page, if one was due, has been delivered."""
        see_out(self.begin(kind, run_id))


def see_out(*couriers):
    until(lambda: not any(courier and courier.alive for courier in couriers))


@pytest.fixture
def pager(machine, composed, monkeypatch):
    with Pager() as server:
        folder = machine.write("redirection/sitecustomize.py", REDIRECTION).parent
        # The proxy is a second guard: a request for a real service would end at this server.
        redirection = {"PYTHONPATH": str(folder), "TEST_PAGER": server.webhook, "https_proxy": server.webhook}
        machine.env |= redirection
        for variable, value in redirection.items():
            monkeypatch.setenv(variable, value)
        yield server


@pytest.fixture
def name(machine, composed, pager, monkeypatch):
    plan = composed(f"LAUNCH_NOTIFY={PAGERDUTY}").plan
    monkeypatch.setenv("LAUNCH_STATE", str(machine.folder / "records"))
    return Name(plan, PAGERDUTY)


@pytest.fixture
def full_disk(name):
    blocker = storage.make_dir(storage.state_dir()) / "pages"
    blocker.write_text("Nothing can be stored under this.")
    yield blocker
    for file in ("alarms.json", "outbox.json"):
        store._in_memory(store.folder("a") / file).unlink(missing_ok=True)


def events(pager):
    """PagerDuty's events, with the keys numbered as they first appear."""
    keys = list(dict.fromkeys(event["dedup_key"] for event in pager.heard))
    return [f"{event['event_action']} {keys.index(event['dedup_key'])}" for event in pager.heard]


@pytest.mark.parametrize("options", ["", "?action=map&dedup=KEY"])
def test_a_test_a_rollback_and_each_outage_have_a_key_of_their_own(machine, name, pager, options):
    name.urls, run = PAGERDUTY + options, name.run()
    machine.launch("notify", "a", "--set", f"LAUNCH_NOTIFY={name.urls}")
    for kind in (Kind.ROLLED_BACK, Kind.CRASH, Kind.DOWN, Kind.RECOVERED, Kind.CRASH):
        name.page(kind, run)
    assert events(pager) == ["trigger 0", "trigger 1", "trigger 2", "trigger 2", "resolve 2", "trigger 3"]


@pytest.mark.parametrize("options", ["", "?action=map&dedup=KEY"])
def test_the_incident_of_several_replicas_is_resolved_by_the_last_to_recover(name, pager, options):
    name.urls = PAGERDUTY + options
    *others, last = replicas = [name.run(replica, 4) for replica in range(4)]
    for kind, some in ((Kind.CRASH, replicas), (Kind.RECOVERED, others)):
        for run in some:
            name.page(kind, run)
    assert events(pager) == ["trigger 0"]
    name.page(Kind.RECOVERED, last)
    assert events(pager) == ["trigger 0", "resolve 0"]


def test_a_second_outage_has_a_new_incident_and_one_recovery_resolves_both(name, pager):
    with Pager() as chat:
        name.urls += f" {chat.url}"
        name.page(Kind.DOWN, name.run())
        name.page(Kind.DOWN, name.run())
        name.page(Kind.RECOVERED, name.run())
    assert events(pager) == ["trigger 0", "trigger 1", "resolve 1", "resolve 0"]
    assert chat.told() == ["is down", "is down", "has recovered"]


def test_runs_that_a_machine_starts_again_and_again_are_one_outage(name, pager):
    for retry in ({}, {"verb": "ensure"}, {"has_served": False}):
        name.page(Kind.DOWN, name.run(**retry))
    assert len(pager.heard) == 1


@pytest.mark.parametrize("url", ["opsgenie://api-key?alias=KEY&entity=box", "jira://api-key"])
def test_an_alert_is_closed_by_its_alias(machine, name, pager, url):
    name.urls, run = url, name.run()
    machine.launch("notify", "a", "--set", f"LAUNCH_NOTIFY={url}")
    name.page(Kind.CRASH, run)
    name.page(Kind.RECOVERED, run)
    test, crash, recovery = pager.heard
    assert test["alias"] != crash["alias"]
    assert recovery["path"] == f"/alerts/{crash['alias']}/close?identifierType=alias"


def test_splunk_gets_an_entity_for_each_outage(name, pager):
    name.urls, run = "splunk://route@api-key", name.run()
    for kind in (Kind.ROLLED_BACK, Kind.CRASH, Kind.RECOVERED):
        name.page(kind, run)
    news, crash, recovery = pager.heard
    assert news["entity_id"] != crash["entity_id"] == recovery["entity_id"]
    assert recovery["message_type"] == "RECOVERY"


def test_a_doors_death_is_news_of_the_whole_name_and_holds_no_alarm(name, pager):
    name.urls, run = pager.url, name.run(1, 2)
    for kind in (Kind.DOOR_DIED, Kind.RECOVERED, Kind.DOOR_DIED):
        name.page(kind, run)
    assert pager.told() == ["lost the connections at its door"] * 2


def test_a_new_page_waits_for_no_retry_and_news_is_still_retried(name, pager):
    name.urls, run = pager.url, name.run()
    refused = threading.Event()
    pager.judge = lambda body: "rolled back" in body["title"] and (refused.set() or 500)
    news = name.begin(Kind.ROLLED_BACK, run)
    until(refused.is_set)
    name.page(Kind.CRASH, run)
    pager.judge = lambda body: None
    see_out(news)
    assert pager.told() == ["crashed", "was rolled back"]


def test_a_refused_crash_is_not_retried_after_its_recovery(name, pager):
    name.urls, run = f"{PAGERDUTY}?action=map&dedup=KEY", name.run()
    pager.judge = lambda body: body["event_action"] == "trigger" and 500
    see_out(name.begin(Kind.CRASH, run), name.begin(Kind.RECOVERED, run))
    assert events(pager) == ["resolve 0"]


def test_a_recovery_follows_the_crash_that_is_in_flight_and_holds_up_no_other_url(name, pager):
    answer, run = threading.Event(), name.run()
    pager.judge = lambda body: body["event_action"] == "trigger" and answer.wait(120) and 200
    with Pager() as chat:
        name.urls += f" {chat.url}"
        couriers = name.begin(Kind.CRASH, run), name.begin(Kind.RECOVERED, run)
        until(lambda: chat.told() == ["crashed", "has recovered"])
        answer.set()
        see_out(*couriers)
    assert events(pager) == ["trigger 0", "resolve 0"]


def test_a_late_recovery_resolves_only_its_own_incident_and_is_not_a_chats_last_word(name, pager):
    run = name.run()
    with Pager() as chat:
        name.urls += f" {chat.url}"
        name.page(Kind.CRASH, run)
        pager.judge = lambda body: body["event_action"] == "resolve" and 500
        chat.judge = lambda body: body["type"] == "success" and 500
        recovery = name.begin(Kind.RECOVERED, run)
        name.page(Kind.CRASH, run)
        pager.judge = chat.judge = lambda body: None
        see_out(recovery)
    assert events(pager) == ["trigger 0", "trigger 1", "resolve 0"]
    assert chat.told() == ["crashed", "crashed"]


def test_replicas_in_a_crash_loop_on_a_full_disk_are_two_pages(name, pager, full_disk):
    name.urls, replicas = pager.url, [name.run(replica, 4) for replica in range(4)]
    with ThreadPoolExecutor(4) as pool:
        for kind in (Kind.CRASH, Kind.CRASH, Kind.RECOVERED):
            see_out(*pool.map(name.begin, [kind] * 4, replicas))
    assert [page["type"] for page in pager.heard] == ["failure", "success"]


def test_an_alarm_from_a_full_disk_ends_once_there_is_room(name, pager, full_disk):
    run = name.run()
    name.page(Kind.CRASH, run)
    full_disk.unlink()
    name.page(Kind.RECOVERED, run)
    name.page(Kind.RECOVERED, run)
    assert events(pager) == ["trigger 0", "resolve 0"]


def test_stray_and_damaged_files_silence_no_page(name, pager):
    storage.write_json(store.folder("a") / "alarm-0.json", {"severity": 4, "since": 1.0, "is_relapse": False})
    storage.write_json(store.folder("a") / "alarms.json", {"standing": [{"keys": None}]})
    storage.write_text(store.folder("a") / "outbox.json", "{")
    name.page(Kind.CRASH, name.run())
    assert events(pager) == ["trigger 0"]
