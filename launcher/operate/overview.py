"""What is live or should be, as `status` tells it. It changes nothing, and imports little."""

from launcher.errors import ConfigError, NotRunning, did_you_mean
from launcher.operate import intent
from launcher.records import holds, runs
from launcher.records.runs import ENDED, Run, identity
from launcher.storage import Json
from launcher.supervise import control

_PUBLIC = ("name", "run_id", "state", "reason", "url", "restarts", "phase", "started_at", "ready_at", "health")


def current() -> list[Run]:
    """Oldest first."""
    wanted = (entry.run for entry in intent.every() if entry.wanted)
    return sorted({*runs.unfinished(), *wanted}, key=lambda run: run.id)


def find(name: str | None, stopped_too: bool = False) -> Run:
    """The newest run of a name. The name may be left out where only one thing runs."""
    by_name = {run.status()["name"]: run for run in current()}
    known = {entry.name: entry.run for entry in intent.every()} | by_name
    if name:
        if name in known or (name := _short(name)) in known:
            return known[name]
        if Run(name).exists:
            return Run(name)
        raise NotRunning(f"{name} is not running.{did_you_mean(name, known)}")
    live = {name: run for name, run in by_name.items() if run.status()["state"] not in ENDED} or by_name
    if len(live) > 1:
        raise ConfigError(f"Name one of: {', '.join(live)}.")
    if not live and not (stopped_too and known):
        raise NotRunning("Nothing is running.")
    return max((live or known).values(), key=lambda run: run.id)


def _short(name: str) -> str:
    return name.rpartition("/")[2].removesuffix(".env")[:200]


def live_status(run: Run) -> Json:
    """From the supervisor where it answers. Otherwise the file, corrected by which processes are there."""
    status = run.status()
    supervisor = identity(status.get("supervisor"))
    if status["state"] in ENDED:
        return status | {"supervisor": None}
    if supervisor and supervisor.alive and not supervisor.frozen and (answer := control.ask(run, "status", 3)):
        return answer
    if (status := run.status())["state"] in ENDED:
        return status | {"supervisor": None}
    if not supervisor and (starter := identity(status.get("starter"))) and starter.alive:
        return status
    members = [(entry, identity(entry.get("identity"))) for entry in status["processes"]]
    now = [
        entry if entry.get("node") or (found and found.alive) else entry | {"pid": None, "state": "stopped"}
        for entry, found in members
    ]
    is_there = bool(supervisor and supervisor.alive)
    has_engine = any(entry["name"] == "engine" and entry["pid"] for entry in now)
    reason = (
        f"its supervisor {'does not answer' if is_there else 'is gone'}{'' if has_engine else ', and no engine runs'}"
    )
    state = "failed" if not has_engine else "degraded" if status["state"] == "ready" else status["state"]
    changes = {"state": state, "processes": now, "reason": f"{reason}: run `launch ensure {status['name']}`"}
    return status | changes | ({} if is_there else {"supervisor": None})


def describe(run: Run) -> Json:
    status = live_status(run)
    hold = holds.covering(status["name"])
    shown = ("name", "pid", "state", "node", "gpus")
    return {key: status.get(key) for key in _PUBLIC} | {
        "gpus": status.get("gpus", []),
        "supervisor_pid": (status.get("supervisor") or {}).get("pid"),
        "processes": [{key: entry[key] for key in shown if key in entry} for entry in status["processes"]],
        "hold": hold and {"user": hold.user, "reason": hold.reason, "since": hold.since, "until": hold.until},
    }
