"""A supervisor's part in verifying a change: when the checks run, and what follows from them."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, replace

from launcher.errors import LaunchError, Say
from launcher.plan.model import OwnCheck
from launcher.state.provenance import of_engine
from launcher.state.status import Cause
from launcher.supervise.context import Context
from launcher.supervise.process import lifetime
from launcher.supervise.programs.child import Failure
from launcher.verify import examination, garbage, results, wording
from launcher.verify.results import Results
from launcher.verify.terms import Mode, Terms

_GARBAGE_ADVICE = "Look at the weights, the quantisation and the KV cache's type."


async def before_traffic(context: Context, enter: Say) -> None:
    """Raises the Failure that ends the start."""
    terms = context.terms()
    if terms.mode is not Mode.AFTERWARDS:
        await _note_installation(context)
    blank, baseline = _blank(context, terms), terms.baseline
    is_same = baseline is not None and baseline.subject == blank.subject
    is_settled = is_same and not (baseline and baseline.losses)
    if is_settled or terms.mode is Mode.AFTERWARDS:
        await _sample(context, terms, blank, kept=baseline or blank)
    elif terms.mode is Mode.SKIP:
        await _sample(context, terms, blank, kept=blank)
    else:
        enter(wording.PHASE)
        found = await _examine(context, blank, baseline)
        # A loss that the same thing has had before is no reason to keep it down.
        _require_sound(context, found, Mode.DEGRADE if is_same else terms.mode)
        _keep(context, found)


async def _sample(context: Context, terms: Terms, blank: Results, kept: Results) -> None:
    """Look only for garbage, and carry the other results on."""
    arguments = context.api, context.policy.health_timeout, blank, terms.baseline, context.redact
    sampled = await lifetime.in_thread(examination.with_sample, *arguments)
    if terms.mode is not Mode.SKIP:
        _require_sound(context, sampled, terms.mode)
    _keep(context, replace(kept, sample=sampled.sample) if kept.subject == blank.subject else kept)


async def once_serving(context: Context) -> None:
    """A recovery runs whatever is installed by then. That is checked now, while the clients are served."""
    await _note_installation(context)
    if not context.plan.server or context.plan.server.node or not (baseline := results.stored(context.current)):
        return
    if (blank := _blank(context, context.terms())).subject != baseline.subject:
        _keep(context, await _examine(context, blank, baseline) if baseline.checks else blank)


async def on_request(context: Context, own: Iterable[OwnCheck]) -> Results:
    """Check the live engine against its stored results. Where it has none, these become them."""
    stored = results.of_run(context.run, context.current)
    found = await _examine(context, Results(stored.subject, stored.run_id, model=stored.model), stored, own)
    if not stored.sets_a_standard and not found.losses:
        _keep(context, found)
    return found


def _blank(context: Context, terms: Terms) -> Results:
    subject = results.subject_of(terms.plan, context.current, context.record)
    return Results(subject, terms.run_id, terms.restarts, context.plan.model)


async def _examine(
    context: Context, blank: Results, baseline: Results | None, own: Iterable[OwnCheck] | None = None
) -> Results:
    with context.meter.paused():
        engine = context.api, context.plan, bool(context.placement.all_gpus)
        found = await lifetime.in_thread(examination.examine, *engine, blank, baseline, context.redact, own)
    context.note("verified", result=wording.reason(found) or wording.summary(found))
    return found


def _require_sound(context: Context, found: Results, mode: Mode) -> None:
    """Garbage ends any start. Other losses do only where that leaves something better, or nothing worse."""
    is_garbage = any(result.name == garbage.NAME for result in found.losses)
    if mode is Mode.REFUSE and found.losses:
        context.update(verification=asdict(found))
        raise Failure(wording.reason(found), cause=Cause.REFUSED, advice=_GARBAGE_ADVICE if is_garbage else "")
    if is_garbage:
        raise Failure(wording.reason(found), cause=Cause.GATE, advice=f"{_GARBAGE_ADVICE} {wording.WAY_PAST}")


def _keep(context: Context, found: Results) -> None:
    context.update(verification=asdict(found))
    context.warn("checks", wording.warning(found))


async def _note_installation(context: Context) -> None:
    """The record names the engine that was installed when the run was created."""
    was = context.current.engine or context.record.engine
    is_later = context.current.restarts or context.record.is_node_run
    if is_later and was.get("fingerprint") and not context.plan.container:
        with suppress(LaunchError, OSError):
            now = of_engine(await lifetime.in_thread(context.plan.location.inspect))
            if now["fingerprint"] and now != was:
                context.note("the installed engine has changed", before=was, after=now)
                context.update(engine=now)
