"""Rows as text and as metrics, and the fleet view through a stand-in for ssh."""

import json
import re
from importlib.resources import files

import pytest
from prometheus_client.parser import text_string_to_metric_families

from launcher.cli import status
from launcher.cli.output import listed, shortened
from launcher.errors import ConfigError
from launcher.oncall import metrics
from launcher.oncall.hosts import ask_all, parse_hosts

HEALTH = {"serving": True, "asleep": False, "ttft_ms": 50_000, "tpot_ms": 12, "running": 2, "waiting": 18}
ROW = {
    "name": "a", "run_id": "R", "state": "ready", "reason": "", "phase": "", "url": "http://127.0.0.1:8000",
    "restarts": 0, "started_at": "2020-01-01T00:00:00+00:00", "health": HEALTH, "gpus": [], "processes": [],
    "hold": None,
}  # fmt: skip
REPLICAS = ROW | {
    "state": "degraded",
    "door": {"pid": 7, "waiting": 3},
    "replicas": [
        ROW
        | {
            "run_id": "R0",
            "url": "http://127.0.0.1:1",
            "health": HEALTH | {"drafts_lost": True, "acceptance": 0, "error_share": 0.5},
        },
        ROW | {"run_id": "R1", "url": "https://127.0.0.1:2", "state": "restarting"},
    ],
}


def samples(text):
    families = text_string_to_metric_families(text + "\n")
    return {
        (s.name.removeprefix("launch_"), *s.labels.values()): s.value for family in families for s in family.samples
    }


@pytest.mark.parametrize(
    ("state", "health", "word", "value"),
    [
        ("ready", HEALTH, "yes", 1),
        ("degraded", HEALTH, "yes", 1),
        ("degraded", HEALTH | {"serving": False}, "NO", 0),
        ("ready", HEALTH | {"asleep": True}, "asleep", 0),
        ("restarting", HEALTH, "NO", 0),
        ("ready", {"running": 0}, "yes", 1),
        ("degraded", None, "unknown", None),
    ],
)
def test_not_serving_is_told_apart_from_serving_slowly(state, health, word, value):
    row = ROW | {"state": state, "health": health}
    assert f"serving    {word}" in status.as_text([row], [])
    assert samples(metrics.render([row])).get(("serving", "a")) == value


def test_latency_the_queue_and_a_sharers_own_memory_show():
    memory = [{"index": 0, "used": 70 * 2**30, "total": 80 * 2**30, "own": 30 * 2**30}]
    text = status.as_text([ROW | {"health": HEALTH | {"gpu_memory": memory}}], [])
    for expected in (
        "50.0 s to the first token, 12 ms a token",
        "2 running, 18 waiting",
        "0: 30.0 GiB (the card: 70.0",
    ):
        assert expected in text
    found = samples(metrics.render([ROW]))
    assert (found["time_to_first_token_seconds", "a"], found["requests_waiting", "a"]) == (50, 18)


def test_replicas_are_told_apart():
    found = samples(metrics.render([REPLICAS]))
    assert [found["serving", "a"], found["door_waiting", "a"]] == [1, 3]
    assert [found["replica_serving", "a", number] for number in "01"] == [1, 0]
    assert "replica 1  restarting  https://127.0.0.1:2  run R1" in status.as_text([REPLICAS], [])
    assert [(entry["targets"], *entry["labels"].values()) for entry in metrics.scrape_targets([REPLICAS])] == [
        (["127.0.0.1:1"], "a", "0", "http"),
        (["127.0.0.1:2"], "a", "1", "https"),
    ]


def test_nothing_is_served_while_the_door_is_down():
    assert samples(metrics.render([REPLICAS | {"door": {"pid": None, "waiting": 0}}]))["serving", "a"] == 0


def test_the_alerts_ask_only_for_metrics_that_exist():
    asked = set(re.findall(r"\blaunch_(\w+)", files("launcher.oncall").joinpath("alerts.yml").read_text()))
    alone = ROW | {"name": "b", "crashes": 0, "host_memory": {"used": 1, "at_start": 1, "available": 2, "limit": 3}}
    assert asked <= {key[0] for key in samples(metrics.render([REPLICAS, alone], {"h": True}))}


def test_long_texts_end_on_a_word_and_long_lists_on_a_count():
    assert shortened("the engine was killed\nby signal 9", 20) == "the engine was …"
    assert listed([f"f{number}" for number in range(100)]) == "f0, f1, f2 and 97 more"


SSH = """\
#!/bin/sh
while [ "$1" != -- ]; do shift; done
case $2 in
  dead) echo "ssh: connect to host dead: Connection refused" >&2; exit 255;;
  slow*) exec sleep 600;;
  odd) echo launch-status; echo '[1, 2]'; exit;;
esac
echo "Welcome [ops]"; echo "Authorised use only" >&2
LAUNCH_HOSTS=again PATH=$FOLDER/$2:/usr/bin:/bin exec sh -c "$3"
"""


@pytest.fixture
def hosts(machine, monkeypatch):
    def script(path, text):
        machine.write(path, text).chmod(0o755)

    script("ssh", SSH)
    script("one/launch", f"#!/bin/sh\necho \"asked $* [$LAUNCH_HOSTS]\" >&2; echo '{json.dumps([ROW], indent=2)}'")
    script("two/launch", f"#!/bin/sh\necho '{json.dumps([REPLICAS])}'; exit 1")
    script("idle/launch", "#!/bin/sh\necho '[]'; exit 3")
    monkeypatch.setenv("LAUNCH_SSH_CMD", str(machine.root / "ssh"))
    monkeypatch.setenv("FOLDER", str(machine.root))


def test_every_host_is_a_row_whatever_it_answers(hosts, capsys):
    assert status.show_status(None, "json", "one,dead,odd,two,idle") == 1
    out, err = capsys.readouterr()
    assert [(row["host"], row["state"]) for row in json.loads(out)] == [
        ("one", "ready"), ("dead", "unreachable"), ("odd", "unreachable"), ("two", "degraded"),
    ]  # fmt: skip
    assert err == "one: asked status --json []\n"
    assert [status.show_status(None, "text", asked) for asked in ("one,idle", "idle", "dead")] == [0, 3, 1]
    out = capsys.readouterr().out
    assert re.search(r"one +a +ready +yes +50.0 s +12 ms +18 +0\nidle +- +idle", out)
    assert re.search("dead +- +unreachable .*Connection refused", out)
    assert status.show_status(None, "prometheus", "one,two,dead") == 0
    found = samples(capsys.readouterr().out)
    assert [found["host_up", "dead"], found["serving", "one", "a"], found["state", "two", "a", "degraded"]] == [0, 1, 1]


def test_hosts_that_hang_are_given_up_on(hosts):
    assert {answer.problem for answer in ask_all(["slow1", "slow2"], timeout=0.3)} == {"no answer within 0.3 s"}


def test_a_name_stays_text_and_a_missing_launcher_is_said(hosts, monkeypatch):
    name = "a'; echo $HOME `x`"
    assert ask_all(["one"], name)[0].notes == [f"asked status --json {name} []"]
    monkeypatch.setenv("LAUNCH_NODE_PYTHON", "/no/such/python")
    assert "LAUNCH_NODE_PYTHON" in ask_all(["one"])[0].problem


def test_hosts_as_people_type_them():
    assert parse_hosts(" a, ops@b.example,\nc,a,") == ["a", "ops@b.example", "c"]
    for text in ("-oProxyCommand=x", "a;b", " ".join(map(str, range(300)))):
        with pytest.raises(ConfigError):
            parse_hosts(text)
