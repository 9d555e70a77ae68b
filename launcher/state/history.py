"""Past runs: which of them a rollback returns to, and which may be deleted."""

import shutil
import time
from collections.abc import Iterable
from contextlib import suppress

from launcher import storage, units
from launcher.errors import LaunchError, Say, ignore
from launcher.plan import pins
from launcher.plan.model import Plan
from launcher.state import holds, intent, runs
from launcher.state.runs import ROLLED_BACK, Journal, Run, readable

_GRACE = 3600  # A launch under way has staged its overlay, but has no record yet.


def mark_rolled_back(given_up: Iterable[Run], reason: str) -> None:
    """Keep later rollbacks away from these runs' Plan. Only one that nobody asked for has a reason."""
    for run in given_up:
        journal = Journal(run)
        journal.add(ROLLED_BACK, reason=reason)
        journal.flush()


def _flaw(run: Run) -> str:
    """Return why a run that has served was not good."""
    status = run.read_status()
    if any(event["event"] == ROLLED_BACK for event in run.events()):
        return "it was rolled back"
    return "it failed most of its clients" if status.traffic and status.traffic.mostly_fails else ""


def _is_same(a: Plan, b: Plan) -> bool:
    return a.name == b.name and a.identity() == b.identity() and not pins.changes(a, b)


def rollback_targets(run: Run, say: Say = ignore) -> list[Run]:
    """Return the good runs that this one displaced, else the last good one with another Plan under its name or port."""
    record, setup, has_served = run.read_record(), run.setup, bool(run.read_status().ready_at)
    flawed: list[Plan] = []

    def is_good(old: Run, or_same: bool = False) -> bool:
        with suppress(LaunchError, OSError):
            if not (old.id in record.previous or old.read_status().ready_at) or old.read_record().owner:
                return False
            if (_is_same(old.setup, setup) and not or_same) or any(_is_same(old.setup, plan) for plan in flawed):
                return False
            if flaw := _flaw(old):
                say(f"Passing over run {old.id} of {old.plan.name}: {flaw}.")
                flawed.append(old.setup)
            return not flaw
        return False

    def had_its_clients(old: Run) -> bool:
        with suppress(LaunchError, OSError):
            return setup.has_clients_of(old.setup)
        return False

    displaced = [old for old in map(Run, record.previous or record.replaces) if is_good(old, or_same=not has_served)]
    if displaced:
        return list({old.plan.name: old for old in displaced}.values())
    earlier = (old for old, _ in runs.newest_first() if old.id < run.id)
    return next(([old] for old in earlier if had_its_clients(old) and is_good(old)), [])


def prune(keep: int, older_than: float = 0) -> int:
    """Spare the newest `keep`, what is live or should be, and each name's last good run.

    Returns the number gone.
    """
    everything = list(runs.newest_first())
    with intent.lock():
        last_good = {status["name"]: run for run, status in reversed(everything) if status.get("ready_at")}
        spared = {*runs.unfinished(), *last_good.values(), *(run for run, _ in everything[:keep])}
        spared |= {Run(run_id) for hold in holds.stored() for run_id in hold.restore}
        for stored in intent.every():
            during_probation = stored.probation.fallback if stored.probation else ()
            entries = (stored, *stored.fallback, *during_probation, *stored.restores)
            spared |= {Run(run_id) for entry in entries for run_id in (entry.run_id, *entry.runs)}
            with suppress(LaunchError, OSError):
                spared |= set(rollback_targets(stored.run))
        doomed = {
            run for run, status in everything if run not in spared and units.age(status["started_at"]) >= older_than
        }
    for run in doomed:
        shutil.rmtree(run.dir)
    _prune_stores(list(runs.newest_first()))
    return len(doomed)


def _prune_stores(left: list[tuple[Run, storage.Json]]) -> None:
    state = storage.state_dir()
    if len(readable(run for run, _ in left)) < len(left):  # Nobody knows what a damaged one uses.
        return
    used = {run.plan.overlay.tree for run, _ in left if run.plan.overlay}
    used |= {facts.get("engine", {}).get("fingerprint") for run, status in left for facts in (run.record, status)}
    for path in state.glob("engines/[!.]*.json"):  # The deep check's answers lie here too.
        with suppress(LaunchError, OSError):
            used.add(storage.read_json(path).get("fingerprint", ""))
    for path in (*state.glob("overlays/*"), *state.glob("fingerprints/*")):
        if path.stem not in used and time.time() - path.stat().st_mtime > _GRACE:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
