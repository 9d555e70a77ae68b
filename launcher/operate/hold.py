"""Taking and ending holds."""

import time

from launcher.errors import Say, did_you_mean
from launcher.operate import doors, overview
from launcher.operate.observe import observe
from launcher.state import holds, intent, runs
from launcher.state.holds import Hold


def hold(name: str, reason: str, seconds: float | None, say: Say) -> Hold:
    known = {*intent.names(), *map(overview.name_of, runs.unfinished())}
    if name and name not in known:
        say(f"warning: {name} has never run here.{did_you_mean(name, known)}")
    with intent.lock():
        (taken := Hold(name, reason, None if seconds is None else time.time() + seconds)).take()
        for each in [name] if name else intent.names():
            intent.end_probation(each)
    doors.tell_of_holds(observe())
    return taken


def release(name: str) -> tuple[list[Hold], list[Hold]]:
    """Return the holds that it has ended, and those that still stand in their place.

    A sweep's ends only with the sweep.
    """
    with intent.lock():
        standing = [held for held in holds.stored() if held.stands]
        ended = [held for held in standing if held.name == name and not held.sweep]
        if not name and len(standing) == 1 and not standing[0].sweep:
            ended = standing
        for held in ended:
            held.release()
    doors.tell_of_holds(observe())
    return ended, [held for held in standing if held not in ended and (not ended or held.name in (name, holds.NODE))]
