"""Will it fit? An estimate of the memory that a Plan needs, and of the tokens of context that this leaves."""

import itertools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from launcher import units
from launcher.engines.catalogue import Catalogue, key_of
from launcher.errors import Findings, LaunchError
from launcher.plan.model import Plan
from launcher.preflight.deep import Report
from launcher.preflight.problems import first_place, keys_of
from launcher.state import runs

# This is a guess at activations, graphs and libraries, until a run has shown the real amount.
_WORKING_MEMORY = 2 * 2**30
_RUNS_SEARCHED = 200


@dataclass(frozen=True)
class Fit:
    """The memory that a Plan needs and may take, in bytes on each GPU."""

    total: int
    allowed: int  # The engine may take this much of the total.
    weights: int
    working: int
    fixed_cache: int  # 0 means the KV cache gets what is left.
    token_bytes: int  # 0 means not known.
    context: int
    learnt_from: str = ""  # This run has corrected the estimate.

    @property
    def cache(self) -> int:
        return self.fixed_cache or max(0, self.allowed - self.weights - self.working)

    @property
    def tokens(self) -> int | None:
        return self.cache // self.token_bytes if self.token_bytes else None

    @property
    def needed(self) -> int:
        """This much is needed to serve one request of the full context."""
        return self.weights + self.working + (self.fixed_cache or self.context * self.token_bytes)

    def __str__(self) -> str:
        parts = f"weights {units.gib(self.weights)}, working memory {units.gib(self.working)}"
        tokens = f" = {self.tokens:,} tokens" if self.tokens is not None else ""
        basis = f"going by run {self.learnt_from}" if self.learnt_from else "an estimate"
        return (
            f"needs {units.gib(self.needed)} of {units.gib(self.allowed)}: {parts}; "
            f"KV cache {units.gib(self.cache)}{tokens} ({basis})"
        )


def _from_sizes(plan: Plan, report: Report, total: int) -> Fit:
    flags = plan.ranks[0].flags
    shares = plan.kind.weight_shares(flags)
    offloaded = int(float(flags.value("cpu-offload-gb", "0")) * 2**30)
    fixed = units.size(flags.value(plan.kind.cache_size_flag, "0"))
    allowed = total if fixed else int(total * plan.memory_fraction)  # Given a size, vLLM ignores the fraction.
    weights = max(0, report.weights // shares - offloaded)
    return Fit(total, allowed, weights, _WORKING_MEMORY, fixed, report.token_bytes, report.context)


def corrected(fit: Fit, earlier: Fit, tokens: int, run_id: str) -> Fit:
    """Correct the estimate by the KV cache that an earlier run really got.

    A cache of a fixed size shows the cost of a token. Any other shows the working memory.
    """
    if earlier.fixed_cache:
        return replace(fit, token_bytes=earlier.fixed_cache // tokens, learnt_from=run_id)
    room = earlier.allowed - earlier.weights
    if not fit.token_bytes or tokens * fit.token_bytes > room:  # Its layers keep less than we reckon.
        cache = room - earlier.working
        return replace(fit, token_bytes=cache // tokens, learnt_from=run_id) if cache > tokens else fit
    return replace(fit, working=room - tokens * fit.token_bytes, learnt_from=run_id)


def estimate(plan: Plan, report: Report) -> Fit | None:
    """Return None where the size of the weights or of the memory is not known."""
    total = report.gpu.total if report.gpu else report.memory
    if not (total and report.weights):
        return None
    fit, flags = _from_sizes(plan, report, total), plan.ranks[0].flags
    for run, _ in itertools.islice(runs.newest_first(), _RUNS_SEARCHED):
        with suppress(LaunchError, OSError):
            status = run.read_status()
            if not status.kv_cache_tokens or run.plan.model != plan.model:
                continue
            then = run.plan.ranks[0].flags
            machines = [process.machine for process in status.processes if process.machine]
            cards = machines[0]["gpu_details"] if machines else run.read_record().gpu_details
            is_same_card = {card["name"] for card in cards} == ({report.gpu.name} if report.gpu else set())
            if is_same_card and all(then.value(flag) == flags.value(flag) for flag in plan.kind.memory_flags):
                return corrected(fit, _from_sizes(run.plan, report, total), status.kv_cache_tokens, run.id)
    return fit


def judge(
    plan: Plan, catalogue: Catalogue, by_node: dict[str, Report], where: Callable[[str], str], findings: Findings
) -> Fit | None:
    """Return the estimate for the node with the least memory. Since it is only that, it warns."""
    engine, flags = plan.kind, plan.ranks[0].flags
    tightest = min(by_node.values(), key=lambda report: (report.gpu and report.gpu.total) or report.memory)
    if not (fit := estimate(plan, tightest)):
        return None

    def warn(names: tuple[str, ...], message: str) -> None:
        keys = tuple(key for name in (*filter(flags.has, names), "") for key in keys_of(name, flags, catalogue))
        findings.warn(first_place(keys, where), message)

    if (least := fit.weights + fit.working + fit.fixed_cache) > fit.allowed:
        each = "on each GPU" if tightest.gpu else "of memory"
        amounts = f"about {units.gib(least)} {each}, and may take {units.gib(fit.allowed)}"
        advice = "Use more GPUs, a quantised model, or a smaller KV cache."
        warn((engine.cache_size_flag, engine.fraction_flag), f"It may not fit: it needs {amounts}. {advice}")
    elif fit.tokens is not None and fit.tokens < fit.context:
        amounts = f"about {fit.tokens:,} tokens, and one request may have {fit.context:,}"
        advice = f"Lower {key_of(engine.context_flag)}, or give the KV cache more memory."
        warn((engine.context_flag, engine.cache_size_flag), f"It may not start: the KV cache holds {amounts}. {advice}")
    return fit
