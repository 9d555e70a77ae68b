import random

import pytest

from launcher.state.status import State
from launcher.supervise.states import LONGEST_BACKOFF, RESUME, TABLE, Action, Event, Machine, step

ENDED = (State.STOPPED, State.FAILED)


@pytest.mark.parametrize("seed", range(20))
def test_any_sequence_of_events_keeps_the_rules(seed):
    rng = random.Random(seed)
    for _ in range(100):
        machine, limit, was_up, was_told_to_stop = Machine(), rng.randint(0, 4), False, False
        for event in rng.choices(list(Event), [6, 8, 3, 3, 1, 2, 1, 0.5, 0.2], k=40):
            before = machine
            machine, action = step(before, event, limit)
            was_up |= machine.state is State.READY
            was_told_to_stop |= event is Event.STOP
            assert machine.streak <= limit
            assert machine.backoff <= LONGEST_BACKOFF
            assert (action is Action.EXIT) == (machine.state in ENDED and before.state not in ENDED)
            if before.state in ENDED:
                assert machine.state is before.state
            if machine.state in ENDED:
                assert before.state in (State.STOPPING, *ENDED), "every end goes through a clean-up"
            if was_told_to_stop:
                assert machine.state in (State.STOPPING, *ENDED)
            if machine.state is State.STOPPED:
                assert was_told_to_stop, "an end that nobody asked for is a failure"
            if action is Action.RECOVER:
                assert was_up, "a first start is not retried"
            if machine.state is State.READY and before.state not in (State.READY, State.DEGRADED):
                assert event is Event.UP
            assert step(step(machine, Event.STOP, limit)[0], Event.CLEARED, limit)[0].state in ENDED


def test_the_first_restart_is_at_once_and_later_ones_back_off():
    assert [Machine(streak=streak).backoff for streak in (1, 2, 3, 4, 9, 5000)] == [0, 0.5, 1, 2, 30, 30]


def test_every_live_state_can_be_adopted():
    assert set(RESUME) == set(TABLE) - set(ENDED)
