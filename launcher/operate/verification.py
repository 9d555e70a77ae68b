"""Checking a run that serves, and telling how a start's checks went."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from launcher import storage
from launcher.config import secrets
from launcher.engines.client import EngineClient
from launcher.errors import Busy, LaunchError, NotRunning, Say
from launcher.lifecycle import adoption
from launcher.operate import overview
from launcher.plan import path
from launcher.plan.model import OwnCheck
from launcher.state import intent
from launcher.state.runs import Run
from launcher.state.status import Status
from launcher.supervise import control
from launcher.verify import examination, results, wording
from launcher.verify.outcome import Verified
from launcher.verify.results import Results, Verdict

_PATIENCE = 20  # In health time-outs. The checks give up on an engine that hangs long before that.


def take_results(status: Status, say: Say) -> Results | None:
    """An engine that is frozen or asleep is not asked, since a mitigation must not wait for it."""
    if not status.is_serving or (status.health or {}).get("serving") is False:
        return None
    run = Run(status.run_id)
    say(f"Checking the answers of run {run.id}, to compare the new engine with.")
    try:
        return _examine_live(run, run.plan.checks)
    except LaunchError as error:
        say(f"warning: {error}")
        return None


def tell(run: Run, say: Say) -> None:
    """Report the checks of the start that has just ended, if it had any. Raises for a loss."""
    status = overview.live_status_of(run)
    found = results.stored(status)
    if not (found and found.checks and (found.run_id, found.restarts) == (run.id, status.restarts)):
        return
    if found.losses:
        headline = f"{status.name} is degraded: {wording.reason(found)}. It serves, since nothing else could."
        way_out = f"Put the earlier engine back and restart. To accept this: launch restart {status.name} --no-verify"
        raise LaunchError("\n  ".join([headline, *wording.evidence(found), way_out]))
    say(wording.summary(found))


def verify(name: str | None) -> list[Verified]:
    """Check each replica of a name, or the one run of an id."""
    run = overview.find(name)
    stored = intent.of(run.plan.name)
    is_whole_name = stored and run.id in stored.runs and name != run.id
    return [_verify(Run(run_id)) for run_id in (stored.runs if stored and is_whole_name else [run.id]) if run_id]


def _verify(run: Run) -> Verified:
    """The user's file of checks is read anew, so that an edit can be tried before a start depends on it."""
    from launcher.plan import own_checks  # A start does without YAML.

    status = overview.live_status_of(run)
    if not status.is_serving or (status.health or {}).get("asleep"):
        error = NotRunning if status.has_ended else Busy
        raise error(f"{status.name} is {'asleep' if status.is_serving else status.state}, so it cannot be checked.")
    file, stored = Path(run.plan.checks_file), results.of_run(run, status)
    now = _examine_live(run, own_checks.read(file, str(file)) if file.is_file() else run.plan.checks)
    if all(result.verdict is Verdict.UNJUDGED for result in now.checks):
        raise LaunchError(f"{status.name} gives no answer that could be checked: {now.checks[0].answer}")
    return Verified.of(status.name, run.id, now, stored)


def engine_api(run: Run, status: Status, values: dict[str, str]) -> EngineClient:
    """A standby that has taken over listens on the port of its own slot."""
    engine = status.server
    return path.client(run.plan, run.placement.of_slot(engine.slot if engine else 0), values)


def _examine_live(run: Run, own: Iterable[OwnCheck]) -> Results:
    """Its supervisor makes the checks where it can, so that they are not counted as clients' requests."""
    plan, status, own = run.plan, run.read_status(), tuple(own)
    patience, engine = _PATIENCE * plan.policy.health_timeout, status.server
    if engine and engine.node:
        answer = plan.link.call(engine.node, "verify", patience, part_id=engine.part_id, checks=own, patience=patience)
        if not answer:
            raise Busy(f"The supervisor on {engine.node} gives no answer. Run `launch ensure {plan.name}`.")
        return storage.decode(Results, answer)
    with suppress(LaunchError):  # One of an earlier release does not know how.
        if answer := control.ask(run, "verify", patience, checks=own):
            return storage.decode(Results, answer)
    values, stored = adoption.still_in_use(run)[0], results.of_run(run, status)
    api = engine_api(run, status, values)
    redact = partial(secrets.redact, values=secrets.parts(values))
    blank = Results(stored.subject, run.id, model=plan.model)
    return examination.examine(api, plan, bool(run.placement.all_gpus), blank, stored, redact, own)
