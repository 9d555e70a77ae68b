"""Waiting for a run in front of the user, and telling how it went."""

from launcher import units
from launcher.cli.output import Progress, coloured, say
from launcher.errors import Busy
from launcher.operate import custody
from launcher.records.runs import SERVING, Run
from launcher.storage import Json


def wait_until_up(run: Run, after_restarts: int = -1, is_quiet: bool = False) -> int:
    """The exit code."""
    with Progress(is_quiet) as progress:
        status = custody.wait_until_up(run, progress, after_restarts)
    name = status["name"]
    if status["state"] in SERVING:
        took = f" after {units.span(status['start_seconds'])}" if "start_seconds" in status else ""
        print(f"{name} is {coloured(status['state'])} at {status['url']}{took} (run {run.id})", flush=True)
        say(*([status["reason"]] if status["reason"] else []))
        return 0
    if status.get("waiting"):
        say(f"{name} is {status['state']}, and waits: {status['phase']}")
        return Busy.code
    return tell_end(run, status)


def tell_end(run: Run, status: Json) -> int:
    say(f"error: {status['name']} {'failed' if status['state'] == 'failed' else 'did not come up'}: {status['reason']}")
    settings = run.record.get("settings") or {}
    keys = [key for named in status.get("keys", ()) for key in (named, f"FLAG_{named}") if key in settings]
    say(*(f"  {line}" for line in filter(None, [status.get("advice")])))
    say(*(f"  {settings[key]['where']}: {key}={settings[key]['value']}" for key in keys))
    if status.get("advice") and status.get("keys") and not keys:
        say(f"  Try setting {status['keys'][0]}.")
    say(f"  Log: {status.get('log') or run.dir}")
    return Busy.code if status.get("code") == Busy.code else 1
