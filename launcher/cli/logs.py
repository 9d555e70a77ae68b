"""`launch logs`."""

import time
from typing import Annotated

import typer

from launcher.cli.common import AnyRoot, AnySite, Running
from launcher.cli.follower import Follower
from launcher.cli.runs import Moment
from launcher.errors import ConfigError
from launcher.operate import history, overview
from launcher.records.runs import Run

_POLL = 0.1


def logs(
    name: Running = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the run ends.")] = False,
    lines: Annotated[
        int | None,
        typer.Option(
            "--lines", "-n", min=0, help="The last lines of each log; 0 for all. Default: 200, or all --since."
        ),
    ] = None,
    process: Annotated[
        str | None, typer.Option("--process", "-p", help="engine, a service, a rank, door, hook or supervisor.")
    ] = None,
    root: AnyRoot = None,
    site: AnySite = None,
    since: Moment = None,
    replica: Annotated[int | None, typer.Option(min=0, help="Only this replica, counted from 0.")] = None,
    probes: Annotated[bool, typer.Option("--probes", help="Also the lines that our own health checks cause.")] = False,
) -> None:
    """Print the logs of a name's newest run, or of a run id.

    Example: launch logs -f --process proxy --since 10m
    """
    after = history.moment("--since", since) if since else 0
    last = (None if since else 200) if lines is None else lines or None
    chosen = _runs(name, replica)[: 1 if process == "door" else None]
    followers = {
        run: Follower(
            run, _programs(run, process), f"replica {run.read_record().replica}" * (len(chosen) > 1), after, probes
        )
        for run in chosen
    }
    while followers:
        for run, follower in list(followers.items()):
            is_last = not follow or run.read_status().has_ended
            follower.print_new(last, is_last)
            if is_last:
                del followers[run]
        last = None
        time.sleep(_POLL if followers else 0)


def _runs(name: str | None, replica: int | None) -> list[Run]:
    """A name's replicas; or the one run of an id."""
    run = overview.find(name, stopped_too=True)
    record = run.read_record()
    found = [run]
    if record.door_port and name != run.id:
        found = overview.runs_of(record.name) or found
    numbers = [run.read_record().replica for run in found]
    if replica not in (None, *numbers):
        raise ConfigError(f"{record.name} has no replica {replica}. It has: {', '.join(map(str, sorted({*numbers})))}.")
    return [run for run, number in zip(found, numbers, strict=True) if replica in (None, number)]


def _programs(run: Run, process: str | None) -> list[str]:
    record = run.read_record()
    programs = [program["name"] for program in record.plan["programs"]]
    known = [*programs, *["door"] * bool(record.door_port), "hook", "supervisor"]
    if process and process not in known:
        raise ConfigError(f"This run has no process {process!r}. It has: {', '.join(known)}.")
    return [process] if process else programs
