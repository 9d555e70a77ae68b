"""Deleting old runs, and the overlays and fingerprints that only they used."""

import shutil
import time
from contextlib import suppress

from launcher import storage, units
from launcher.errors import LaunchError
from launcher.operate import intent, rollback
from launcher.operate.displacement import readable
from launcher.records import holds, runs
from launcher.records.runs import Run

_GRACE = 3600  # a launch under way has staged its overlay, but has no record yet


def prune(keep: int, older_than: float = 0) -> int:
    """Spares the newest `keep`, what is live or should be, and each name's last good run. Returns the number gone."""
    everything = list(runs.newest_first())
    with intent.lock():
        last_good = {status["name"]: run for run, status in reversed(everything) if status.get("ready_at")}
        spared = {*runs.unfinished(), *last_good.values(), *(run for run, _ in everything[:keep])}
        spared |= {Run(run_id) for hold in holds.stored() for run_id in hold.restore}
        for stored in intent.every():
            entries = (stored, *stored.fallback, *stored.restores)
            spared |= {Run(run_id) for entry in entries for run_id in (entry.run_id, *entry.runs)}
            with suppress(LaunchError, OSError):
                spared |= set(rollback.targets(stored.run))
        doomed = {
            run for run, status in everything if run not in spared and units.age(status["started_at"]) >= older_than
        }
    for run in doomed:
        shutil.rmtree(run.dir)
    _prune_stores(list(runs.newest_first()))
    return len(doomed)


def _prune_stores(left: list[tuple[Run, storage.Json]]) -> None:
    state = storage.state_dir()
    if len(readable(run for run, _ in left)) < len(left):  # nobody knows what a damaged one uses
        return
    used = {run.plan.overlay.tree for run, _ in left if run.plan.overlay}
    used |= {facts.get("engine", {}).get("fingerprint") for run, status in left for facts in (run.record, status)}
    for path in state.glob("engines/[!.]*.json"):  # the deep check's answers lie here too
        with suppress(LaunchError, OSError):
            used.add(storage.read_json(path).get("fingerprint", ""))
    for path in (*state.glob("overlays/*"), *state.glob("fingerprints/*")):
        if path.stem not in used and time.time() - path.stat().st_mtime > _GRACE:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
