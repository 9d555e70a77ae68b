"""The supervisor's whole behaviour, as a pure table of states and events."""

from dataclasses import dataclass, replace
from enum import StrEnum, auto

from launcher.state.status import State

FIRST_BACKOFF, LONGEST_BACKOFF = 0.5, 30.0  # They are quick enough for a blip, and slow enough not to flood a log.


class Event(StrEnum):
    UP = auto()  # A real token came back, and every service is ready.
    DIED = auto()  # A program exited unasked, the engine froze, or a start failed.
    IMPAIRED = auto()
    RECOVERED = auto()
    STABLE = auto()
    CLEARED = auto()  # No process is left.
    RESTART = auto()
    STOP = auto()
    ABANDON = auto()  # Give up on what cannot be reached or killed.


class Action(StrEnum):
    START = auto()
    WATCH = auto()
    RECOVER = auto()
    CYCLE = auto()
    SHUT_DOWN = auto()
    EXIT = auto()


_SERVING = {
    Event.DIED: (State.RESTARTING, Action.RECOVER),
    Event.IMPAIRED: (State.DEGRADED, None),
    Event.RECOVERED: (State.READY, None),
    Event.RESTART: (State.RESTARTING, Action.CYCLE),
    Event.STOP: (State.STOPPING, Action.SHUT_DOWN),
}
TABLE: dict[State, dict[Event, tuple[State, Action | None]]] = {
    State.STARTING: {
        Event.UP: (State.READY, Action.WATCH),
        Event.DIED: (State.STOPPING, Action.SHUT_DOWN),  # A first start is not retried.
        Event.RESTART: (State.STARTING, Action.CYCLE),
        Event.STOP: (State.STOPPING, Action.SHUT_DOWN),
    },
    State.READY: _SERVING,
    State.DEGRADED: _SERVING,
    State.RESTARTING: {
        Event.UP: (State.READY, Action.WATCH),
        Event.DIED: (State.RESTARTING, Action.RECOVER),
        Event.RESTART: (State.RESTARTING, Action.CYCLE),
        Event.STOP: (State.STOPPING, Action.SHUT_DOWN),
    },
    State.STOPPING: {
        Event.STOP: (State.STOPPING, Action.SHUT_DOWN),  # A second request may be more urgent.
        Event.CLEARED: (State.STOPPED, Action.EXIT),
        Event.ABANDON: (State.FAILED, Action.EXIT),
    },
    State.STOPPED: {},
    State.FAILED: {},
}
RESUME = {
    State.STARTING: Action.START,
    State.READY: Action.WATCH,
    State.DEGRADED: Action.WATCH,
    State.RESTARTING: Action.RECOVER,
    State.STOPPING: Action.SHUT_DOWN,
}


@dataclass(frozen=True)
class Machine:
    """The state of a run, with the counts that decide the next one."""

    state: State = State.STARTING
    restarts: int = 0
    streak: int = 0  # This counts the automatic restarts since the last stable stretch.
    failing: bool = False  # The stop under way ends as `failed`.

    @property
    def backoff(self) -> float:
        return 0 if self.streak <= 1 else min(LONGEST_BACKOFF, FIRST_BACKOFF * 2.0 ** min(self.streak - 2, 16))


def step(machine: Machine, event: Event, max_restarts: int) -> tuple[Machine, Action | None]:
    if event is Event.STABLE:
        return replace(machine, streak=0), None
    if event not in TABLE[machine.state]:
        return machine, None
    state, action = TABLE[machine.state][event]
    if event is Event.DIED and (action is Action.SHUT_DOWN or machine.streak >= max_restarts):
        return replace(machine, state=State.STOPPING, failing=True), Action.SHUT_DOWN
    if action in (Action.RECOVER, Action.CYCLE):
        streak = machine.streak + 1 if action is Action.RECOVER else 0
        return Machine(state, machine.restarts + 1, streak), action
    return replace(machine, state=State.FAILED if state is State.STOPPED and machine.failing else state), action
