"""The door's verdicts on engines, with the clock in hand."""

from dataclasses import replace

import pytest

from launcher.door.outliers import GARBAGE, POOR, SOUND, Outliers
from launcher.door.protocol import Server

A, B = Server("a", "127.0.0.1", 1), Server("b", "127.0.0.1", 2)


def ranks(outliers, now, *servers, a=(0, 0), b=(0, 0)):
    """`a` and `b` are the requests that each has served and failed just now."""
    outliers.count(now, A.name, *a)
    outliers.count(now, B.name, *b)
    return [verdict.rank for verdict in outliers.judge(now, servers or (A, B)).values()]


@pytest.mark.parametrize(
    ("a", "b", "rank"),
    [
        ((0, 10), (3, 0), POOR),
        ((20, 80), (100, 5), POOR),
        ((0, 9), (50, 0), SOUND),  # Too few have failed.
        ((0, 50), (0, 0), SOUND),  # Nothing shows that the other would do better.
        ((10, 900), (10, 700), SOUND),  # One client fails everywhere.
        ((100, 30), (100, 0), SOUND),
    ],
)
def test_errors_blame_an_engine_only_beside_one_that_serves(a, b, rank):
    assert ranks(Outliers(), 0, a=a, b=b) == [rank, SOUND]


def test_a_failing_engine_is_tried_again_ever_more_rarely():
    outliers = Outliers()
    for began, seconds in ((0, 60), (62, 120), (184, 240)):
        assert ranks(outliers, began, a=(0, 10), b=(10, 0)) == ranks(outliers, began + seconds - 1) == [POOR, SOUND]
        assert ranks(outliers, began + seconds + 1, b=(10, 0)) == [SOUND, SOUND]


def test_errors_that_follow_the_requests_acquit_an_engine():
    outliers = Outliers()
    assert ranks(outliers, 0, a=(0, 100), b=(10, 0)) == [POOR, SOUND]
    assert ranks(outliers, 1, b=(1, 100)) == [SOUND, SOUND]


def test_the_last_engine_is_never_blamed():
    outliers = Outliers()
    assert ranks(outliers, 0, a=(0, 100), b=(10, 0)) == [POOR, SOUND]
    assert ranks(outliers, 1, A) == [SOUND]
    assert ranks(outliers, 2, A, replace(B, has_garbage=True)) == [SOUND, GARBAGE]


@pytest.mark.parametrize(
    ("own", "other", "setup", "rank"),
    [
        ((2, 2, 2), (0.1, 0.1, 5), "", POOR),
        ((2, 2), (0.1, 0.1, 0.1), "", SOUND),
        ((2, 0.1, 2), (0.1, 0.1, 0.1), "", SOUND),
        ((2, 2, 2), (1, 1, 1), "", SOUND),
        ((0.1, 0.1, 0.1), (0.001, 0.001, 0.001), "", SOUND),
        ((2, 2, 2), (0.1, 0.1, 0.1), "a smaller model", SOUND),
    ],
)
def test_slow_means_always_much_slower_than_the_same_set_up(own, other, setup, rank):
    servers = replace(A, sample_seconds=own), replace(B, sample_seconds=other, setup=setup)
    assert ranks(Outliers(), 0, *servers) == [rank, SOUND]


@pytest.mark.parametrize(("own", "other", "rank"), [(1, 0, POOR), (8, 0, SOUND), (60, 50, POOR), (0, 50, POOR)])
def test_a_busier_engine_may_be_slower_in_proportion(own, other, rank):
    servers = replace(A, sample_seconds=(2,) * 3, load=own), replace(B, sample_seconds=(0.1,) * 3, load=other)
    assert ranks(Outliers(), 0, *servers) == [rank, SOUND]


def test_shares_are_of_the_last_minute():
    outliers = Outliers()
    ranks(outliers, 0, a=(500, 0))
    ranks(outliers, 50, a=(20, 5), b=(75, 0))
    assert (outliers.shares(100, [A, B]), outliers.shares(200, [A, B])) == ({"a": 0.25, "b": 0.75}, {})
