"""What `status`, `logs`, `runs`, `incident` and `notify` do. `status` loads this, so each imports what it needs."""

import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.config.secrets import NOTIFY
from launcher.errors import ConfigError, Say
from launcher.host.processes import user_name
from launcher.operate import overview, sources, status
from launcher.state import runs
from launcher.state.runs import Run
from launcher.storage import Json

if TYPE_CHECKING:
    from launcher.oncall.hosts import Answer

_POLL = 0.1


def _runs(name: str | None, replica: int | None) -> list[Run]:
    """Return a name's replicas; or the one run of an id."""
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
    known = [*programs, *(["door"] if record.door_port else []), "hook", "supervisor"]
    if process and process not in known:
        raise ConfigError(f"This run has no process {process!r}. It has: {', '.join(known)}.")
    return [process] if process else programs


def logs(
    name: str | None,
    process: str | None,
    replica: int | None,
    last: int | None,
    since: str | None,
    probes: bool,
    follow: bool,
) -> Iterator[Iterable[str]]:
    """Yield the lines in batches. With `follow`, they go on until the runs have ended."""
    from launcher.oncall.log_following import Follower

    after = overview.moment("--since", since) if since else 0
    chosen = _runs(name, replica)[: 1 if process == "door" else None]
    followers = {}
    for run in chosen:
        label = f"replica {run.read_record().replica}" if len(chosen) > 1 else ""
        followers[run] = Follower(run, _programs(run, process), label, after, probes)
    while followers:
        for run, follower in list(followers.items()):
            is_last = not follow or run.read_status().has_ended
            yield follower.new_lines(last, is_last)
            if is_last:
                del followers[run]
        last = None
        time.sleep(_POLL if followers else 0)


def log_reader(run: Run) -> Callable[[bool], Iterable[str]]:
    """Each call of the result gives the run's new lines. Its argument says whether it is the last."""
    from launcher.oncall.log_following import Follower

    return partial(Follower(run, [program.name for program in run.plan.programs]).new_lines, None)


def status_here(name: str | None) -> tuple[list[Json], list[str]]:
    """Return this host's rows, and notes on what else on-call should know."""
    rows, notes = status.gather(name)
    return [row.to_json() for row in rows], notes


def status_of_hosts(hosts: str, name: str | None) -> "list[Answer]":
    from launcher.oncall.hosts import ask_all, parse_hosts

    return ask_all(parse_hosts(hosts), name)


def scrape_targets(name: str | None, say: Say) -> list[Json]:
    from launcher.oncall import metrics

    rows, notes = status_here(name)
    for note in notes if name and not rows else ():
        say(note)
    return metrics.scrape_targets(rows)


def whole_run(text: str) -> Json:
    """Return all that is stored of a run, with its status as it is now."""
    run = runs.find(text)
    return run.whole() | overview.live_status_of(run).to_json()


def prune(keep: int, until: str | None) -> int:
    """Return how many runs were deleted."""
    from launcher.state import history

    age = time.time() - overview.moment("--until", until) if until else 0
    return history.prune(keep, older_than=max(0, age))


def incident(name: str | None, out: Path | None, show: Say, say: Say) -> None:
    """`show` gets the account before the archive is written, which may fail."""
    from launcher.oncall import account, bundle
    from launcher.oncall.incident import gather

    if out and not out.name.endswith((".tar.gz", ".tgz")):
        raise ConfigError(f"--out {out}: the archive's name ends in .tar.gz. For the text alone, use > {out}.")
    if out and not out.parent.is_dir():
        raise ConfigError(f"--out {out}: there is no folder {out.parent}.")
    show(account.write(found := gather(name)))
    if out:
        bundle.write(found, out)
        say(f"Wrote {out}. {account.PRIVACY}")


def test_pages(
    name: str, sets: list[str] | None, site: str | None, root: Path | None, alias: str, say: Say
) -> Iterator[tuple[str, str]]:
    """Send a test to each URL, and yield it with what went wrong. A running name keeps its own root and site."""
    from launcher.notify import messages, store
    from launcher.notify.alarms import Kind
    from launcher.notify.targets import Delivery, parse
    from launcher.plan import recovery

    running = next((row for row in status.gather(alias or name)[0] if row.state != "stopped"), None)
    is_its_own = not sets  # Other URLs say nothing of the run's.
    if running and is_its_own:
        source = sources.relocated(recovery.source_of(Run(running.run_id).setup), root, site)
    else:
        source = sources.source(name, root, site, sets, alias=alias)
    composition = sources.for_reading(source)
    called = running.name if running else alias or composition.plan.name
    if not (urls := composition.variables.secret_values.get(NOTIFY, "").strip()):
        example = "slack://TOKEN_A/TOKEN_B/TOKEN_C"
        raise ConfigError(f"{name} does not set {NOTIFY}. Give it Apprise URLs, such as {example}.")
    cause = f"A test by {user_name()}. Nothing is wrong."
    message = messages.write(Kind.TEST, called, cause, "launch status", (messages.new_key(),))
    if is_its_own:
        store.forget_failures(called)
    for target in parse(urls):
        problem = Delivery(target, message).attempt()
        if running and is_its_own:
            store.note_delivery(called, target.number, problem)
        yield str(target), problem
    if running and running.changed_files:
        say(f"note: these are the files' URLs. {called} keeps those it started with until `launch restart --reload`.")
