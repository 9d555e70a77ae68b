"""The launcher for programs. Keywords are the commands' options, and errors are LaunchErrors with the exit `code`.

Nothing here prints, handles signals or forks. `say` hears the notes that a command prints, and `progress` the Status
of a run that is waited for. The names in `__all__` are promised to stay. The modules beside this one do the work of
the other commands, and may change. Each function imports what it needs, since imports are most of a command's time.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher import units
from launcher.config.secrets import NOTIFY
from launcher.errors import Busy, ConfigError, Finding, LaunchError, NotRunning, Say, ignore
from launcher.notify import store
from launcher.operate import overview, sources
from launcher.operate.status import row_of
from launcher.state import intent
from launcher.state.holds import Hold
from launcher.state.rows import RunInfo
from launcher.state.status import State, Status

if TYPE_CHECKING:
    from launcher.config.names import Source
    from launcher.lifecycle.request import Request
    from launcher.operate.displacement import Options
    from launcher.operate.reconcile import Reconciler
    from launcher.plan.model import Plan
    from launcher.sweep.report.model import Report
    from launcher.tune.outcome import Tuned
    from launcher.verify.outcome import Verified

__all__ = [
    "Busy", "Checked", "ConfigError", "LaunchError", "NotRunning", "Released", "RunInfo", "State", "check", "ensure",
    "hold", "release", "replay", "report", "restart", "rollback", "runs", "serving", "show", "status", "stop", "sweep",
    "tune", "up", "verify",
]  # fmt: skip

Sets = Mapping[str, Any] | Sequence[str] | None
Root = Path | str | None
Progress = Callable[[Status], None]


@dataclass(frozen=True)
class Checked:
    name: str
    ok: bool
    findings: tuple[Finding, ...]


@dataclass(frozen=True)
class Released:
    ended: tuple[Hold, ...]
    standing: tuple[Hold, ...]  # These holds still cover the name.


def source_of(
    name: str, set: Sets, gpus: str | None, site: str | None, root: Root, alias: str = "", replicas: int | None = None
) -> "Source":
    """Turn a command's options into the files that they stand for."""
    return sources.source(name, Path(root) if root else None, site, _assignments(set, replicas), gpus, alias)


def _assignments(set: Sets, replicas: int | None = None) -> list[str]:
    def text(value: Any) -> str:
        return "" if value is None else json.dumps(value) if isinstance(value, (bool, dict, list)) else str(value)

    given = [f"{key}={text(value)}" for key, value in set.items()] if isinstance(set, Mapping) else list(set or ())
    return sources.with_replicas(given, replicas)


def _reconciler(say: Say, progress: Progress, is_unattended: bool = False) -> "Reconciler":
    from launcher.operate.reconcile import Reconciler

    return Reconciler(say, progress, is_unattended)


def _info(name: str, is_new: bool = False) -> RunInfo:
    return replace(row_of(overview.find(name), store.failures()), is_new=is_new)


def _request(source: "Source", name: str, verb: str, say: Say) -> "Request":
    from launcher.lifecycle.request import Request

    composition = sources.composed(source, name)
    say(f"{composition.plan.name}: {sources.where_from(composition)}")
    if NOTIFY in composition.variables.secret_values:
        from launcher.preflight.setups import of_settings

        of_settings(composition).raise_errors()
    return Request.of(composition, verb)


def _launch(
    reconciler: "Reconciler", request: "Request", options: "Options", wait: bool, foreground: bool = False
) -> RunInfo:
    from launcher.operate import losses
    from launcher.operate import up as starting
    from launcher.operate.restart import engine_drift

    if foreground and not wait:
        raise ConfigError("--foreground and --no-wait exclude each other.")
    for finding in request.findings:
        reconciler.say(str(finding))
    with losses.told(reconciler.say):
        if foreground:
            from launcher.operate.owner import Owner

            owner = Owner(reconciler, request.plan.name, is_unit="NOTIFY_SOCKET" in request.environ)
            operation = owner.run(request, options)
        else:
            operation = starting.up(reconciler, request, options, wait)
    if not operation.is_new:
        for note in engine_drift(operation.intent.run):
            reconciler.say(f"note: {note}")
    return _info(request.plan.name, operation.is_new)


def show(name: str, *, set: Sets = None, gpus: str | None = None, site: str | None = None, root: Root = None) -> "Plan":
    """Return the Plan that a name stands for. It needs no engine, and contacts nothing."""
    return sources.for_reading(source_of(name, set, gpus, site, root)).plan


def check(
    name: str, *, deep: bool = False, set: Sets = None, gpus: str | None = None, site: str | None = None,
    root: Root = None, replicas: int | None = None,
) -> Checked:  # fmt: skip
    """Return everything that is wrong with a set-up. Mistakes are findings, and are not raised."""
    from launcher.preflight import setups

    findings = setups.check(lambda: sources.composed(source_of(name, set, gpus, site, root, replicas=replicas)), deep)
    return Checked(name, not findings.failed, tuple(findings))


def up(
    setup: str, /, *, name: str = "", set: Sets = None, gpus: str | None = None, replicas: int | None = None,
    site: str | None = None, root: Root = None, replace: bool = False, no_deep: bool = False, no_wait: bool = False,
    foreground: bool = False, no_verify: bool = False, say: Say = ignore, progress: Progress = ignore,
) -> RunInfo:  # fmt: skip
    """Start a set-up, and return once it has passed its checks. A KeyboardInterrupt undoes the start."""
    from launcher.operate.displacement import Options

    request = _request(source_of(setup, set, gpus, site, root, name, replicas), name, "up", say)
    options = Options(displace=replace, anywhere=bool(root or site), deep=not no_deep, verify=not no_verify)
    return _launch(_reconciler(say, progress), request, options, not no_wait, foreground)


@contextmanager
def serving(setup: str, /, **options: Any) -> Iterator[RunInfo]:
    """Call `up`, and a `stop` on the way out. A set-up that was running already is left running."""
    run = up(setup, **options)
    try:
        yield run
    finally:
        if run.is_new:
            with suppress(NotRunning):
                stop(run.name)


def replay(
    run: str, *, name: str = "", strict: bool = False, replace: bool = False, no_deep: bool = False,
    no_wait: bool = False, foreground: bool = False, no_verify: bool = False, say: Say = ignore,
    progress: Progress = ignore,
) -> RunInfo:  # fmt: skip
    """Start a recorded Plan again, and say what differs now."""
    from launcher.operate.displacement import Options
    from launcher.operate.replay import prepared

    request = prepared(run, name, strict, say)
    options = Options(displace=replace, anywhere=True, deep=not no_deep, verify=not no_verify)
    return _launch(_reconciler(say, progress), request, options, not no_wait, foreground)


def stop(
    *names: str, all: bool = False, now: bool = False, abandon: bool = False, say: Say = ignore,
    progress: Progress = ignore,
) -> tuple[str, ...]:  # fmt: skip
    """Drain and stop. Returns the names, once no process of theirs is left."""
    from launcher.operate import losses
    from launcher.operate import stop as stopping

    if all and names:
        raise ConfigError("Give a name or --all, not both.")
    chosen = stopping.everything() if all else stopping.resolve(names)
    with losses.told(say):
        return tuple(stopping.stop(_reconciler(say, progress), chosen, now, abandon))


def restart(
    name: str | None = None, *, reload: bool = False, now: bool = False, no_deep: bool = False, no_wait: bool = False,
    follow: bool = False, site: str | None = None, root: Root = None, no_verify: bool = False, say: Say = ignore,
    progress: Progress = ignore,
) -> RunInfo:  # fmt: skip
    """Restart with the running Plan and environment, or with `reload` from the files as they are today."""
    from launcher.operate import losses
    from launcher.operate import restart as restarting
    from launcher.operate.displacement import Options
    from launcher.operate.observe import observe

    if follow and name and (successor := observe().successor_intent(name)):
        name = successor.name
    run, reconciler = overview.find(name, stopped_too=len(intent.names()) == 1), _reconciler(say, progress)
    if reload:
        source = restarting.source_to_reload(run, Path(root) if root else None, site)
        options = Options(displace=True, anywhere=True, deep=not no_deep, now=now, anew=True, verify=not no_verify)
        request = _request(source, run.plan.name, "reload", say)
        for text in request.plan.source.sets:
            say(f"note: --set {text} is kept. To drop it: launch {source.name} --replace")
        return _launch(reconciler, request, options, not no_wait)
    for note in (*restarting.file_drift(run), *restarting.engine_drift(run)):
        say(f"note: {note}")
    with losses.told(say):
        restarting.restart(reconciler, run, now, not no_wait, not no_verify)
    return _info(run.plan.name, is_new=True)


def rollback(
    name: str | None = None, *, no_deep: bool = False, no_wait: bool = False, say: Say = ignore,
    progress: Progress = ignore,
) -> tuple[RunInfo, ...]:  # fmt: skip
    """Put back what a run displaced, or else the last other good Plan under its name or port."""
    from launcher.operate import losses
    from launcher.operate.rollback import rollback as roll_back

    run = overview.find(name, stopped_too=True)
    with losses.told(say):
        restored = roll_back(_reconciler(say, progress), run, not no_wait, not no_deep)
    return tuple(_info(back, True) for back in restored)


def verify(name: str | None = None) -> "tuple[Verified, ...]":
    """Run the checks on each live replica of a name. A loss is not raised: see `ok`."""
    from launcher.operate import verification

    return tuple(verification.verify(name))


def ensure(
    setup: str | None = None, /, *, name: str = "", set: Sets = None, gpus: str | None = None,
    replicas: int | None = None, site: str | None = None, root: Root = None, say: Say = ignore,
) -> tuple[RunInfo, ...]:  # fmt: skip
    """Make a name, or every name, run as intended. Returns those that it had to start or adopt."""
    from launcher.operate.ensure import ensure as ensure_names
    from launcher.plan.compose import run_name

    given, reconciler = _assignments(set, replicas), _reconciler(say, ignore, is_unattended=True)
    if not setup:
        if given or gpus or name:
            raise ConfigError("--set, --gpus, --replicas and --name need the name of a set-up.")
        return tuple(_info(each, True) for each in ensure_names(reconciler, None))
    called = run_name(name or setup)
    if (stored := intent.of(called)) and stored.wanted and (overrides := sources.overrides(given, gpus)):
        for key in (text.partition("=")[0] for text in overrides if text not in stored.plan.source.sets):
            say(f"warning: --set {key} is not applied: ensure keeps the stored Plan. Use `launch {setup} --replace`.")

    def from_files() -> "Request":
        return _request(source_of(setup, given, gpus, site, root, name), name, "ensure", say)

    return tuple(_info(each, True) for each in ensure_names(reconciler, called, from_files, bool(root or site)))


def hold(name: str = "", *, reason: str = "", duration: str | float | None = None, say: Say = ignore) -> Hold:
    """Keep automatic restarts, `ensure` and sweeps away from a name, or the node. `duration` is `--for`."""
    from launcher.operate import hold as holding
    from launcher.plan.compose import run_name

    try:
        seconds = units.seconds(duration) if isinstance(duration, str) else duration
    except ValueError as error:
        raise ConfigError(f"--for {duration}: {error}.") from None
    return holding.hold(name and run_name(name), reason, seconds, say)


def release(name: str = "") -> Released:
    from launcher.operate import hold as holding

    return Released(*map(tuple, holding.release(name)))


def status(name: str | None = None) -> tuple[RunInfo, ...]:
    """Return what is live or should be."""
    if name:
        return (_info(name),)
    runs, failures = overview.current(), store.failures()
    return tuple(row_of(run, failures) for run in runs)


def runs(
    run: str | None = None, *, name: str | None = None, state: str | None = None, since: str | None = None,
    until: str | None = None, limit: int = 50,
) -> tuple[Status, ...]:  # fmt: skip
    """Return runs, newest first; `limit=0` for all. Or the one that an id or a name stands for."""
    from launcher.state.runs import find

    return (overview.live_status_of(find(run)),) if run else tuple(overview.listed(name, state, since, until, limit))


def sweep(
    name: str, *, replace: bool = False, resume: bool = False, against: str | None = None, no_deep: bool = False,
    set: Sets = None, gpus: str | None = None, site: str | None = None, root: Root = None, say: Say = ignore,
) -> "Report":  # fmt: skip
    """Run a sweep, and judge it. A KeyboardInterrupt restores production before it is raised."""
    from launcher.api import sweeps

    source, anywhere = source_of(name, set, gpus, site, root), bool(root or site)
    return sweeps.sweep(
        source, replace=replace, resume=resume, against=against, anywhere=anywhere, deep=not no_deep, say=say
    )


def tune(
    name: str, *, input_tokens: int | str | None = None, output_tokens: int | str | None = None,
    concurrency: int | str | None = None, objective: str | None = None, metric: str | None = None,
    sweep: str | None = None, starts: int = 20, lossy: bool = False, save: str = "tuned", replace: bool = False,
    resume: bool = False, no_deep: bool = False, set: Sets = None, gpus: str | None = None, site: str | None = None,
    root: Root = None, say: Say = ignore,
) -> "Tuned":  # fmt: skip
    """Search for better settings, and save them if they are proven. A KeyboardInterrupt restores production."""
    from launcher.api import sweeps

    sweeps.require_extra()
    from launcher.api import tuning
    from launcher.tune.goal import Goal

    goal = Goal(input_tokens, output_tokens, concurrency, objective, metric, sweep)
    sets, folder = _assignments(set), Path(root) if root else None
    options = tuning.Options(goal, starts, lossy, save, resume, not no_deep, sets, gpus, site, folder)
    return tuning.tune(name, options, replace, say)


def report(
    name: str | None = None, *, against: str | None = None, metric: str | None = None, accept: bool = False
) -> "Report":
    """Judge a stored sweep: by id, the newest of a name, or the newest of all."""
    from launcher.api import sweeps

    return sweeps.report(name, against=against, metric=metric, accept=accept)
