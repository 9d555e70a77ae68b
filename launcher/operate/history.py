"""Past and present runs, filtered."""

import itertools
import math
import time
from collections.abc import Iterator
from datetime import datetime

from launcher import units
from launcher.errors import ConfigError
from launcher.operate.overview import live_status_of
from launcher.records import runs
from launcher.records.status import Status


def moment(option: str, text: str) -> float:
    """A date, a time or an age."""
    try:
        return datetime.fromisoformat(text).timestamp()
    except ValueError:
        try:
            return time.time() - units.seconds(text)
        except ValueError as error:
            raise ConfigError(f"{option} {text}: {error}.") from None


def listed(name: str | None, state: str | None, since: str | None, until: str | None, limit: int) -> Iterator[Status]:
    """Newest first, and no more of the folder is read than that takes."""
    after = moment("--since", since) if since else 0
    before = moment("--until", until) if until else math.inf

    def began(status: Status) -> float:
        return datetime.fromisoformat(status.started_at).timestamp()

    stored = ((run, Status.from_json(status)) for run, status in runs.newest_first())
    recent = itertools.takewhile(lambda found: began(found[1]) >= after, stored)
    now = (status if status.has_ended else live_status_of(run) for run, status in recent if name in (None, status.name))
    return itertools.islice((s for s in now if state in (None, s.state) and began(s) <= before), limit or None)
