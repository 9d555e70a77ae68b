"""What is live or should be, as `status` tells it. It changes nothing, and imports little."""

from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from launcher import units
from launcher.errors import ConfigError, LaunchError, NotRunning, did_you_mean
from launcher.operate import intent
from launcher.records import holds, runs
from launcher.records.runs import Run
from launcher.records.status import State, Status
from launcher.storage import Json
from launcher.supervise import control

if TYPE_CHECKING:
    from launcher.plan.model import Plan

_OF_A_PROCESS = ("name", "pid", "state", "node", "gpus")
_OF_A_RUN = ("run_id", "state", "reason", "cause", "url", "restarts", "crashes", "health", "host_memory", "gpus")
_PUBLIC = ("name", *_OF_A_RUN, "phase", "started_at", "ready_at")
_OF_A_REPLICA = (*_OF_A_RUN, "processes", "standby", "downtime")


def name_of(run: Run) -> str:
    """From whichever of its files can be read."""
    with suppress(LaunchError, OSError):
        return run.read_status().name
    with suppress(LaunchError, OSError):
        return run.read_record().name
    return next((stored.name for stored in intent.every() if run.id in (stored.run_id, *stored.runs)), run.id)


def _door_port(run: Run) -> int:
    with suppress(LaunchError, OSError):
        return run.read_record().door_port
    return 0


def setup_of(run: Run) -> "Plan":
    """Its whole Plan, with the number of replicas that is wanted now."""
    stored = intent.of(name_of(run))
    return stored.plan if stored and stored.run_id == run.id else run.setup


def current() -> list[Run]:
    """Oldest first. One run stands for all that a name has behind a door."""
    wanted = {stored.name: stored.run for stored in intent.every() if stored.wanted}
    found = {}
    for run in sorted({*runs.unfinished(), *wanted.values()}, key=lambda run: run.id):
        name = name_of(run) if _door_port(run) else ""
        found[name or run.id] = wanted[name] if name in wanted and _door_port(wanted[name]) else run
    return list(found.values())


def runs_of(name: str) -> list[Run]:
    """Its replicas in order, and then those that are on their way out."""
    stored = intent.of(name)
    listed = [Run(run_id) for run_id in (stored.runs if stored else ()) if run_id]
    found = list(dict.fromkeys([*listed, *(run for run in runs.unfinished() if name_of(run) == name)]))
    return found or ([stored.run] if stored else [])


def find(name: str | None, stopped_too: bool = False) -> Run:
    """The current run of a name. The name may be left out where only one thing runs."""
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


def live_status(run: Run) -> Json:
    return live_status_of(run).to_json()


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
    has_engine = any(entry.name == "engine" and entry.pid for entry in now)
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


def describe(run: Run) -> Json:
    """A row of `status`."""
    row = _row(run)
    name, warnings = row["name"], row["warnings"]
    if port := _door_port(run):
        row |= _behind_the_door(run, port, name)
        warnings = row["warnings"]
    try:
        run.read_record()
        stored = intent.read(name)
        if stored and stored.wanted and not any(stored.runs) and not holds.covering(name):
            warnings["intent"] = f"It should run, and has not been started: run `launch ensure {name}`."
    except (LaunchError, FileNotFoundError) as damage:
        warnings["damage"] = intent.damage().get(name) or f"{damage} `launch stop {name}` still works."
    hold = holds.covering(name)
    return row | {"hold": hold and {"user": hold.user, "reason": hold.reason, "since": hold.since, "until": hold.until}}


def _row(run: Run) -> Json:
    status = live_status_of(run)
    fields = status.to_json()
    return {key: fields.get(key) for key in _PUBLIC} | {
        "supervisor_pid": status.supervisor and status.supervisor.pid,
        "processes": [{key: entry[key] for key in _OF_A_PROCESS if key in entry} for entry in fields["processes"]],
        "warnings": dict(status.warnings),
        "standby": status.standby and {key: fields["standby"][key] for key in ("kind", "state", "memory")},
        "downtime": fields.get("downtime"),
    }


def _behind_the_door(run: Run, port: int, name: str) -> Json:
    from launcher.door import control as door

    stored, view = intent.of(name), door.view(port)
    members = [member for member in runs_of(name) if _door_port(member) == port] or [run]
    rows: list[Json] = [_row(member) | {"replica": member.read_record().replica} for member in members]
    ready = [row for row in rows if row["state"] == State.READY]
    serving = ready or [row for row in rows if row["state"] == State.DEGRADED]
    wanted = len(stored.runs) if stored and stored.wanted else len(serving)
    summary = dict((serving or rows)[0])
    del summary["replica"]
    summary["phase"] = next(filter(None, (row["phase"] for row in rows)), "")
    if serving and len(ready) < wanted and wanted > 1:
        troubles = (f"replica {row['replica']} is {row['state']}: {row['reason']}" for row in rows if row not in ready)
        reason = "; ".join([f"{len(ready)} of {wanted} replicas are ready", *(text.rstrip(": ") for text in troubles)])
        summary |= {"state": State.DEGRADED, "reason": reason}
    if serving and not view:
        summary |= {"state": State.DEGRADED, "reason": f"its door is down: run `launch ensure {name}`"}
    return summary | {
        "url": run.read_record().door_url,
        "gpus": sorted({index for row in rows for index in row["gpus"]}),
        "restarts": sum(row["restarts"] for row in rows),
        "crashes": sum(row["crashes"] for row in rows),
        "warnings": {kind: text for row in rows for kind, text in row["warnings"].items()},
        "door": {"pid": view and view.pid, "waiting": view.waiting if view else 0},
        "replicas": [{key: row[key] for key in (*_OF_A_REPLICA, "replica")} for row in rows],
    }
