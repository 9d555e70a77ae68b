"""The functions and classes of version 0.1 that have moved or been replaced. Nothing in the launcher uses these."""

import re
import signal
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from launcher import api, storage
from launcher.cli.foreground import Foreground
from launcher.cli.outcome import Terminal
from launcher.cli.output import say
from launcher.config.expansion import split_words
from launcher.errors import ConfigError, Findings, LaunchError
from launcher.importing import documents, forms, wrappers
from launcher.importing.conversion import begin as begin_import
from launcher.importing.imported import Imported
from launcher.importing.request import Request as ImportRequest
from launcher.operate import adoption, completion, ensure, intent, rollback, start, stop, up, waiting
from launcher.operate import restart as restarting
from launcher.operate.reconcile import Reconciler
from launcher.operate.request import Request
from launcher.records.holds import Hold
from launcher.records.runs import Run
from launcher.records.status import State, Status
from launcher.storage import Json
from launcher.supervise import control, evidence
from launcher.supervise.context import Context
from launcher.supervise.group import Group
from launcher.sweep import production

Progress = Callable[[Json], None]


def _typed(callback: Callable[[Json], Any]) -> Callable[[Status], Any]:
    return lambda status: callback(status.to_json())


def _wait(run: Run, is_settled: Callable[[Json], bool], progress: Progress = waiting.ignore) -> Json:
    return waiting.wait(run, _typed(is_settled), _typed(progress)).to_json()


def _wait_until_up(run: Run, progress: Progress = waiting.ignore, after_restarts: int = -1) -> Json:
    return waiting.until_up(run, _typed(progress), after_restarts).to_json()


def _wait_until_ended(run: Run, progress: Progress = waiting.ignore) -> Json:
    return waiting.until_ended(run, _typed(progress)).to_json()


@dataclass(frozen=True)
class _Started:
    run: Run
    is_new: bool = True
    displaced: tuple[Run, ...] = ()
    findings: Findings = field(default_factory=Findings)


def _begin(request: Request, displace: bool = False, anywhere: bool = False, has_intent: bool = True) -> _Started:
    if not has_intent:
        return _Started(start.start_arm(request, {}))
    options = up.Options(displace, anywhere, deep=False, anew=request.facts["verb"] == "reload")
    begun = up.begin(Reconciler(), request, options)
    displaced = begun.intent.run.read_record().replaces if begun.is_new else ()
    return _Started(begun.intent.run, begun.is_new, tuple(map(Run, displaced)))


def _is_unchanged(run: Run, request: Request) -> bool:
    answer = control.ask(run, "compare", secrets=storage.digest(sorted(request.secrets.values())))
    return run.setup.essence() == request.plan.essence() and bool(answer and answer.get("same"))


def _live_runs(among: Iterable[Run]) -> list[Run]:
    return [run for run in among if adoption.adopt(run, needs_secrets=False)]


def _runs_of(names: Iterable[str]) -> list[Run]:
    return [stored.run for stored in map(intent.of, names) if stored]


def _stop(run: Run, now: bool = False, why: str = "") -> bool:
    was_live = bool(_live_runs([run]))
    stop.stop(Reconciler(), stop.resolve([run.id]), now, why=why)
    return was_live


def _restart(run: Run, now: bool = False) -> tuple[Run, int]:
    restarts = run.read_status().restarts
    restarting.restart(Reconciler(), run, now, wait=False)
    (current,) = _runs_of([run.plan.name])
    return current, restarts if current == run else -1


def _keepsakes(displaced: Iterable[Run], verb: str) -> dict[str, Request]:
    return {run.id: Request.again(run, verb, *adoption.still_in_use(run)) for run in displaced}


def _rollback(run: Run, targets: list[Run], kept: Mapping[str, Request] = {}) -> list[Run]:
    options = up.Options(displace=True, anywhere=True, deep=False, instead_of=run.plan.name)
    requests = [kept.get(old.id) or Request.again(old, "rollback") for old in targets]
    return [up.begin(Reconciler(), request, options).intent.run for request in requests]


def _restore_after_sweep(hold: Hold, kept: Mapping[str, Request] = {}) -> list[Run]:
    production.stop_arms()
    reconciler = Reconciler(credentials={run_id: (old.secrets, old.environ) for run_id, old in kept.items()})
    with intent.lock():
        world = reconciler.settle(intent.names())
        names = [wanted.name for wanted in world.in_force if wanted.run_id in hold.restore]
        hold.release()
    reconciler.run(names)
    return _runs_of(names)


def _ensure(name: str, from_files: Callable[[], Request], anywhere: bool) -> list[Run]:
    return _runs_of(ensure.ensure(Reconciler(), name, from_files, anywhere))


class _Production(production.Node):
    """Its hold and its drain are one step now."""

    def __init__(self, running: list[Run], sweep_name: str, say: Callable[[str], None]) -> None:
        super().__init__(sweep_name, [], displace=True, anywhere=True, say=say)
        _keepsakes(running, "restore")

    def hold(self) -> None:
        self.drain()

    def drain(self) -> None:
        if not self._hold:
            super().drain()


def _save_evidence(context: Context, group: Group, reason: str) -> None:
    context.background(evidence.collect(context, group, reason))


def _exit_code(operation: Callable[[], object]) -> int:
    try:
        operation()
    except completion.StartFailed as failure:
        say(f"error: {failure}")
        return failure.code
    except KeyboardInterrupt:
        return 130
    return 0


def _launch(request: Request, replace: bool, anywhere: bool, foreground: bool = False, no_wait: bool = False) -> int:
    def start_it() -> None:
        with Foreground() if foreground else Terminal() as terminal:
            reconciler, options = Reconciler(terminal.say, terminal.progress), up.Options(replace, anywhere)
            terminal.announce(api._launch(reconciler, request, options, not no_wait, foreground))

    return _exit_code(start_it)


def _reload(run: Run, root: Path | None, site: str | None, now: bool, no_wait: bool) -> int:
    return _exit_code(lambda: api.restart(run.id, reload=True, now=now, no_wait=no_wait, root=root, site=site, say=say))


def _tell_end(run: Run, status: Json) -> int:
    say(f"error: {(failure := completion.explain_end(run, Status.from_json(status)))}")
    return failure.code


def _wait_and_tell(run: Run, after_restarts: int = -1, is_quiet: bool = False) -> int:
    terminal = Terminal()
    status = waiting.until_up(run, waiting.ignore if is_quiet else terminal.progress, after_restarts)
    try:
        completion.require_serving(run, status)
    except LaunchError as error:
        say(f"error: {error}")
        return error.code
    terminal.announce(api.status(run.id)[0])
    return 0


def _attend(run: Run, when_up: Callable[[], None]) -> int:
    progress = Foreground().progress
    if waiting.wait(run, lambda status: status.is_serving, progress).is_serving:
        when_up()
    status = waiting.wait(run, lambda status: False, progress)
    return 0 if status.state is State.STOPPED else _tell_end(run, status.to_json())


class _Interruption:
    def __init__(self, foreground: bool) -> None:
        self.happened = False
        self._run: Run | None = None
        for number in (signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if foreground else [])):
            signal.signal(number, self._handle)

    def stops(self, run: Run | None) -> None:
        self._run = run
        if run is None:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        elif self.happened:
            self._handle()

    def _handle(self, *_: object) -> None:
        is_second, self.happened = self.happened, True
        if self._run:
            with suppress(LaunchError):
                _stop(self._run, now=is_second)


def _command_words(text: str) -> list[list[str]]:
    text = re.sub(r"\\[ \t]*\n", " ", text)
    commands = []
    for line in re.findall(r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|(?<!\S)#.*|[^\n])+""", text):
        try:
            bare = re.sub(r"""('[^']*'|"(?:\\.|[^"\\])*")|(?<!\S)(?:#|\d?>|&|\|).*""", r"\1", line)
            commands.append(split_words(bare))
        except ValueError:
            raise ConfigError("The command line has a quote or a bracket that is never closed.") from None
    return [words for words in commands if words]


def _find_server(words: list[str]) -> tuple[str, int, int] | None:
    for at in range(len(words)):
        if "=" not in words[at] and (found := wrappers.server_at(tuple(words[at:]), "vllm")):
            arguments_at = len(words) - len(found[2])
            return found[0], at if words[arguments_at - 1] == "serve" else arguments_at - 1, arguments_at
    return None


def _looks_like_a_command(text: str) -> bool:
    try:
        lines = _command_words(text)
    except ConfigError:
        return False
    found = (
        _find_server(words)
        for words in lines
        if words[0] not in ("echo", "export") and not ("=" in words[0] and words[1:2] == ["serve"])
    )
    return any(found)


def _from_command_line(text: str) -> Imported:
    return forms.import_text(text, ImportRequest(Path("stdin")))


def _from_yaml(text: str, label: str) -> Imported:
    documents.add_flags(result := begin_import("vllm"), documents.load(text, label)[0], label)
    return result


def _from_shell(path: Path, base: Path | None) -> Imported:
    return forms.import_text(forms.read(path), ImportRequest(path, base))


def _commands(names: str) -> dict[str, Any]:
    return {name: f"cli.{name}" for name in names.split()}


def _from(module: str, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), module)


# Old module: old name: "new.module", "new.module:new_name", or an adapter.
MOVED: dict[str, dict[str, Any]] = {
    "launcher.cli.checking": _commands("check doctor gpus"),
    "launcher.cli.common": {"overrides": "operate.sources"},
    "launcher.cli.foreground": {"attend": _attend},
    "launcher.cli.launching": {"launch": _launch, "reload": _reload, "Interruption": _Interruption},
    "launcher.cli.looking_back": {"runs_command": "cli.runs"},
    "launcher.cli.measuring": _commands("sweep report"),
    "launcher.cli.operating": _commands("status logs stop restart ensure rollback hold release"),
    "launcher.cli.outcome": {"wait_until_up": _wait_and_tell, "tell_end": _tell_end},
    "launcher.cli.preview": {"try_placement": "operate.displacement"},
    "launcher.cli.overlaying": _from("cli.overlay", "overlay verify build lock_command"),
    "launcher.cli.setting_up": _commands("init export demo") | {"import_command": "cli.import_", "install": "cli.demo"},
    "launcher.cli.starting": _commands("up replay"),
    "launcher.cli.status": _from("cli.status_view", "answer_quickly gather show text prometheus watch"),
    "launcher.cli.understanding": _commands("show explain diff") | {"list_command": "cli.list_"},
    "launcher.operate.custody": _from("operate.adoption", "still_in_use tell wait_for_exit") | {
        "tend": "operate.adoption:adopt", "wait": _wait, "wait_until_up": _wait_until_up,
        "wait_until_ended": _wait_until_ended,
    },
    "launcher.operate.start": {
        "Started": _Started, "begin": _begin, "is_unchanged": _is_unchanged, "live_runs": _live_runs,
    },
    "launcher.operate.verbs": _from("operate.restart", "file_drift engine_drift") | {
        "stop": _stop, "restart": _restart, "keepsakes": _keepsakes, "rollback_targets": rollback.targets,
        "rollback": _rollback, "stop_arms": "sweep.production", "restore_after_sweep": _restore_after_sweep,
        "ensure": _ensure,
    },
    "launcher.plan.importer": {
        "Imported": "importing.imported", "command_words": _command_words, "find_server": _find_server,
        "looks_like_a_command": _looks_like_a_command, "from_command_line": _from_command_line, "from_yaml": _from_yaml,
    },
    "launcher.plan.shell_import": {"from_shell": _from_shell},
    "launcher.supervise.evidence": {"save": _save_evidence},
    "launcher.supervise.watch": {"hold_on": "supervise.holding"},
    "launcher.sweep.tables": _from("sweep.formats", "markdown as_csv"),
    "launcher.sweep.production": {"Production": _Production},
}  # fmt: skip
