"""The process that delivers one page: `python -m launcher.notify.courier`, with the page and its URLs on stdin."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

from launcher.errors import ConfigError
from launcher.notify import outbox, store
from launcher.notify.messages import Message
from launcher.notify.targets import LONGEST_ATTEMPT, Delivery, Target, parse

PAUSES = (1, 2, 4, 8, 15, 30, *[60] * 9)  # They add up to ten minutes, which outlasts a switch's reboot.
_LASTING = 3  # After this many failed attempts, `status` warns.


def deliver(name: str, target: Target, message: Message, pauses: tuple[float, ...] = PAUSES) -> None:
    """A page waits only for an attempt in flight on its own subject. The earlier page is then retried no more."""
    delivery = Delivery(target, message)
    place = outbox.Place(name, target.number, delivery.has_incidents)
    outbox.until(place.is_next, LONGEST_ATTEMPT)
    for attempt, pause in enumerate((*pauses, 0), 1):
        problem = delivery.attempt()
        if not problem or attempt >= _LASTING:
            store.note_delivery(name, target.number, problem)
        if not problem or outbox.until(place.is_stale, pause):
            break
    place.leave()


def main() -> None:
    order = json.load(sys.stdin)
    name, message = order["name"], Message(**order["message"])
    try:
        targets = parse(order["urls"])
    except ConfigError as error:
        store.note_delivery(name, 1, str(error))
        return
    with ThreadPoolExecutor(len(targets)) as pool:
        list(pool.map(lambda target: deliver(name, target, message), targets))


if __name__ == "__main__":
    main()
