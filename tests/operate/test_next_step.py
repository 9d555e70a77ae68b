import pytest
from simulation import simulate

from launcher.operate import changes, next_step
from launcher.operate.snapshot import Snapshot


@pytest.mark.parametrize("first", range(0, 3000, 500))
def test_interleavings_keep_the_invariants(first):
    nodes = [simulate(seed) for seed in range(first, first + 500)]
    assert sum(any("back" in intent.id for intent in node.intents.values()) for node in nodes) > 10
    assert sum(len(node.taken_back) for node in nodes) > 5


@pytest.mark.parametrize(
    ("where", "name", "broken", "complaint"),
    [
        (changes, "_is_worth_restoring", lambda *_: False, "given up"),
        (Snapshot, "counts", lambda *_: True, "."),
        (next_step, "_release_predecessors", lambda *_: None, "left over|given up"),
        (Snapshot, "breach", lambda *_: None, "stays on probation"),
        (next_step, "_end_probation", lambda *_: None, "after its probation|against a hold"),
    ],
    ids=["no fallback", "a later operation does not win", "nothing makes way", "no rollback", "no end of probation"],
)
def test_the_simulation_notices_a_broken_rule(monkeypatch, where, name, broken, complaint):
    monkeypatch.setattr(where, name, broken)
    with pytest.raises(AssertionError, match=f"seed \\d+: .*({complaint})"):
        for seed in range(2000):
            simulate(seed)
