"""`launch runs` and `incident`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from launcher import api, units
from launcher.api import monitoring
from launcher.cli.options import AnyRoot, AnySite, AsJson, Moment
from launcher.cli.output import listed, print_json, say, shortened, table
from launcher.errors import ConfigError
from launcher.oncall.events import downtime, in_words
from launcher.state.status import Shape, State
from launcher.storage import Json

_LISTED = ("run_id", "name", "state", "started_at", "ended_at", "restarts", "reason", "downtime", "door_died_at")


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
        if run_id or name or state or since:
            raise ConfigError("--prune takes only --keep and --until.")
        return print(f"Deleted {monitoring.prune(keep, until)} runs.")
    if run_id:
        whole = monitoring.whole_run(run_id)
        return print_json(whole) if as_json else print(_story(whole))
    statuses = (status.to_json() for status in api.runs(name=name, state=state, since=since, until=until, limit=limit))
    found: list[Json] = [{key: status.get(key) for key in _LISTED} for status in statuses]
    rows = map(_cells, found)
    if as_json:
        print_json(found)
    else:
        print(table(("RUN", "NAME", "STATE", "STARTED", "RESTARTS", "DOWN", "REASON"), rows) if found else "No runs.")
    return say(*(["There may be more: --limit 0 lists all."] if found and len(found) == limit else []))


def _cells(row: Json) -> tuple[object, ...]:
    started, reason = units.clock(row["started_at"]), shortened(row["reason"] or _door_death(row))
    return row["run_id"], row["name"], row["state"], started, row["restarts"], _down(row), reason


def _door_death(row: Json) -> str:
    return f"its door died {units.span(max(0, time.time() - row['door_died_at']))} ago" if row["door_died_at"] else ""


def _down(row: Json) -> str:
    if not row["downtime"]:
        return ""
    return units.span(total) if (total := row["downtime"]["total"]) >= 10 else f"{total:.1f}s"


def _story(whole: Json) -> str:
    source, engine, git = whole["plan"]["source"], whole["engine"], whole.get("git")
    facts = {
        "run": f"{whole['run_id']} ({whole['name']})",
        "state": f"{whole['state']}: {whole['reason']}".rstrip(": "),
        "started": f"{units.clock(whole['started_at'])} by {whole['user']} on {whole['host']} ({whole['verb']})",
        "root": source["root"] + (f" at {git['commit'][:12]}{' with changes' if git['dirty'] else ''}" if git else ""),
        "layers": " ".join(layer["path"].removeprefix(source["root"] + "/") for layer in whole["layers"]),
        "engine": f"{engine['name']} {engine['version']} {engine['fingerprint'][:12]}",
        "edited": listed(engine["edited"]) + (" (--json lists them)" if len(engine["edited"]) > 3 else ""),
        "model": f"{whole['plan']['model']} {whole.get('model_revision') or ''}",
        "GPUs": ", ".join(f"{gpu['index']} {gpu['name']} (driver {whole['driver']})" for gpu in whole["gpu_details"]),
        "start-up": ", ".join(f"{phase} {seconds:.1f}s" for phase, seconds in whole.get("timings", {}).items()),
        "downtime": downtime(whole["downtime"]) if whole.get("downtime") else "",
        "KV cache": f"{whole['kv_cache_tokens']:,} tokens" if whole.get("kv_cache_tokens") else "",
        "traffic": Shape(**shape).in_words() if (shape := (whole.get("traffic") or {}).get("shape")) else "",
        "folder": whole["dir"],
    }
    events = ((units.clock(event["at"]), in_words(event)) for event in whole["events"])
    return f"{table((), (pair for pair in facts.items() if pair[1]))}\n\n{table((), events)}"


def incident(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME or RUN]", help="May be left out where only one thing runs.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.tar.gz", help="Also write an archive with the logs and evidence.")
    ] = None,
    root: AnyRoot = None,
    site: AnySite = None,
) -> None:
    """Tell the latest trouble in Markdown, for a ticket: cause, downtime, what changed, and what to try.

    Example: launch incident D-kv6-async-pack --out incident.tar.gz
    """
    monitoring.incident(name, out, lambda text: print(text, end="", flush=True), say)
