"""`launch runs`."""

import itertools
import time
from contextlib import suppress
from datetime import datetime
from typing import Annotated

import typer

from launcher import units
from launcher.cli import common
from launcher.cli.common import AnyRoot, AnySite, AsJson
from launcher.cli.output import listed, print_json, say, shortened, table
from launcher.errors import ConfigError, LaunchError
from launcher.oncall.events import in_words
from launcher.operate.overview import live_status
from launcher.records import runs
from launcher.records.runs import ENDED, Run
from launcher.records.status import State
from launcher.storage import Json

_LISTED = ("run_id", "name", "state", "started_at", "ended_at", "restarts", "reason")
Moment = Annotated[str | None, typer.Option(help="A date or time (2026-12-24, 2026-12-24T18:00), or an age (12h, 7d).")]


def moment(text: str) -> float:
    try:
        return datetime.fromisoformat(text).timestamp()
    except ValueError:
        return time.time() - units.seconds(text)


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
    after = common.parsed("--since", since, moment) if since else 0
    before = common.parsed("--until", until, moment) if until else float("inf")
    if prune:
        from launcher.operate.prune import prune as delete

        if run_id or name or state or since:
            raise ConfigError("--prune takes only --keep and --until.")
        return print(f"Deleted {delete(keep, older_than=max(0, time.time() - before))} runs.")
    if run_id:
        run = runs.find(run_id)
        whole = run.whole() | live_status(run)
        return print_json(whole) if as_json else print(_story(run, whole))

    def began(status: Json) -> float:
        return datetime.fromisoformat(status["started_at"]).timestamp()

    # Live runs come first, whatever the clock has done since they began.
    live = {run: status for run in reversed(runs.unfinished()) if (status := _readable(run))}
    ended = itertools.takewhile(
        lambda found: began(found[1]) >= after, (f for f in runs.newest_first() if f[0] not in live)
    )
    recent = itertools.chain(live.items(), ended)
    current = (
        status if status["state"] in ENDED else live_status(run)
        for run, status in recent
        if name in (None, status["name"])
    )
    wanted = (status for status in current if state in (None, status["state"]) and after <= began(status) <= before)
    found: list[Json] = [
        {key: status.get(key) for key in _LISTED} for status in itertools.islice(wanted, limit or None)
    ]
    rows = (
        (r["run_id"], r["name"], r["state"], units.clock(r["started_at"]), r["restarts"], shortened(r["reason"]))
        for r in found
    )
    if as_json:
        print_json(found)
    else:
        print(table(("RUN", "NAME", "STATE", "STARTED", "RESTARTS", "REASON"), rows) if found else "No runs.")
    return say(*(["There may be more: --limit 0 lists all."] if found and len(found) == limit else []))


def _readable(run: Run) -> Json | None:
    with suppress(OSError, LaunchError):
        return run.read_status().to_json()
    return None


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
        "KV cache": f"{whole['kv_cache_tokens']:,} tokens" if whole.get("kv_cache_tokens") else "",
        "folder": whole["dir"],
    }
    events = ((units.clock(event["at"]), in_words(event)) for event in whole["events"])
    return f"{table((), (pair for pair in facts.items() if pair[1]))}\n\n{table((), events)}"
