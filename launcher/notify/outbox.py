"""A name's pages that are under way, oldest first. Their couriers read it to keep them in order."""

import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from launcher.host.processes import Identity
from launcher.notify import store

_LAST_PATIENCE = 5  # A stop gives a page that has just been sent this long to arrive.
_FILE = "outbox.json"


@dataclass(frozen=True)
class Entry:
    """A page that is under way."""

    courier: Identity  # This process delivers the page.
    keys: tuple[str, ...]
    replicas: tuple[int, ...]
    finished: tuple[int, ...] = ()  # The courier sends nothing more to the URLs with these numbers.

    def shares_a_subject(self, other: "Entry", has_incidents: bool) -> bool:
        """A service with incidents goes by their keys. In a chat, the last word on a replica counts."""
        if set(self.keys) & set(other.keys):
            return True
        return not has_incidents and bool(set(self.replicas) & set(other.replicas))


@dataclass(frozen=True)
class _Outbox:
    entries: tuple[Entry, ...] = ()


def _entries(name: str) -> tuple[Entry, ...]:
    return store.load(name, _FILE, _Outbox).entries


def add(name: str, entry: Entry) -> None:
    """The caller holds the name's lock. A delivered page stays listed for as long as an older one is retried."""
    entries = _entries(name)
    while entries and not entries[0].courier.alive:
        entries = entries[1:]
    store.save(name, _FILE, _Outbox((*entries, entry)))


def end_deliveries(name: str) -> None:
    """End the couriers that no supervisor is left to end, such as the one of a run that has failed."""
    couriers = [entry.courier for entry in _entries(name)]
    _wait_for(couriers)
    for courier in couriers:
        with suppress(PermissionError):
            courier.signal(signal.SIGKILL)
    _wait_for(couriers)


def _wait_for(couriers: list[Identity]) -> None:
    until(lambda: not any(courier.alive for courier in couriers), _LAST_PATIENCE)


def until(condition: Callable[[], bool], patience: float) -> bool:
    """Return whether the condition came true in time."""
    deadline = time.monotonic() + patience
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.1)
    return True


class Place(NamedTuple):
    """Where this process's page stands among the pages for one URL."""

    name: str
    number: int
    has_incidents: bool

    def is_next(self) -> bool:
        earlier, _ = self._on_the_same_subject()
        return all(self.number in entry.finished or not entry.courier.alive for entry in earlier)

    def is_stale(self) -> bool:
        _, later = self._on_the_same_subject()
        return bool(later)

    def leave(self) -> None:
        own = Identity.own()
        with store.turn(self.name):
            entries = tuple(
                replace(entry, finished=(*entry.finished, self.number)) if entry.courier == own else entry
                for entry in _entries(self.name)
            )
            if entries:
                store.save(self.name, _FILE, _Outbox(entries))

    def _on_the_same_subject(self) -> tuple[list[Entry], list[Entry]]:
        """Return the earlier pages, and the later ones."""
        entries, courier = _entries(self.name), Identity.own()
        if not (own := next((entry for entry in entries if entry.courier == courier), None)):
            return [], []
        related = [entry for entry in entries if entry is own or entry.shares_a_subject(own, self.has_incidents)]
        at = related.index(own)
        return related[:at], related[at + 1 :]
