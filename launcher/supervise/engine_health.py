"""Whether a running engine works. A frozen one answers /health with 200, so only tokens count."""

import json
import os
from contextlib import suppress

from launcher.engines import draft_health, dspark
from launcher.engines.api import Metrics, ProbeFailed
from launcher.host import processes
from launcher.plan.invocation import container_name
from launcher.storage import Json
from launcher.supervise import lifetime
from launcher.supervise.context import Context
from launcher.supervise.local_child import LocalChild

# KV usage is the one sign of life during a long prefill.
_PROGRESS = ("generated", "prompt_tokens", "steps", "kv_usage")
# It ends on a word: after a trailing space, a model may go on with anything.
_DRAFTABLE_PROMPT, _DRAFTABLE_TOKENS = " one two three four" * 8, 24


class EngineHealth:
    def __init__(self, context: Context, engine: LocalChild) -> None:
        self._context, self._engine, self._api = context, engine, context.api
        self._stats_file = context.fill(engine.program.env.get(dspark.STATS_FILE, ""))
        self._stats: Json = {}
        self._proxy: processes.Identity | None = None
        self._outlived = 0  # a dead proxy after which drafts went on
        self.metrics: Metrics = {}
        context.last_metrics = self.metrics
        self._load: Metrics = {}  # from before our probe, which the gauges would count
        self.failures, self.last_failure = 0, ""

    async def sample(self) -> Metrics:
        """How the counters have changed since the last sample."""
        now = await lifetime.in_thread(self._api.metrics, min(5, self._context.policy.health_timeout))
        change = {name: value - self.metrics[name] for name, value in now.items() if name in self.metrics}
        self.metrics = self._context.last_metrics = now or self.metrics
        return change

    async def check(self) -> None:
        context, change = self._context, await self.sample()
        self._load = self.metrics
        is_busy = any(map(change.get, _PROGRESS))
        failure = ""
        if not is_busy and not context.is_measured:
            asks_for_drafts = context.drafts.needs_traffic
            failure = await lifetime.in_thread(self._probe, asks_for_drafts)
            change = await self.sample()
            if failure and any(map(change.get, _PROGRESS[:3])):
                failure = ""  # it was too busy for our probe
            if change.get("generated", 0) <= 1:
                change = {}  # our own token says nothing about drafts
        self.failures, self.last_failure = (self.failures + 1, failure) if failure else (0, "")
        context.drafts.see_metrics(change)
        if self._stats_file and (stats := await lifetime.in_thread(self._read_stats)):
            context.drafts.see_stats(stats, self._proxy_trouble(stats, bool(change.get("drafts"))))
            self._stats = stats

    def _probe(self, asks_for_drafts: bool) -> str:
        timeout = self._context.policy.health_timeout
        try:
            self._api.probe(timeout)
        except ProbeFailed as failure:
            return str(failure)
        if asks_for_drafts:
            with suppress(ProbeFailed):
                self._api.complete(_DRAFTABLE_PROMPT, _DRAFTABLE_TOKENS, timeout, exactly=True)
        return ""

    def _read_stats(self) -> Json | None:
        run_dir, container = self._context.run.dir, self._engine.container
        with suppress(OSError, ValueError):  # not written yet, or caught half-way
            if container and not self._stats_file.startswith(f"{run_dir}/"):
                stats = json.loads(container.read(container_name(run_dir, self._engine.program), self._stats_file))
            else:
                with open(os.path.join(self._context.folder, self._stats_file), "rb") as file:
                    is_this_starts = os.fstat(file.fileno()).st_mtime >= self._engine.started - 0.02
                    stats = json.load(file) if is_this_starts else None
            return stats if isinstance(stats, dict) else None
        return None

    def _proxy_trouble(self, stats: Json, drafts_flow: bool) -> str:
        """Of a proxy that the engine started. After a respawn the file names the old one for a while."""
        if (pid := draft_health.proxy_pid(stats)) is None or self._engine.container:
            return ""
        if not self._proxy or self._proxy.pid != pid:
            self._proxy = processes.Identity.of(pid)
        if self._proxy.frozen:
            return f"the engine's proxy process (pid {pid}) is frozen"
        if drafts_flow and not self._proxy.alive:
            self._outlived = pid
        return "" if self._proxy.alive or self._outlived == pid else f"the engine's proxy process (pid {pid}) is gone"

    def summary(self) -> Json:
        metrics, drafts = self.metrics, self._context.drafts
        overall = metrics.get("accepted", 0) / metrics["drafted"] if metrics.get("drafted") else None
        gauges = {name: (self._load or metrics).get(name) for name in ("running", "waiting", "kv_usage", "drafts")}
        acceptance = overall if drafts.acceptance is None else drafts.acceptance
        return gauges | {"acceptance": acceptance, "proxy": self._stats.get("counters")}
