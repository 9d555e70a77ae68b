"""`launch runs`."""

import time
from typing import Annotated

import typer

from launcher import units
from launcher.cli.common import AnyRoot, AnySite, AsJson
from launcher.cli.output import listed, print_json, say, shortened, table
from launcher.errors import ConfigError
from launcher.oncall.events import downtime, in_words
from launcher.operate import history
from launcher.operate.overview import live_status
from launcher.records import runs
from launcher.records.runs import Run
from launcher.records.status import State
from launcher.storage import Json

_LISTED = ("run_id", "name", "state", "started_at", "ended_at", "restarts", "reason", "downtime", "door_died_at")
Moment = Annotated[str | None, typer.Option(help="A date or time (2026-12-24, 2026-12-24T18:00), or an age (12h, 7d).")]


def runs_command(
    run_id: Annotated[str | None, typer.Argument(metavar="[RUN]", help="An id, or a name for its newest run.")] = None,
    name: Annotated[str | None, typer.Option(help="Only runs of this name.")] = None,
    state: Annotated[State | None, typer.Option(help="Only runs in this state.")] = None,
    since: Moment = None,
    until: Moment = None,
    limit: Annotated[int, typer.Option("--limit", "-n", min=0, help="How many to list; 0 for all.")] = 50,
    prune: Annotated[
        bool, typer.Option("--prune", help="Delete all runs but the live and the last good ones.")
    ] = False,
    keep: Annotated[int, typer.Option(min=0, help="With --prune: also keep this many of the newest.")] = 0,
    as_json: AsJson = False,
    root: AnyRoot = None,
    site: AnySite = None,
) -> None:
    """List runs, the live and then the newest first, or tell one run's story.

    Example: launch runs --state failed --since 7d
    """
    if prune:
        from launcher.operate.prune import prune as delete

        if run_id or name or state or since:
            raise ConfigError("--prune takes only --keep and --until.")
        age = time.time() - history.moment("--until", until) if until else 0
        return print(f"Deleted {delete(keep, older_than=max(0, age))} runs.")
    if run_id:
        run = runs.find(run_id)
        whole = run.whole() | live_status(run)
        return print_json(whole) if as_json else print(_story(run, whole))
    statuses = (status.to_json() for status in history.listed(name, state, since, until, limit))
    found: list[Json] = [{key: status.get(key) for key in _LISTED} for status in statuses]
    rows = (
        (
            r["run_id"],
            r["name"],
            r["state"],
            units.clock(r["started_at"]),
            r["restarts"],
            _down(r),
            shortened(r["reason"] or _door_death(r)),
        )
        for r in found
    )
    if as_json:
        print_json(found)
    else:
        print(table(("RUN", "NAME", "STATE", "STARTED", "RESTARTS", "DOWN", "REASON"), rows) if found else "No runs.")
    return say(*(["There may be more: --limit 0 lists all."] if found and len(found) == limit else []))


def _door_death(row: Json) -> str:
    return f"its door died {units.span(max(0, time.time() - row['door_died_at']))} ago" if row["door_died_at"] else ""


def _down(row: Json) -> str:
    if not row["downtime"]:
        return ""
    return units.span(total) if (total := row["downtime"]["total"]) >= 10 else f"{total:.1f}s"


def _story(run: Run, whole: Json) -> str:
    source, engine, git = whole["plan"]["source"], whole["engine"], whole.get("git")
    facts = {
        "run": f"{run.id} ({whole['name']})",
        "state": f"{whole['state']}: {whole['reason']}".rstrip(": "),
        "started": f"{units.clock(whole['started_at'])} by {whole['user']} on {whole['host']} ({whole['verb']})",
        "root": source["root"] + (f" at {git['commit'][:12]}{' with changes' * git['dirty']}" if git else ""),
        "layers": " ".join(layer["path"].removeprefix(source["root"] + "/") for layer in whole["layers"]),
        "engine": f"{engine['name']} {engine['version']} {engine['fingerprint'][:12]}",
        "edited": listed(engine["edited"]) + " (--json lists them)" * (len(engine["edited"]) > 3),
        "model": f"{whole['plan']['model']} {whole.get('model_revision') or ''}",
        "GPUs": ", ".join(f"{gpu['index']} {gpu['name']} (driver {whole['driver']})" for gpu in whole["gpu_details"]),
        "start-up": ", ".join(f"{phase} {seconds:.1f}s" for phase, seconds in whole.get("timings", {}).items()),
        "downtime": downtime(whole["downtime"]) if whole.get("downtime") else "",
        "KV cache": f"{whole['kv_cache_tokens']:,} tokens" if whole.get("kv_cache_tokens") else "",
        "folder": whole["dir"],
    }
    events = ((units.clock(event["at"]), in_words(event)) for event in whole["events"])
    return f"{table((), (pair for pair in facts.items() if pair[1]))}\n\n{table((), events)}"
