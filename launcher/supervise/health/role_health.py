"""Whether each engine behind a router works. Tokens through the router do not tell: the others may have made them."""

import asyncio
from collections.abc import Collection

from launcher.engines import metrics
from launcher.engines.client import ProbeFailed
from launcher.engines.metrics import Metrics
from launcher.engines.pair_client import PairClient
from launcher.engines.pairing import PREFILL
from launcher.plan.model import Plan
from launcher.supervise.health.ranks import RankHealth
from launcher.supervise.process import lifetime


class RoleHealth:
    def __init__(self, pair: PairClient, plan: Plan) -> None:
        self._pair, self._policy = pair, plan.policy
        self._services = {program.name for program in plan.programs if not program.is_rank}
        self._readings: dict[str, Metrics] = {}
        self._engines = {name: RankHealth(f"{name}: ") for name in pair.members}

    @property
    def failing(self) -> list[str]:
        return [name for name, engine in self._engines.items() if engine.failures]

    @property
    def trouble(self) -> str:
        return "; ".join(text for one in self._engines.values() for text in one.troubles(self._policy.health_failures))

    def restart_reason(self, name: str) -> str:
        if (engine := self._engines[name]).failures < self._policy.health_failures:
            return ""
        return f"{name} gave no token in {engine.failures} probes in a row: {engine.failure}"

    def forget(self, name: str) -> None:
        self._engines[name] = self._engines[name].working()

    async def check(self, away: Collection[str]) -> None:
        """Those that are `away` are being restarted."""
        names = [name for name in self._engines if name not in away]
        failures = await asyncio.gather(*(lifetime.in_thread(self._failure_of, name) for name in names))
        for name, failure in zip(names, failures, strict=True):
            self._engines[name] = self._engines[name].failed(failure) if failure else self._engines[name].working()

    def _failure_of(self, name: str) -> str:
        member, timeout = self._pair.members[name], self._policy.health_timeout
        try:
            if member.is_asleep(timeout) or self._has_moved(name):
                return ""
            member.probe(timeout)
        except ProbeFailed as failure:
            # The address of a service is read off its command, which may not be all of the truth.
            is_known = name not in self._services or member.probes_answered
            return str(failure) if is_known and not self._has_moved(name) else ""  # It may have been too busy for us.
        self._has_moved(name)  # Our own probe is no sign of life at the next check.
        return ""

    def _has_moved(self, name: str) -> bool:
        before, now = self._readings.get(name, {}), self._pair.members[name].metrics()
        self._readings[name] = now or before
        signs = metrics.PROGRESS if self._pair.roles[name] == PREFILL else self._pair.signs_of_life
        return any(map(metrics.change(before, now).get, signs))
