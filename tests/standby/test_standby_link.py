import asyncio
import socket
from types import SimpleNamespace

import pytest

from launcher.standby.base import StandbyLost
from launcher.standby.in_engine.link import GIVES_UP, GO, Link
from launcher.standby.parked import ImportedStandby


@pytest.fixture
def crossed():
    """Our end of a line whose other end gave up and left just as it was told to go."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with ours:
        with theirs:
            Link(ours).send(GO)
            Link(theirs).send(GIVES_UP, why="a reason", is_lasting=True)
        yield ours


def test_a_parent_hears_why_its_child_gave_up_and_then_that_it_has_ended(crossed):
    assert [Link(crossed).receive()["why"] for _ in range(2)] == ["a reason", "one of its processes has ended"]


def test_the_supervisor_hears_why_a_standby_gave_up(crossed):
    parked = ImportedStandby(SimpleNamespace(), SimpleNamespace(), lambda: None, None)
    parked._listener = parked._line = crossed
    crossed.setblocking(False)
    with pytest.raises(StandbyLost, match="a reason") as lost:
        asyncio.run(parked._hear())
    assert lost.value.is_lasting
