"""What each arm ran on. It is kept with the sweep, since the runs' own records are pruned."""

from contextlib import suppress

from launcher import storage
from launcher.errors import LaunchError
from launcher.records import diff
from launcher.records.diff import Facts
from launcher.records.runs import Run
from launcher.sweep.store import Sweep

_SECTIONS = ("packages", "overlay files", "image", "machine", "settings")


def of_run(run: Run) -> Facts:
    record, status, everything = run.read_record(), run.read_status(), diff.run_facts(run.whole())
    engine, git = status.engine or record.engine, record.git or {}
    return {
        "engine": {
            "version": f"{run.plan.kind.title} {engine.get('version') or '(version unknown)'}",
            "files": engine.get("fingerprint", "")[:12] or None,
        },
        "model": {"name": run.plan.model, "revision": status.model_revision},
        **{section: everything.get(section, {}) for section in _SECTIONS},
        "caller's environment": run.plan.tuning,
        "configs": {"commit": git["commit"][:12] + " with edits" * git["dirty"]} if git else {},
    }


def keep(sweep: Sweep, arm: str, run: Run) -> None:
    if arm not in (kept := _kept(sweep)):
        storage.write_json(sweep.dir / "setups.json", {"arms": kept | {arm: of_run(run)}})


def read(sweep: Sweep) -> dict[str, Facts]:
    """By arm. For a sweep that kept none, from those of its runs that are still there."""
    setups = _kept(sweep)
    for arm, run_id in {cell["arm"]: cell["run_id"] for cell in sweep.cells() if cell["ran"]}.items():
        if arm not in setups:
            with suppress(OSError, LaunchError):
                setups[arm] = of_run(Run(run_id))
    return setups


def _kept(sweep: Sweep) -> dict[str, Facts]:
    path = sweep.dir / "setups.json"
    return storage.read_json(path)["arms"] if path.exists() else {}
