"""Finding runs, by name or by a filter, and how each stands right now."""

import itertools
import math
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING

from launcher import units
from launcher.errors import ConfigError, LaunchError, NotRunning, did_you_mean
from launcher.state import intent, runs
from launcher.state.runs import Run
from launcher.state.status import State, Status
from launcher.supervise import control

if TYPE_CHECKING:
    from launcher.plan.model import Plan


def name_of(run: Run) -> str:
    """Read its name from whichever of its files can be read."""
    with suppress(LaunchError, OSError):
        return run.read_status().name
    with suppress(LaunchError, OSError):
        return run.read_record().name
    return next((stored.name for stored in intent.every() if run.id in (stored.run_id, *stored.runs)), run.id)


def door_port_of(run: Run) -> int:
    with suppress(LaunchError, OSError):
        return run.read_record().door_port
    return 0


def setup_of(run: Run) -> "Plan":
    """Return its whole Plan, with the number of replicas that is wanted now."""
    stored = intent.of(name_of(run))
    return stored.plan if stored and stored.run_id == run.id else run.setup


def current() -> list[Run]:
    """Return the current runs, oldest first. One run stands for all that a name has behind a door."""
    wanted = {stored.name: stored.run for stored in intent.every() if stored.wanted}
    found = {}
    for run in sorted({*runs.unfinished(), *wanted.values()}, key=lambda run: run.id):
        name = name_of(run) if door_port_of(run) else ""
        found[name or run.id] = wanted[name] if name in wanted and door_port_of(wanted[name]) else run
    return list(found.values())


def runs_of(name: str) -> list[Run]:
    """Return its replicas in order, and then those that are on their way out."""
    stored = intent.of(name)
    listed = [Run(run_id) for run_id in (stored.runs if stored else ()) if run_id]
    found = list(dict.fromkeys([*listed, *(run for run in runs.unfinished() if name_of(run) == name)]))
    return found or ([stored.run] if stored else [])


def find(name: str | None, stopped_too: bool = False) -> Run:
    """Return the current run of a name. The name may be left out where only one thing runs."""
    stored = intent.every()
    by_name = {name_of(run): run for run in current()} | {entry.name: entry.run for entry in stored if entry.wanted}
    known = {entry.name: entry.run for entry in stored} | by_name
    if name:
        if name in known or (name := short_name(name)) in known:
            return known[name]
        if Run(name).exists:
            return Run(name)
        raise NotRunning(intent.damage().get(name) or f"{name} is not running.{did_you_mean(name, known)}")
    live_names = set(map(name_of, runs.unfinished()))
    live = {name: run for name, run in by_name.items() if name in live_names} or by_name
    if len(live) > 1:
        raise ConfigError(f"Name one of: {', '.join(live)}.")
    if not live and not (stopped_too and known):
        raise NotRunning("Nothing is running.")
    return max((live or known).values(), key=lambda run: run.id)


def short_name(name: str) -> str:
    return name.rpartition("/")[2].removesuffix(".env")[:200]


def live_status_of(run: Run) -> Status:
    """From the supervisor where it answers. Otherwise the file, corrected by which processes are there."""
    try:
        status = run.read_status()
    except (LaunchError, FileNotFoundError) as damage:
        return _in_spite_of(run, str(damage))
    supervisor = status.supervisor if status.supervisor and status.supervisor.alive else None
    if not status.has_ended and supervisor and not supervisor.frozen and (answer := control.ask(run, "status", 3)):
        return Status.from_json(answer)
    if (status := run.read_status()).has_ended:
        return replace(status, supervisor=None)
    if not status.supervisor and status.starter and status.starter.alive:
        return status
    now = tuple(
        entry if entry.node or (entry.identity and entry.identity.alive) else replace(entry, pid=None, state="stopped")
        for entry in status.processes
    )
    has_engine = bool((server := replace(status, processes=now).server) and server.pid)
    trouble = ("does not answer" if supervisor else "is gone") + ("" if has_engine else ", and no engine runs")
    state = State.FAILED if not has_engine else State.DEGRADED if status.state is State.READY else status.state
    reason = f"its supervisor {trouble}: run `launch ensure {status.name}`"
    return replace(status, state=state, processes=now, reason=reason, supervisor=supervisor, health=None)


def _in_spite_of(run: Run, damage: str) -> Status:
    name = name_of(run)
    advice = f"{damage} `launch ensure {name}` writes it anew."
    if answer := control.ask(run, "status", 3):
        status = Status.from_json(answer)
        return replace(status, warnings=status.warnings | {"status": advice})
    return Status(run.id, name, units.timestamp(), State.FAILED, reason=advice)


def moment(option: str, text: str) -> float:
    """Read a date, a time or an age."""
    try:
        return datetime.fromisoformat(text).timestamp()
    except ValueError:
        try:
            return time.time() - units.seconds(text)
        except ValueError as error:
            raise ConfigError(f"{option} {text}: {error}.") from None


def listed(name: str | None, state: str | None, since: str | None, until: str | None, limit: int) -> Iterator[Status]:
    """List the live ones first, whatever the clock has done, then the newest. No more is read than that takes."""
    after = moment("--since", since) if since else 0
    before = moment("--until", until) if until else math.inf

    def began(status: Status) -> float:
        return datetime.fromisoformat(status.started_at).timestamp()

    def is_wanted(status: Status) -> bool:
        return name in (None, status.name) and state in (None, status.state) and after <= began(status) <= before

    live = runs.unfinished()[::-1]
    past = (Status.from_json(status) for run, status in runs.newest_first() if run not in live)
    recent = itertools.takewhile(lambda status: began(status) >= after, past)
    return itertools.islice(filter(is_wanted, itertools.chain(map(live_status_of, live), recent)), limit or None)
