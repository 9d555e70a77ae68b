"""The process that delivers one page: `python -m launcher.notify.courier`, with the page and its URLs on stdin."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from launcher.errors import ConfigError
from launcher.notify import store
from launcher.notify.messages import Message
from launcher.notify.targets import Target, parse

PAUSES = (1, 2, 4, 8, 15, 30, *[60] * 9)  # ten minutes, which outlasts a switch's reboot
_LASTING = 3  # attempts, after which `status` tells of it


def deliver(name: str, target: Target, message: Message, pauses: tuple[float, ...] = PAUSES) -> None:
    """Pages for one URL take turns, so that a recovery does not overtake the crash that is still being retried."""
    with store.turn(store.url_folder(name, target.number)):
        for attempt, pause in enumerate((0, *pauses), 1):
            time.sleep(pause)
            problem = target.send(message)
            if not problem or attempt >= _LASTING:
                store.note_delivery(name, target.number, problem)
            if not problem:
                return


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
