"""What a page says: where, what, why, and what to type."""

import os
import socket
import textwrap
import time
from dataclasses import dataclass

from launcher.notify.alarms import Kind

_LONGEST_CAUSE = 600  # PagerDuty takes 1,024 characters in all.
_LEVELS = {Kind.CRASH: "failure", Kind.DOWN: "failure", Kind.RECOVERED: "success", Kind.TEST: "info"}
_OUTLOOKS = {
    Kind.CRASH: "It restarts by itself, unless it is held. The next page says that it has recovered or is down.",
    Kind.DOWN: "Its supervisor has given up.",
}


@dataclass(frozen=True)
class Message:
    """A page, ready to be sent."""

    title: str
    body: str
    level: str  # The levels are Apprise's.
    keys: tuple[str, ...] = ()  # These name the incidents that it opens or resolves.


def new_key() -> str:
    """No key is used twice, so an incident that somebody has left open cannot swallow a later page."""
    return f"launch-{os.urandom(12).hex()}"


def write(kind: Kind, subject: str, cause: str, command: str, keys: tuple[str, ...]) -> Message:
    host = socket.gethostname()
    lines = (
        textwrap.shorten(cause, _LONGEST_CAUSE, placeholder=" …"),
        _OUTLOOKS.get(kind),
        f"At {time.strftime('%Y-%m-%d %H:%M:%S %Z')}. On {host}, run: {command}",
    )
    return Message(f"{subject} on {host} {kind}", "\n".join(filter(None, lines)), _LEVELS.get(kind, "warning"), keys)
