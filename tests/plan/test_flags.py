"""A rank's typed flags always say what its command line does."""

import json

import pytest
from harness import REPO

from launcher import storage
from launcher.plan.model import Plan
from launcher.plan.replicas import replica

STORED = sorted(
    path for folder in ("fixtures/state", "pinned/recorded") for path in (REPO / "tests" / folder).rglob("record.json")
)
SETTINGS = [
    "MAX_NUM_SEQS=8",
    "ENABLE_PREFIX_CACHING=0",
    "API_KEY=a-long-key",
    "LAUNCH_DOOR=1",
    "LAUNCH_DOOR_CMD=/bin/true",
    "EXTRA_ARGS=--max_model_len=4096 -tp 2 --compilation-config.mode 3",
]


def test_every_spelling_has_its_flags_name(composed):
    rank = replica(composed(*SETTINGS, to_run=False).plan, 0).ranks[0]
    flags = rank.flags
    assert (*rank.command, *flags.words) == rank.argv
    assert rank.command[-2:] == ("serve", "tiny")
    assert [flags.number(name) for name in ("max-num-seqs", "max-model-len", "tensor-parallel-size")] == [8, 4096, 2]
    assert (flags.value("port"), flags.document("compilation-config")) == ("${LAUNCH_PORT}", {"mode": "3"})
    assert "--no-enable-prefix-caching" in rank.argv
    assert not flags.has("enable-prefix-caching")


def test_a_plan_that_was_stored_without_flags_gets_the_same_ones(composed):
    plan = composed(*SETTINGS, to_run=False).plan
    stored = json.loads(storage.to_json(plan))
    assert storage.decode(Plan, stored) == plan
    for program in stored["programs"]:
        del program["flags"]
    assert storage.decode(Plan, stored) == plan
    assert storage.digest(storage.decode(Plan, stored).identity()) == storage.digest(plan.identity())


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.parent.name)
def test_a_released_record_keeps_its_command_line(path):
    stored = json.loads(path.read_text())["plan"]
    plan = storage.decode(Plan, stored)
    assert [list(p.with_flags(p.flags).argv) for p in plan.programs] == [p["argv"] for p in stored["programs"]]
    assert all(rank.flags.has("port") for rank in plan.ranks)
