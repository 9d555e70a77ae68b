"""Incidents and their downtime, from state changes."""

import pytest

from launcher.engines.vllm.engine import VLLM
from launcher.oncall import log_reading, outages
from launcher.oncall.outages import Change

NOW = 10_000


def story(text):
    """`TIME RUN STATE`, with `!` after a state that nobody asked for. The run `b` is a second replica."""
    changes = []
    for at, run, state in map(str.split, text.split(",")):
        name = state.rstrip("!")
        changes.append(Change(int(at), run, name, "", name != state, name in ("ready", "degraded"), int(run == "b")))
    return changes


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0 a starting, 60 a ready, 100 a restarting, 160 a ready, 200 a stopping, 201 a stopped", []),
        ("0 a starting, 60 a ready, 100 a restarting!, 160 a ready", [(100, 160, 60)]),
        ("0 a ready, 100 a restarting!, 160 a ready, 200 a restarting!, 250 a ready", [(100, 250, 110)]),
        ("0 a ready, 100 a restarting!, 160 a ready, 900 a degraded!, 950 a ready", [(100, 160, 60), (900, 950, 0)]),
        ("0 a ready, 100 a failed!, 800 c starting, 810 c failed!, 900 d starting, 960 d ready", [(100, 960, 860)]),
        ("0 a ready, 100 a failed!", [(100, NOW, 9900)]),
        ("0 a ready, 100 a restarting!, 130 a stopping, 131 a stopped, 5000 c starting", [(100, 131, 31)]),
        ("0 a ready, 0 b ready, 100 b restarting!, 110 a ready, 160 b ready", [(100, 160, 0)]),
        ("0 a ready, 0 b ready, 100 b restarting!, 150 a restarting!, 160 b ready, 210 a ready", [(100, 210, 10)]),
        ("0 a ready, 3 c starting, 3 a stopping, 5 a stopped, 20 c failed!, 21 d starting, 80 d ready", [(20, 80, 77)]),
        ("0 a ready, 90 c starting, 120 c failed!", [(120, 120, 0)]),
    ],
    ids=[
        "planned", "crash", "loop", "two", "mended by a later run", "still down", "given up", "one replica",
        "both replicas", "rolled back", "failed beside the old run",
    ],
)  # fmt: skip
def test_episodes_and_their_downtime(text, expected):
    changes = story(text)
    assert expected == [
        (episode.start, episode.until(NOW), sum(end - start for start, end in outages.downtime(episode, changes, NOW)))
        for episode in outages.episodes(changes, calm=600)
    ]


def test_a_degradation_that_led_to_a_failure_is_not_its_cause():
    (episode,) = outages.episodes(story("0 a ready, 10 a degraded!, 15 a restarting!, 20 a restarting!"), 600)
    assert (episode.start, episode.first_failure.at) == (10, 15)


def test_lines_since_a_time_keep_their_tracebacks():
    lines = [
        "[2020-01-01 10:00:00] old",
        "older still",
        "[2020-01-01 10:00:09] old",
        "[2020-01-01 10:00:10] new",
        " at",
    ]
    since = log_reading.logged_at("--- started 2020-01-01T10:00:10.123+00:00 ---") + 0.5
    assert list(log_reading.choose(lines, since=since)) == lines[3:]


def test_a_line_without_a_year_is_never_from_the_future(monkeypatch):
    monkeypatch.setattr("time.time", lambda: log_reading.datetime(2021, 1, 2).timestamp())
    assert log_reading.logged_at("INFO 12-31 23:59:59 [x.py:1]") == log_reading.logged_at("2020-12-31 23:59:59")
    assert log_reading.logged_at("INFO 13-45 23:59:59") is None


def test_the_lines_shown_lead_up_to_the_first_error():
    lines = [*["serving"] * 50, "ValueError: the cause", *["shutting down"] * 50, "RuntimeError: its echo"]
    assert "ValueError: the cause" in log_reading.telling(VLLM, lines, 20)
