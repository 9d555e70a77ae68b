"""stop, restart, rollback and ensure. Each returns at once; the caller waits for the runs that it gets back."""

import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

from launcher import units
from launcher.config.names import SHIPPED
from launcher.errors import Busy, Findings, LaunchError, NotRunning
from launcher.host.processes import Identity
from launcher.operate import custody, displacement, fleet, intent, start
from launcher.operate.request import Request
from launcher.operate.start import Started
from launcher.records import holds, provenance, runs
from launcher.records.runs import Run
from launcher.supervise import control

RETRY_FAILED_AFTER = 3600


def stop(run: Run, now: bool = False, why: str = "") -> bool:
    """Whether it was live."""
    with intent.lock():
        wish = intent.of(run.record["name"])
        was_wanted = wish and wish.wanted and wish.run_id == run.id
        if wish and was_wanted:
            wish.withdraw()
        is_live = custody.tend(run, needs_secrets=False)
        if is_live:
            custody.tell(run, "stop", now, why)
    if not (is_live or was_wanted):
        raise NotRunning(f"{run.record['name']} is not running.")
    return is_live


def restart(run: Run, now: bool = False) -> tuple[Run, int]:
    """The run to wait for, and the count of restarts that it has to pass."""
    with intent.lock():
        before = custody.tend(run) and control.ask(run, "status")
        if before and before["state"] != "stopping":
            fleet.check(run.plan, [run.id], Findings())
            if custody.tell(run, "restart", now):
                return run, before["restarts"]
        if run.record.get("owner"):
            raise NotRunning(f"{run.record['name']} was a sweep's arm. Use `launch replay {run.id}`.")
        return start.begin(Request.again(run, "restart")).run, -1


def file_drift(run: Run) -> list[str]:
    changed = provenance.changed_layers(run.record)
    return [f"{path} changed since the start; the running settings are kept (--reload reads it)." for path in changed]


def engine_drift(run: Run) -> list[str]:
    was = run.status().get("engine") or run.record["engine"]
    with suppress(LaunchError, OSError):
        now = provenance.of_engine(run.plan.location.inspect())
        if now["fingerprint"] not in ("", was["fingerprint"]):
            return [f"The installed engine has changed since the start (then {was['version']}, now {now['version']})."]
    return []


def keepsakes(displaced: Iterable[Run], verb: str) -> dict[str, Request]:
    """How to bring these runs back, taken while they live. Raises if one of them could not come back."""
    return {run.id: Request.again(run, verb, *custody.still_in_use(run)) for run in displaced}


def rollback_targets(run: Run) -> list[Run]:
    """The good runs that this one displaced, else the last good one with another Plan under its name or port."""
    has_served = run.status().get("ready_at")

    def is_other(old: Run) -> bool:
        return old.plan.name != run.plan.name or old.plan.essence() != run.plan.essence()

    displaced = [old for old in map(Run, run.record["replaces"]) if old.exists and old.status().get("ready_at")]
    if displaced := [old for old in displaced if (is_other(old) or not has_served) and not old.record.get("owner")]:
        return displaced
    for old, status in runs.newest_first():
        if old.id < run.id and status.get("ready_at") and not old.record.get("owner"):
            is_related = old.plan.name == run.plan.name or old.plan.port == run.plan.port != 0
            if is_related and is_other(old):
                return [old]
    return []


def rollback(run: Run, targets: list[Run], kept: Mapping[str, Request] = {}) -> list[Run]:
    """`kept` has requests that were made while the targets still ran. Call it under the lock."""
    requests = [kept.get(old.id) or Request.again(old, "rollback") for old in targets]
    started = [start.begin(request, displace=True, anywhere=True).run for request in requests]
    if (wish := intent.of(run.record["name"])) and wish.run_id == run.id:
        wish.withdraw()
    if custody.tend(run, needs_secrets=False):
        custody.tell(run, "stop", why="rolled back")
    return started


def stop_arms() -> None:
    """Those of this process's sweep, or of one that has gone."""

    def is_done(run: Run) -> bool:
        owner = runs.identity(run.record.get("owner"))
        return owner is not None and (owner == Identity.own() or not owner.alive)

    with intent.lock():
        arms = start.live_runs(filter(is_done, runs.unfinished()))
        for arm in arms:
            custody.tell(arm, "stop", now=True, why="its cells are done")
    for arm in arms:
        custody.wait_until_ended(arm)


def restore_after_sweep(hold: holds.Hold, kept: Mapping[str, Request] = {}) -> list[Run]:
    """Start what a sweep displaced, unless that has been stopped since."""
    stop_arms()
    with intent.lock():
        wanted = [wish.run for wish in intent.every() if wish.wanted and wish.run_id in hold.restore]
        started = [start.begin(kept.get(run.id) or Request.again(run, "restore")).run for run in wanted]
        if hold in holds.stored():
            hold.release()
    return started


def ensure(name: str, from_files: Callable[[], Request], anywhere: bool) -> list[Run]:
    """The runs that it started or adopted; none where all was well."""
    if hold := holds.covering(name):
        raise Busy(f"Nothing done: {hold}.")
    lapsed = [hold for hold in holds.stored() if hold.sweep and not hold.stands]
    touched = [run for hold in lapsed for run in restore_after_sweep(hold)]
    request = None if intent.of(name) else from_files()
    with intent.lock():
        if (wish := intent.of(name)) and wish.wanted:
            return touched + _keep_running(wish)
        if wish:
            custody.tend(wish.run, needs_secrets=False)  # a stop that lost its supervisor half-way
        elif request:
            touched.append(_start_first_time(request, anywhere).run)
    return touched


def _start_first_time(request: Request, anywhere: bool) -> Started:
    for wish in intent.every() if request.plan.source.root == str(SHIPPED) and not anywhere else ():
        if wish.wanted:
            displacement.refuse_other_source(wish.run.plan, request.plan)
    return start.begin(request)


def _keep_running(wish: intent.Intent) -> list[Run]:
    run = wish.run
    supervisor = run.status().get("supervisor")
    if custody.tend(run, upgrade=True):
        return [] if run.status().get("supervisor") == supervisor else [run]
    status = run.status()
    has_failed = status["state"] == "failed" and not status.get("is_lost") and status.get("code") != Busy.code
    is_newcomer = not status.get("ready_at") and run.record["replaces"] and run.record["verb"] != "rollback"
    if has_failed and is_newcomer and (targets := rollback_targets(run)):
        return rollback(run, targets)  # whoever started it did not live to bring them back
    if has_failed and (left := wish.retried_at + RETRY_FAILED_AFTER - time.time()) > 0:
        raise LaunchError(
            f"{wish.name} has failed: {status['reason']}\nIt is tried again in {units.span(left)}; "
            f"`launch restart {wish.name}` does so now."
        )
    new = start.begin(Request.again(run, "ensure")).run
    replace(wish, run_id=new.id, retried_at=time.time() if has_failed else wish.retried_at).write()
    return [new]
