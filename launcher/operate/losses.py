"""Telling what an operation has cost clients."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from launcher.door import control, history
from launcher.errors import LaunchError, Say
from launcher.operate import overview
from launcher.state import runs
from launcher.state.runs import Run
from launcher.state.status import State


@contextmanager
def told(say: Say) -> Iterator[None]:
    """At the end, also of an operation that fails, say what became of the requests of the runs that it stopped."""
    began, before = time.time(), _restarts(runs.unfinished())
    try:
        yield
    finally:
        with suppress(LaunchError, OSError):
            after = _restarts([*before, *runs.unfinished()])
            changed = [run for run, restarts in after.items() if restarts is None or restarts != before.get(run)]
            for line in _account(changed, began):
                say(line)


def _account(changed: list[Run], began: float) -> Iterator[str]:
    for run in changed:
        if (cut := run.read_status().cut) and cut.at >= began:
            count = "1 request" if cut.requests == 1 else f"{cut.requests} requests"
            again = " The door sends again those whose reply had not begun." if overview.door_port_of(run) else ""
            yield f"warning: {overview.name_of(run)} cut {count}: {cut.why}.{again}"
    for port in set(filter(None, map(overview.door_port_of, changed))):
        control.view(port)  # The keeper takes a sample for this.
        if seen := history.between(port, began):
            waits = f"{seen.waited} requests waited up to {seen.longest_wait:.1f} s"
            yield f"At the door, {waits}, and {seen.failed} failed."


def _restarts(found: list[Run]) -> dict[Run, int | None]:
    """A run that is ending has None."""
    counts: dict[Run, int | None] = {}
    for run in found:
        with suppress(LaunchError, OSError):
            status = run.read_status()
            counts[run] = None if status.has_ended or status.state is State.STOPPING else status.restarts
    return counts
