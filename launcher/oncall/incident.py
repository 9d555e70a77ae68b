"""Gathering what the state folder knows of a name's latest trouble."""

import itertools
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime

from launcher import storage
from launcher.errors import LaunchError
from launcher.oncall import outages
from launcher.oncall.events import in_words
from launcher.oncall.outages import Change, Episode
from launcher.operate import overview
from launcher.state import runs
from launcher.state.runs import DOOR_DIED, ROLLED_BACK, SERVING, Run
from launcher.state.status import Cause, Status
from launcher.storage import Json

_MOST_RUNS = 200  # Only this many runs are searched for related ones.
_EVIDENCE_WITHIN = 30  # Evidence belongs to a failure if it was saved within this many seconds.


@dataclass(frozen=True)
class Incident:
    run: Run  # The trouble began in this run. Without any trouble, it is the run that was asked for.
    now: Status  # This is the status of the name's latest run.
    episode: Episode | None
    involved: tuple[Run, ...]
    downtime: tuple[tuple[float, float], ...] = ()
    evidence: Json | None = None
    last_good: Run | None = None
    earlier: tuple[Episode, ...] = ()

    @property
    def span(self) -> tuple[float, float]:
        if not self.episode:
            return 0, time.time()
        return min([self.episode.start, *(start for start, _ in self.downtime)]), self.episode.until(time.time())


def seconds(stamp: str) -> float:
    return datetime.fromisoformat(stamp).timestamp()


def gather(wanted: str | None) -> Incident:
    """Gather a name's latest trouble, even from a run that has ended, or the latest that a run was part of."""
    asked = runs.find(wanted) if wanted else overview.find(None, stopped_too=True)
    name, related = asked.read_status().name, _related(asked)
    changes = sorted((change for run in related for change in _changes(run)), key=lambda change: change.at)
    found = outages.episodes(changes, asked.plan.policy.stable_after)
    if wanted not in (None, name):
        found = [episode for episode in found if any(change.run_id == asked.id for change in episode.troubles)]
    now = overview.live_status_of(runs.find(name))
    if not found:
        return Incident(asked, now, None, (asked,), last_good=_last_good(asked, related))
    *earlier, episode = found
    run, downtime = Run(episode.first_failure.run_id), outages.downtime(episode, changes, time.time())
    begin, end = min([episode.start, *(start for start, _ in downtime)]), episode.until(time.time())
    involved = dict.fromkeys(Run(change.run_id) for change in changes if begin <= change.at <= end)
    return Incident(
        run, now, episode, tuple(involved), tuple(downtime), _evidence(episode.first_failure),
        _last_good(run, related), tuple(earlier),
    )  # fmt: skip


def _related(asked: Run) -> list[Run]:
    """Return the related runs, newest first: those of its name, and those that held its address, since they may replace
    or restore it.
    """
    own, related = asked.read_status(), [asked]
    for run, status in itertools.islice(runs.newest_first(), _MOST_RUNS):
        with suppress(OSError, LaunchError):
            is_near = status.get("name") == own.name or status.get("url") == own.url
            if is_near and run != asked and run.read_record().measured == asked.read_record().measured:
                related.append(run)
    return sorted(related, key=lambda run: run.id, reverse=True)


def _changes(run: Run) -> list[Change]:
    changes: list[Change] = []
    replica = run.read_record().replica
    for event in run.events():
        if event.get("event") == "serving" and changes and changes[-1].state == "degraded":
            changes.append(replace(changes[-1], at=seconds(event["at"]), is_serving=event["serving"] is not False))
        if event["event"] == DOOR_DIED and changes:  # The engine's state goes on as it was.
            death = replace(changes[-1], at=event["died_at"], state=DOOR_DIED, reason=event["reason"], is_trouble=True)
            changes += [death, replace(changes[-1], at=seconds(event["at"]), is_trouble=False)]
        if event["event"] == ROLLED_BACK and event["reason"] and changes:
            why = in_words(event).strip()
            changes.append(
                replace(changes[-1], at=seconds(event["at"]), state=ROLLED_BACK, reason=why, is_trouble=True)
            )
        if event.get("event") != "state":
            continue
        state = event["state"]
        is_serving = state in SERVING and (state == "ready" or event.get("serving") is not False)
        changes.append(
            Change(
                seconds(event["at"]), run.id, state, event.get("reason", ""), _is_trouble(event), is_serving, replica
            )
        )
    for at, (change, following) in enumerate(itertools.pairwise(changes)):
        if change.state == "stopping" and following.state == "failed":  # The failure came before the clearing up.
            changes[at] = replace(change, is_trouble=True)
    status = overview.live_status_of(run)
    if not run.read_status().has_ended and not status.supervisor:  # Nobody was left to write it down.
        changes.append(Change(time.time(), run.id, status.state, status.reason, True, status.is_serving, replica))
    return changes


def _is_trouble(event: Json) -> bool:
    if event["state"] != "restarting":
        return event["state"] in ("degraded", "failed")
    if "cause" in event:
        return bool(event["cause"] != Cause.ASKED)
    return not event.get("reason", "").startswith("restarted by ")  # Version 0.1 recorded no more than this.


def _evidence(failure: Change) -> Json | None:
    saved = []
    for path in Run(failure.run_id).dir.glob("evidence/*.json"):
        with suppress(OSError, LaunchError, KeyError):
            evidence = storage.read_json(path)
            saved.append((abs(seconds(evidence["at"]) - failure.at), evidence))
    distance, nearest = min(saved, key=lambda entry: entry[0], default=(0, None))
    return nearest if distance < _EVIDENCE_WITHIN and failure.state not in ("degraded", DOOR_DIED) else None


def _last_good(run: Run, related: list[Run]) -> Run | None:
    """Return the newest earlier one that came up and did not fail; or failing that, that came up."""
    replica = run.read_record().replica
    earlier = [old for old in related if old.id < run.id and old.read_record().replica == replica]
    came_up = [old for old in earlier if old.read_status().ready_at]
    return next((old for old in came_up if old.read_status().state != "failed"), next(iter(came_up), None))
