"""A script's way to its engine, and an account of all else that it would have done."""

import os
import time
from collections.abc import Callable
from dataclasses import replace

from launcher.importing import containers, deferred
from launcher.importing.command import Command, Server
from launcher.importing.shell.interpreter import Shell
from launcher.importing.shell.state import TIME_LIMIT, Ended, Trace
from launcher.importing.shell.syntax import Node

_Finder = Callable[[Command], list[Server]]
_MOST_TRIES = 200
_ADVICE = {
    "the launcher clears away the old run itself": "kill pkill killall pgrep fuser lsof rm stop ps",
    "the launcher waits for the engine and keeps its log": "curl wget nc sleep wait trap disown tail logs grep",
    "`launch fetch` gets the model": "hf huggingface-cli",
    "install that once, in the engine's environment or image": "install apt apt-get pull build",
    "set that limit where the launcher is started": "ulimit umask",
    "for several nodes, set LAUNCH_NODES": "ray",
    "import the Compose file instead": "compose docker-compose",
}
_OTHERWISE = "if the engine needs that first, use LAUNCH_BEFORE_START; if beside it, SERVICE_<NAME>_CMD"


def trace_of(origin: Command, text: str, path: str, arguments: tuple[str, ...], trace: Trace) -> str:
    """Follow the script into the trace. Says where it ended, unless that was its last line."""
    origin = replace(origin, scripts=(*origin.scripts, path), stdin="")
    try:
        Shell.start(origin, path or "sh", arguments, trace).follow(text, path or "the command")
    except Ended as end:
        return str(end)
    return ""


def follow(origin: Command, text: str, path: str, arguments: tuple[str, ...], servers: _Finder) -> list[Server]:
    """A guard such as `[ -d "$MODEL" ] || exit` may fail here, so tests are reversed until an engine is reached."""
    pending, seen, deadline = [frozenset[Node]()], set(), time.monotonic() + TIME_LIMIT
    fallback: list[Server] = []  # These images were started without a command.
    for _ in range(_MOST_TRIES):
        trace = Trace(pending.pop(), deadline=deadline)
        ending = trace_of(origin, text, path, arguments, trace)
        found = _accounted(_started(trace, origin, servers), trace, origin)
        if any(server.arguments is not None for server in found):
            return found
        fallback = fallback or found
        if (progress := (ending, frozenset(trace.tests))) not in seen:
            seen.add(progress)
            untried = dict.fromkeys(test for test in trace.tests if test not in trace.reversed_tests)
            pending += [trace.reversed_tests | {test} for test in untried]  # The latest test is tried first.
        if not pending:
            break
    return fallback


def _started(trace: Trace, origin: Command, servers: _Finder) -> list[tuple[Command, list[Server]]]:
    """Return each command with its engines. `docker exec` continues in the container that an earlier command made."""
    commands = [*trace.started, *trace.asked]
    found = [(command, servers(containers.exec_as_run(command, commands))) for command in commands]
    if not any(started for _, started in found):  # An installer may write the real script from a here-document.
        written = (path for path in trace.written if path.endswith(".sh") and path not in origin.written)
        scripts = (replace(origin, words=("bash", path), written=trace.written) for path in written)
        found += [(script, servers(script)) for script in scripts]
    return found


def _accounted(found: list[tuple[Command, list[Server]]], trace: Trace, origin: Command) -> list[Server]:
    others = [command for command, started in found if not started and command in trace.started]
    servers = [server for _, started in found for server in started]
    passed = {name for command, started in found if started for name in command.variables}
    notes = [*trace.notes, *not_run(others), *_not_written(trace, origin)]
    if unused := [name for name in trace.assigned if name not in {*trace.read, *passed, "CONDA_ROOT"}]:
        notes.append(f"{', '.join(unused)}: set, but never used or passed to the engine")

    def accounted(command: Command) -> Command:
        assigned = {**trace.assigned, **command.assigned}
        return replace(command.noting(*notes), helpers=command.helpers | trace.read, assigned=assigned)

    return [replace(server, command=accounted(server.command)) for server in servers]


def not_run(commands: list[Command]) -> list[str]:
    """Programs are named without their arguments, which may hold secrets."""
    groups: dict[str, dict[str, None]] = {}
    for command in commands:
        words = [os.path.basename(word) for word in command.words if word not in ("sudo", "nohup", "exec")] or ["sudo"]
        has_verb = words[0] in ("docker", "podman", "systemctl", "ray", "pip", "git") and "".join(words[1:2]).isalpha()
        words = words[: 1 + has_verb]
        advice = next((text for text, names in _ADVICE.items() if {*words} & {*names.split()}), _OTHERWISE)
        if words[0].startswith("--"):
            words = [word.partition("=")[0] for word in command.words if word.startswith("--")]
            advice = "a comment or a missing backslash ends the command before that, in a shell too"
        if not deferred.unknown_in(words[0]):
            groups.setdefault(advice, {})[f"`{' '.join(words)}`"] = None
    return [f"{', '.join(names)}, not run: {advice}" for advice, names in groups.items()]


def _not_written(trace: Trace, origin: Command) -> list[str]:
    paths = (path for path in trace.written if path not in origin.written and not path.startswith("/dev/"))
    names = ", ".join(map(os.path.basename, paths))
    return [f"{names}, not written: `launch logs` has the engine's output; make any other file once"] if names else []
