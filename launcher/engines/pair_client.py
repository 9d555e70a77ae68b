"""Requests to a router, with the metrics of all the engines behind it."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import reduce

from launcher.engines import metrics, usage
from launcher.engines.client import EngineClient
from launcher.engines.interface import Engine
from launcher.engines.metrics import Metrics, Ranks
from launcher.engines.pairing import DECODE, ROLES
from launcher.engines.usage import Usage

_OF_PREFILL = ("cache_hits", "cache_queries")
_LOAD = ("running", "waiting")


class PairClient(EngineClient):
    def __init__(
        self, engine: Engine, url: str, members: dict[str, EngineClient], roles: dict[str, str], model: str, key: str
    ) -> None:
        """Both are by the engines' names. The first member answers what a router cannot."""
        super().__init__(engine, url, next(iter(members.values())).url, model, key)
        self.members, self.roles = members, roles
        self._used: dict[str, Usage] = {}  # The empty name has the counts of engines that have gone.
        self.signs_of_life = metrics.TOKENS  # Decode reserves KV cache even for a request that prefill never ends.

    def _of_role(self, role: str) -> list[EngineClient]:
        return [member for name, member in self.members.items() if self.roles[name] == role]

    def scrape(self, timeout: float) -> tuple[Ranks, Usage | None]:
        texts = self._texts(timeout)
        whole = self._whole(texts)
        return {"": whole} if whole else {}, self._usage(texts, whole)

    def _texts(self, timeout: float) -> dict[str, str]:
        with ThreadPoolExecutor(len(self.members)) as pool:
            texts = pool.map(lambda member: member.metrics_text(timeout), self.members.values())
            return dict(zip(self.members, texts, strict=True))

    def _whole(self, texts: dict[str, str]) -> Metrics:
        each = {name: metrics.total(metrics.parse(self._engine, text)) for name, text in texts.items()}
        by_role = ({name: each[name] for name in each if self.roles[name] == role} for role in ROLES)
        return self._combined(*map(metrics.total, by_role))

    def _usage(self, texts: dict[str, str], whole: Metrics) -> Usage | None:
        """Both roles count each request, so decode's count stands. What a restart resets there is carried over."""
        for name, text in texts.items():
            if self.roles[name] == DECODE and (now := usage.parse(self._engine, text, {})):
                if (last := self._used.get(name)) and now.requests < last.requests:
                    self._used[""] = usage.added(self._used[""], last) if "" in self._used else last
                self._used[name] = now
        if not self._used:
            return None
        used = reduce(usage.added, self._used.values())
        totals = {**used.totals, **{name: whole.get(name, 0) for name in _OF_PREFILL}}
        used = used._replace(totals=totals, in_flight=sum(whole.get(name, 0) for name in _LOAD))
        return usage.without(used, sum((member.own for member in self._of_role(DECODE)), Counter(self.own)))

    def _combined(self, prefill: Metrics, decode: Metrics) -> Metrics:
        whole = decode | {name: prefill[name] for name in _OF_PREFILL if name in prefill}
        if "steps" in prefill:
            whole["steps"] = whole.get("steps", 0) + prefill["steps"]
        for name in prefill.keys() & set(_LOAD):
            counts = prefill[name], decode.get(name, 0)
            whole[name] = max(counts) if self._engine.pairing.is_concurrent else sum(counts)
        return whole

    def metrics(self, timeout: float = 5) -> Metrics:
        return self._whole(self._texts(timeout))

    def is_asleep(self, timeout: float) -> bool | None:
        """It takes only one role to stop the tokens."""
        return any(
            all(member.is_asleep(timeout) for member in members) for members in map(self._of_role, ROLES) if members
        )
