"""Whether a running engine works. A frozen one answers /health with 200, so only tokens count."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace

from launcher.engines import metrics, probes
from launcher.engines.client import ProbeFailed, TimedOut
from launcher.engines.metrics import Metrics
from launcher.state.status import SAMPLES_COMPARED
from launcher.storage import Json
from launcher.supervise.context import Context
from launcher.supervise.health.drafter_stats import DrafterStats
from launcher.supervise.health.ranks import Queues, RankHealth
from launcher.supervise.process import lifetime
from launcher.supervise.process.activity import Activity
from launcher.supervise.programs.local_child import LocalChild
from launcher.verify import garbage, results

SAMPLE_EVERY = 40.0  # A busy engine gets no probes, so this is how long garbage may go unnoticed.
# It ends on a word: after a trailing space, a model may go on with anything.
_DRAFTABLE_PROMPT, _DRAFTABLE_TOKENS = " one two three four" * 8, 24
_BRIEFLY = 5.0
_LONGEST_STANDSTILL = 180.0  # A queue that stands still for longer makes the run degraded.


class EngineHealth:
    def __init__(self, context: Context, engine: LocalChild) -> None:
        self._context, self._engine, self._api, self._policy = context, engine, context.api, context.policy
        self._drafter, self._recent = DrafterStats(context, engine), metrics.Recent()
        known = context.current.health or {}  # The start has set this, or the supervisor before this one.
        self._ranks = {"": RankHealth(garbage=known.get("garbage", ""))}
        self._is_asleep = bool(known.get("asleep"))
        self._queues = Queues(min(_LONGEST_STANDSTILL, self._policy.stable_after / 2))
        self._readings: metrics.Ranks = {}
        self._changes: metrics.Ranks = {}  # Between the last two samples.
        self.metrics: Metrics = {}
        context.last_metrics = self.metrics
        self._load: Metrics = {}  # This is read before our probe, which the gauges would count.
        self._sampled_at = time.monotonic()

    @property
    def failures(self) -> int:
        return max(rank.failures for rank in self._ranks.values())

    @property
    def last_failure(self) -> str:
        worst = max(self._ranks.values(), key=lambda rank: (rank.failures, rank.failure))
        return worst.failure and worst.title + worst.failure

    @property
    def restart_reason(self) -> str:
        if self.failures < self._policy.health_failures:
            return ""
        return f"the engine gave no token in {self.failures} probes in a row: {self.last_failure}"

    @property
    def trouble(self) -> str:
        of_ranks = [text for rank in self._ranks.values() for text in rank.troubles(self._policy.health_failures)]
        return "; ".join(of_ranks) or self._queues.trouble(time.monotonic())

    @property
    def _garbage(self) -> str:
        return next((rank.garbage for rank in self._ranks.values() if rank.garbage), "")

    @property
    def _is_compared(self) -> bool:
        """The door compares the replicas' samples. A node does not know whether there are others."""
        context = self._context
        return context.standing.has_sibling or bool(context.plan.door and context.record.is_node_run)

    @property
    def _lacks_counters(self) -> bool:
        return not self.metrics.keys() & set(metrics.TOKENS)

    async def scrape(self) -> metrics.Ranks:
        ranks, usage = await lifetime.in_thread(self._api.scrape, min(_BRIEFLY, self._policy.health_timeout))
        if not self._context.is_measured:
            self._context.meter.see(time.monotonic(), usage)
            self._context.update(traffic=self._context.meter.traffic)
        return ranks

    async def sample(self) -> Metrics:
        """Return how the counters have changed since the last sample."""
        now = await self.scrape()
        self._changes = {label: metrics.change(self._readings.get(label, {}), now[label]) for label in now}
        self._readings = now or self._readings
        is_exempt = self._is_asleep or self._context.is_measured  # A sweep overloads its arms on purpose.
        self._queues.see(time.monotonic(), {} if is_exempt else now, self._changes)
        if now and list(now) != list(self._ranks):
            first, *others = [RankHealth(f"data-parallel rank {label}: ", at) for at, label in enumerate(now)]
            first = replace(first if others else RankHealth(), garbage=self._garbage)
            self._ranks = dict(zip(now, [first, *others], strict=True))
        self.metrics = self._context.last_metrics = metrics.total(self._readings)
        return metrics.total(self._changes)

    def excuse(self) -> None:
        """An engine behind the router is to blame for the probes that have failed."""
        self._ranks = {label: replace(rank, failures=0) for label, rank in self._ranks.items()}

    def _moved(self, label: str, signs: tuple[str, ...]) -> bool:
        return any(map(self._changes.get(label, {}).get, signs))

    async def check(self) -> None:
        change = await self.sample()
        self._load = self.metrics
        self._recent.add(time.monotonic(), change)  # What happens during our own requests stays out.
        may_sleep = self.metrics.get("awake") == 0 or self.metrics.get("sleep_changes")
        idle = [label for label in self._ranks if may_sleep or not self._moved(label, self._api.signs_of_life)]
        self._ranks = {label: rank if label in idle else rank.working() for label, rank in self._ranks.items()}
        wants_sample = bool(self._garbage) or self._is_compared or time.monotonic() - self._sampled_at > SAMPLE_EVERY
        if (idle or wants_sample) and not self._context.is_measured:
            meanwhile = await self._examine(idle, wants_sample)
            # A probe and a sample are too short to say anything about drafts.
            if meanwhile.get("generated", 0) > (1 + probes.SAMPLE_TOKENS) * len(self._ranks):
                change = metrics.total({"before": change, "meanwhile": meanwhile})
        else:
            self._is_asleep = False
        self._context.drafts.see_metrics(change)
        await self._drafter.check(bool(change.get("drafts")))

    async def _examine(self, idle: list[str], wants_sample: bool) -> Metrics:
        """Probe the idle ranks. Returns how the counters rose meanwhile."""
        before = await self._activity()
        failures = await self._probe(idle, wants_sample)
        change = await self.sample()
        if failures:  # It may have been put to sleep meanwhile.
            with suppress(TimedOut):
                self._is_asleep = await self._sleeps(min(_BRIEFLY, self._policy.health_timeout / 4))
        use = (await self._activity() if failures else Activity.of(())).since(before)
        may_work = use.computes or (self._lacks_counters and self._context.are_cores_hidden)
        for label in self._ranks.keys() & set(idle):
            rank, failure = self._ranks[label], failures.get(label)
            has_waited = isinstance(failure, TimedOut)
            if self._is_asleep or self._moved(label, metrics.TOKENS) or (has_waited and use.gives_output):
                rank = rank.working()  # Though it may have been too busy for our probe.
            elif failure:
                rank = rank.excused(str(failure)) if has_waited and may_work else rank.failed(str(failure))
            elif rank.position is not None and any(map(self._readings[label].get, ("running", "waiting"))):
                rank = rank.bypassed()
            else:
                rank = rank.working()
            self._ranks[label] = rank
        return change

    async def _activity(self) -> Activity:
        """Measure the activity only of an engine without metrics.

        The server is left out where possible, since we keep it busy.
        """
        if not self._lacks_counters:
            return Activity.of(())
        if not (members := list(self._context.cores.living)):
            family = await lifetime.in_thread(self._engine.family)
            members = [member for member in family if member != self._engine.leader] or family
        return await lifetime.in_thread(Activity.of, members)

    async def _sleeps(self, timeout: float) -> bool:
        """The engine's word outranks its gauge, which stays at asleep after a /resume."""
        if self.metrics.get("sleep_changes"):
            return True
        by_gauge = self.metrics.get("awake") == 0
        try:
            said = await lifetime.in_thread(self._api.is_asleep, timeout)
        except TimedOut:
            if by_gauge:  # It is waking.
                return True
            raise
        return by_gauge if said is None else said

    async def _probe(self, idle: list[str], wants_sample: bool) -> dict[str, ProbeFailed]:
        """A sleeper is never asked for a token: that waits for good, or crashes an older engine."""
        try:
            self._is_asleep = await self._sleeps(self._policy.health_timeout)
        except TimedOut as failure:
            self._is_asleep = False
            return dict.fromkeys(idle, failure)
        if self._is_asleep:
            return {}
        if wants_sample:
            self._sampled_at = time.monotonic()
        labels = list(self._ranks)
        asked = [lifetime.in_thread(self._ask, self._ranks[label], label in idle, wants_sample) for label in labels]
        failures = {}
        for label, outcome in zip(labels, await asyncio.gather(*asked), strict=True):
            if isinstance(outcome, ProbeFailed):
                failures[label] = outcome
            else:
                self._ranks[label] = outcome
        if self._is_compared and not failures:
            self._publish_pace()
        return failures

    def _publish_pace(self) -> None:
        """A sample that had to queue says nothing of the engine's pace, so its clients' tokens stand in for it."""
        seconds = max(rank.sample_seconds for rank in self._ranks.values())
        if self._load.get("waiting"):
            seconds = round((self._recent.summary()["tpot_ms"] or 0) * probes.SAMPLE_TOKENS / 1000, 3)
        known = self._context.current.sample_seconds
        self._context.update(sample_seconds=(*known, seconds)[-SAMPLES_COMPARED:] if seconds else ())

    def _ask(self, rank: RankHealth, is_idle: bool, wants_sample: bool) -> RankHealth | ProbeFailed:
        timeout = self._policy.health_timeout
        try:
            is_suspect = is_idle and self._api.probe(timeout, rank.position).is_suspect
        except ProbeFailed as failure:
            return failure
        if is_suspect or wants_sample:
            rank = self._sample(rank, timeout)
        if is_idle and self._context.drafts.needs_traffic:
            with suppress(ProbeFailed):
                self._api.complete(_DRAFTABLE_PROMPT, _DRAFTABLE_TOKENS, timeout, exactly=True)
        return rank

    def _sample(self, rank: RankHealth, timeout: float) -> RankHealth:
        known, began = results.stored(self._context.current), time.monotonic()
        with suppress(ProbeFailed):
            wrong = garbage.in_answer(self._api.sample(timeout, rank.position), known.sample if known else None)
            rank = replace(rank, garbage=self._context.redact(wrong))
        return replace(rank, sample_seconds=round(time.monotonic() - began, 3))

    def summary(self) -> Json:
        counters, drafts = self.metrics, self._context.drafts
        overall = counters.get("accepted", 0) / counters["drafted"] if counters.get("drafted") else None
        gauges = {name: (self._load or counters).get(name) for name in ("running", "waiting", "kv_usage", "drafts")}
        return {
            "serving": not (self._is_asleep or self.last_failure or self._context.cores.is_impaired),
            "asleep": self._is_asleep,
            "garbage": self._garbage,
            "error_share": self._context.meter.error_share,
            **gauges,
            **self._recent.summary(),
            "acceptance": overall if drafts.acceptance is None else drafts.acceptance,
            "drafts_lost": bool(drafts.alarms) if self._context.plan.speculation else None,
            "proxy": self._drafter.latest.get("counters"),
        }
