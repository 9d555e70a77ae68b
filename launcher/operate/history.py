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
    """The live ones first, whatever the clock has done, then the newest. No more is read than that takes."""
    after = moment("--since", since) if since else 0
    before = moment("--until", until) if until else math.inf

    def began(status: Status) -> float:
        return datetime.fromisoformat(status.started_at).timestamp()

    def is_wanted(status: Status) -> bool:
        return name in (None, status.name) and state in (None, status.state) and after <= began(status) <= before

    live = runs.unfinished()[::-1]
    past = (Status.from_json(status) for run, status in runs.newest_first() if run not in live)
    recent = itertools.takewhile(lambda status: began(status) >= after, past)
    return itertools.islice(filter(is_wanted, itertools.chain(map(live_status_of, live), recent)), limit or None)
