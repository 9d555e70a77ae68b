"""One launch from start to end: interruptions, waiting, and bringing back what a failed newcomer displaced."""

import dataclasses
import os
import signal
from contextlib import suppress
from pathlib import Path

from launcher.cli import outcome
from launcher.cli.common import where_from
from launcher.cli.foreground import attend
from launcher.cli.output import say
from launcher.config import names
from launcher.errors import LaunchError
from launcher.operate import custody, displacement, intent, start, verbs
from launcher.operate.request import Request
from launcher.plan import recovery
from launcher.plan.compose import compose
from launcher.records.runs import Run


def launch(request: Request, replace: bool, anywhere: bool, foreground: bool = False, no_wait: bool = False) -> int:
    with intent.lock():
        kept = _keepsakes(request) if replace else {}
        interruption = Interruption(foreground)
        started = start.begin(request.with_facts(foreground=foreground), replace, anywhere)
        displacement.reserve(started.displaced)
    run = started.run
    say(*started.findings)
    if not started.is_new:
        print(f"{request.plan.name} is already running, unchanged.", flush=True)
        say(*(f"note: {note}" for note in verbs.engine_drift(run)))
        foreground = foreground and "NOTIFY_SOCKET" in os.environ  # systemd needs a process to watch
    interruption.stops(run if started.is_new or foreground else None)
    if no_wait:
        print(f"{request.plan.name} is starting at {run.placement.url} (run {run.id})", flush=True)
        if not started.displaced or not _detach():
            return 0
        displacement.reserve(started.displaced)
    code = attend(run, when_up=displacement.release_reservations) if foreground else outcome.wait_until_up(run)
    status = run.status() if code else {}
    is_ours_to_undo = status.get("state") == "failed" or interruption.happened
    if started.displaced and code and is_ours_to_undo and not status.get("ready_at"):
        interruption.stops(None)
        code = _bring_back(run, kept)
    displacement.release_reservations()
    return 130 if interruption.happened and not foreground else code


def _keepsakes(request: Request) -> dict[str, Request]:
    kept: dict[str, Request] = {}
    for old in displacement.in_the_way(request.plan):
        try:
            kept |= verbs.keepsakes([old], "rollback")
        except LaunchError as error:
            say(f"warning: {old.record['name']} could not come back if this start fails: {error}")
    return kept


def reload(run: Run, root: Path | None, site: str | None, now: bool, no_wait: bool) -> int:
    """The run's own name, root, site and --set, with the files as they are today."""
    source = recovery.source_of(run.plan)
    if root or site:
        folder = names.find_root(root) if root else Path(source.root)
        source = dataclasses.replace(source, root=str(folder), site=names.find_site(folder, site))
    composition = compose(source, run.plan.name)
    say(f"{run.plan.name}: {where_from(composition)}")
    request = Request.of(composition, "reload")
    say(*request.findings)
    return launch(request.with_facts(drains=not now), replace=True, anywhere=True, no_wait=no_wait)


def _bring_back(run: Run, kept: dict[str, Request]) -> int:
    with intent.lock():
        is_still_ours = (wish := intent.of(run.record["name"])) and wish.run_id == run.id
        targets = verbs.rollback_targets(run) if is_still_ours else []
        say(*(f"Bringing back {old.record['name']} (the Plan of run {old.id})." for old in targets))
        restored = verbs.rollback(run, targets, kept) if targets else []
    for old in restored:
        outcome.wait_until_up(old)
    return 1


def _detach() -> bool:
    """Whether this is the copy that stays behind, unseen, to roll back if the start fails."""
    if os.fork():
        return False
    os.setsid()
    for descriptor in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    return True


class Interruption:
    """Ctrl-C or SIGTERM stops the run that this command started. A second one skips the drain."""

    def __init__(self, foreground: bool) -> None:
        self.happened = False
        self._run: Run | None = None
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._handle)
        # A dropped ssh session leaves a detached run alone, and must not cost it its rollback.
        signal.signal(signal.SIGHUP, self._handle if foreground else lambda *_: None)

    def stops(self, run: Run | None) -> None:
        self._run = run
        if run is None:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        elif self.happened:
            self._stop(now=True)

    def _handle(self, *_: object) -> None:
        is_second, self.happened = self.happened, True
        self._stop(now=is_second)

    def _stop(self, now: bool) -> None:
        if run := self._run:
            # Without the lock, which the interrupted code may hold.
            if (wish := intent.of(run.record["name"])) and wish.run_id == run.id:
                wish.withdraw()
            with suppress(LaunchError):
                custody.tell(run, "stop", now, "interrupted")
