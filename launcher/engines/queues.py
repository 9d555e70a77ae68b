"""Noticing requests that wait while none begins. Tokens still flow then, so no probe would. Pure."""

from launcher import units
from launcher.engines.metrics import Ranks

_BEGINNINGS = ("ttft_count", "prompt_tokens")


class Queues:
    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._unmoved_since: dict[str, float] = {}  # for each data-parallel rank that has a queue

    def see(self, now: float, readings: Ranks, changes: Ranks) -> None:
        self._unmoved_since = {
            rank: self._unmoved_since.get(rank, now)
            for rank, metrics in readings.items()
            if metrics.get("waiting")
            and metrics.keys() & set(_BEGINNINGS)
            and not any(changes[rank].get(name) for name in _BEGINNINGS)
        }

    def trouble(self, now: float) -> str:
        if all(now - since <= self._patience for since in self._unmoved_since.values()):
            return ""
        return f"requests wait, and none has begun for over {units.span(self._patience)}"
