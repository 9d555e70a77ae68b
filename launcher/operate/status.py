"""This host's rows of `status`. It changes nothing and imports little, since `status` has to answer at once."""

import time
from contextlib import suppress
from dataclasses import replace

from launcher.door import control, protocol
from launcher.errors import LaunchError, NotRunning
from launcher.host import leases
from launcher.notify import store
from launcher.operate import overview
from launcher.state import holds, intent, provenance, rows
from launcher.state.rows import RunInfo
from launcher.state.runs import Run
from launcher.state.status import State
from launcher.storage import Json
from launcher.verify.probation import Tally


def gather(name: str | None) -> tuple[list[RunInfo], list[str]]:
    """Return the rows, and notes on what else on-call should know."""
    found, notes = list[RunInfo](), []
    try:
        runs = [overview.find(name)] if name else overview.current()
        failures = store.failures()
        found = [row_of(run, failures) for run in runs]
        notes += [f"hold: {hold}" for hold in holds.stored() if hold.stands and (not name or hold.name in (name, ""))]
        named = {row.name for row in found}
        notes += [f"warning: {why}" for other, why in intent.damage().items() if not name and other not in named]
        undelivered = {other: why for other, why in failures.items() if other not in named}
        notes += [f"warning: {other}: {why}" for other, why in undelivered.items() if name in (None, other)]
    except NotRunning as absence:
        notes.append(str(absence))
    except PermissionError as error:
        notes.append(f"{error.filename} is private to another user. Become that user to see its runs.")
    ours = {group for row in found for group in _lease_groups(row)}
    for lease in leases.live():
        held = [f"port {port}" for port in lease.ports]
        if lease.gpus:
            held.append(f"{len(lease.gpus)} GPU(s)")
        if held and lease.group not in ours and name in (None, lease.name):
            notes.append(f"lease: {lease} holds {', '.join(held)}")
    return found, notes + [f"warning: the lease {path} cannot be read." for path in leases.damaged() if not name]


def _lease_groups(row: RunInfo) -> list[str]:
    groups = [row.run_id, *(replica["run_id"] for replica in row.replicas)]
    if row.door:
        groups.append(protocol.lease_id(Run(row.run_id).read_record().door_port))
    return groups


def row_of(run: Run, failures: dict[str, str]) -> RunInfo:
    """`failures` says, by name, why pages were not delivered. One reading of them serves all rows."""
    row = RunInfo.of(overview.live_status_of(run))
    if port := overview.door_port_of(run):
        row = _behind_the_door(run, port, row.name)
    hold = holds.covering(row.name)
    row = replace(
        row,
        warnings=row.warnings | _warnings(run, row.name, failures.get(row.name)),
        hold={key: getattr(hold, key) for key in ("user", "reason", "since", "until")} if hold else None,
        serving=rows.is_serving(row.to_json()),
    )
    with suppress(OSError, LaunchError, KeyError):  # A damaged record has a warning of its own.
        record, stored = Run(row.run_id).record, intent.of(row.name)
        row = replace(row, changed_files=tuple(provenance.changed_layers(record) if record.get("layers") else ()))
        plan = (stored and stored.setup) or record.get("setup") or record["plan"]
        row = replace(row, overrides=tuple(plan["source"]["sets"]), probation=_probation(stored))
    return row


def _probation(stored: intent.Intent | None) -> Json | None:
    if not (stored and stored.probation and stored.probation.is_running(time.time())):
        return None
    tally = Tally.total(Tally.of(overview.live_status_of(Run(run_id))) for run_id in stored.runs if run_id)
    return {"until": stored.probation.until, "requests": tally.requests, "errors": tally.errors}


def _warnings(run: Run, name: str, undelivered: str | None) -> dict[str, str]:
    """Return those that no supervisor can know of."""
    found = {}
    try:
        run.read_record()
        stored = intent.read(name)
        if stored and stored.wanted and not any(stored.runs) and not holds.covering(name):
            found["intent"] = f"It should run, and has not been started: run `launch ensure {name}`."
    except (LaunchError, FileNotFoundError) as damage:
        found["damage"] = intent.damage().get(name) or f"{damage} `launch stop {name}` still works."
    if undelivered:
        found["notify"] = f"{undelivered}. To test them: launch notify {name}"
    return found


def _behind_the_door(run: Run, port: int, name: str) -> RunInfo:
    """Sum up a name's replicas in one row."""
    stored, view = intent.of(name), control.view(port)
    members = [member for member in overview.runs_of(name) if overview.door_port_of(member) == port] or [run]
    numbered = [(member.read_record().replica, RunInfo.of(overview.live_status_of(member))) for member in members]
    replicas = [row for _, row in numbered]
    ready = [row for row in replicas if row.state is State.READY]
    serving = ready or [row for row in replicas if row.state is State.DEGRADED]
    wanted = len(stored.runs) if stored and stored.wanted else len(serving)
    summary = (serving or replicas)[0]
    if serving and len(ready) < wanted and wanted > 1:
        troubles = (f"replica {number} is {row.state}: {row.reason}" for number, row in numbered if row not in ready)
        reason = "; ".join([f"{len(ready)} of {wanted} replicas are ready", *(text.rstrip(": ") for text in troubles)])
        summary = replace(summary, state=State.DEGRADED, reason=reason)
    if serving and not view:
        summary = replace(summary, state=State.DEGRADED, reason=f"its door is down: run `launch ensure {name}`")
    return replace(
        summary,
        phase=next(filter(None, (row.phase for row in replicas)), ""),
        url=run.read_record().door_url,
        gpus=tuple(sorted({index for row in replicas for index in row.gpus})),
        restarts=sum(row.restarts for row in replicas),
        crashes=sum(row.crashes for row in replicas),
        warnings={kind: text for row in replicas for kind, text in row.warnings.items()},
        door={"pid": view and view.pid, "waiting": view.waiting if view else 0},
        replicas=tuple(
            row.as_replica(number, view.shares.get(row.run_id) if view else None) for number, row in numbered
        ),
    )
