"""Requests to a router, with the metrics of all the engines behind it."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from launcher.engines import metrics, usage
from launcher.engines.client import EngineClient
from launcher.engines.interface import Engine
from launcher.engines.metrics import Metrics, Ranks
from launcher.engines.pairing import DECODE, PREFILL, ROLES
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
        self.signs_of_life = metrics.TOKENS  # Decode reserves KV cache even for a request that prefill never ends.

    def _of_role(self, role: str) -> list[EngineClient]:
        return [member for name, member in self.members.items() if self.roles[name] == role]

    def scrape(self, timeout: float) -> tuple[Ranks, Usage | None]:
        """Both roles count each request, so clients' requests are those that decode has answered."""
        with ThreadPoolExecutor(len(self.members)) as pool:
            pending = {role: [pool.submit(one.metrics_text, timeout) for one in self._of_role(role)] for role in ROLES}
        texts = {role: [text.result() for text in some] for role, some in pending.items()}
        prefill, decode = (self._total(texts[role]) for role in ROLES)
        whole = self._combined(prefill, decode)
        own = sum((member.own for member in self._of_role(DECODE)), Counter(self.own))
        used = usage.parse(self._engine, "\n".join(texts[DECODE]), whole)
        return {"": whole} if whole else {}, usage.without(used, own)

    def _total(self, texts: list[str]) -> Metrics:
        each = {str(at): metrics.total(metrics.parse(self._engine, text)) for at, text in enumerate(texts)}
        return metrics.total(each)

    def _combined(self, prefill: Metrics, decode: Metrics) -> Metrics:
        whole = decode | {name: prefill[name] for name in _OF_PREFILL if name in prefill}
        if "steps" in prefill:
            whole["steps"] = whole.get("steps", 0) + prefill["steps"]
        for name in prefill.keys() & set(_LOAD):
            counts = prefill[name], decode.get(name, 0)
            whole[name] = max(counts) if self._engine.pairing.is_concurrent else sum(counts)
        return whole

    def metrics(self, timeout: float = 5) -> Metrics:
        return metrics.total(self.scrape(timeout)[0])

    def is_asleep(self, timeout: float) -> bool | None:
        """It takes only one role to stop the tokens."""
        return any(
            all(member.is_asleep(timeout) for member in members)
            for members in map(self._of_role, (PREFILL, DECODE))
            if members
        )
