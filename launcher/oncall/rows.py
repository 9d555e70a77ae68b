"""This host's rows of `status`, and how to read one. A row may also come from a host with another version."""

from contextlib import suppress

from launcher.errors import LaunchError, NotRunning
from launcher.host import leases
from launcher.notify import store
from launcher.operate import intent, overview
from launcher.records import holds, provenance
from launcher.records.runs import SERVING, Run
from launcher.storage import Json


def gather(name: str | None) -> tuple[list[Json], list[str]]:
    """The runs, and what else on-call should know."""
    rows, notes = [], []
    try:
        rows = [overview.describe(run) for run in ([overview.find(name)] if name else overview.current())]
        notes += [f"hold: {hold}" for hold in holds.stored() if hold.stands and (not name or hold.name in (name, ""))]
        named = {row["name"] for row in rows}
        notes += [f"warning: {why}" for other, why in intent.damage().items() if not name and other not in named]
        undelivered = store.failures()
        rows = [_completed(row, undelivered.pop(row["name"], "")) for row in rows]
        notes += [f"warning: {other}: {why}" for other, why in undelivered.items() if name in (None, other)]
    except NotRunning as absence:
        notes.append(str(absence))
    except PermissionError as error:
        notes.append(f"{error.filename} is private to another user.")
    ours = {group for row in rows for group in _lease_groups(row)}
    for lease in leases.live():
        held = [f"port {port}" for port in lease.ports] + [f"{len(lease.gpus)} GPU(s)"] * bool(lease.gpus)
        if held and lease.group not in ours and name in (None, lease.name):
            notes.append(f"lease: {lease} holds {', '.join(held)}")
    return rows, notes + [f"warning: the lease {path} cannot be read." for path in leases.damaged() if not name]


def of_run(run: Run) -> Json:
    row = overview.describe(run)
    return _completed(row, store.failures().get(row["name"], ""))


def _lease_groups(row: Json) -> list[str]:
    groups = [entry["run_id"] for entry in (row, *replicas(row))]
    if row.get("door"):
        from launcher.door.control import lease_id

        groups.append(lease_id(Run(row["run_id"]).read_record().door_port))
    return groups


def _completed(row: Json, undelivered: str) -> Json:
    changed, overrides = [], []
    with suppress(OSError, LaunchError, KeyError):  # a damaged record has a warning of its own
        if (run := Run(row["run_id"])).read_record().layers:
            changed = provenance.changed_layers(run.record)
        stored = intent.of(row["name"])
        overrides = ((stored and stored.setup) or run.record.get("setup") or run.record["plan"])["source"]["sets"]
    warnings = dict(row.get("warnings") or {})
    if undelivered:
        warnings["notify"] = f"{undelivered}. To test them: launch notify {row['name']}"
    return row | {"serving": is_serving(row), "changed_files": changed, "overrides": overrides, "warnings": warnings}


def replicas(row: Json) -> list[Json]:
    return list(row.get("replicas") or ())


def health(row: Json) -> Json:
    """Empty unless the run is up, since the last reading stays in a status."""
    return dict(row.get("health") or {}) if row["state"] in SERVING else {}


def host_memory(row: Json) -> Json:
    return dict(row.get("host_memory") or {}) if row["state"] in SERVING else {}


def is_serving(row: Json) -> bool | None:
    """Whether tokens come back. None for a degraded run whose supervisor is gone, or too old to say."""
    if row.get("door") and not row["door"]["pid"]:
        return False
    if copies := [is_serving(replica) for replica in replicas(row)]:
        return True if any(copies) else None if None in copies else False
    found = health(row)
    if row["state"] not in SERVING or found.get("asleep"):
        return False
    return bool(found["serving"]) if "serving" in found else True if row["state"] == "ready" else None
