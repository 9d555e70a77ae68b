"""From a command to the engines that it would start: through sudo and its kin, shells, scripts and containers."""

import itertools
import os
import re
from dataclasses import replace

from launcher.engines.catalogue import Catalogue
from launcher.engines.registry import DEFAULT, ENGINES
from launcher.errors import ConfigError
from launcher.importing import containers, deferred, scripts
from launcher.importing.command import ASSIGNMENT, Command, Server, assignments
from launcher.importing.shell.programs import conda_environment

_MODULES = {module: engine.name for engine in ENGINES.values() for module in engine.server_modules}
_COMMAND_MODULES = {module: engine.name for engine in ENGINES.values() for module in engine.command_modules}
_PYTHON = re.compile(r"python[\d.]*")
_SHELLS = ("sh", "bash", "dash", "zsh", "ash")
_ONLY_MENTION = ("pkill", "pgrep", "grep", "killall", "logger", "pip", "pip3", "curl", "man")
_TAKE_SHELL_TEXT = ("tmux", "ssh", "su", "runuser", "sbatch", "flock", "sg", "pm2", "script")
_REPLACED_BY_THE_SUPERVISOR = ("sudo", "nohup", "exec", "env", "setsid", "time", "stdbuf", "tini", "dumb-init")
_PART_OF_THE_COMMAND = ("apptainer", "singularity", "numactl", "uvx")
_PROPERTY = ("-p", "--property", "-o")  # These options of systemd-run and ssh take NAME=VALUE.
_MOST_NESTED = 8


def servers(command: Command, engine: str = "") -> list[Server]:
    """`engine` is what the user says it is, for a command or an image whose name does not tell."""
    words = command.words
    if not words or words[0].startswith("-") or command.program in _ONLY_MENTION or len(command.scripts) > _MOST_NESTED:
        return []
    for at in range(len(words)):
        inner = replace(command, words=words[at:])
        if found := server_at(inner.words, engine):
            name, program, arguments = found
            is_real = not {"--help", "-h"} & {*arguments}
            return [_server(name, program, arguments, _behind(words[:at], command))] if is_real else []
        if containers.is_run(inner):
            return _in_container(_behind(words[:at], inner), engine)
        if script := _script(inner, is_operand=bool(at) and command.program in _TAKE_SHELL_TEXT):
            return _in_script(_behind(words[:at], inner), *script, engine)
        if not at and not _may_wrap(command):
            break
    return []


def _in_script(command: Command, text: str, path: str, arguments: tuple[str, ...], engine: str) -> list[Server]:
    try:
        return scripts.follow(command, text, path, arguments, lambda started: servers(started, engine))
    except ConfigError:
        if any(name in text for name in ENGINES):
            raise
        return []  # It is only listed, so what is wrong with it does not matter.


def _may_wrap(command: Command) -> bool:
    """Return whether it may run its arguments. For a program such as chmod, a script is only a file."""
    wrappers = "uv conda mamba micromamba poetry pixi pipenv timeout nice ionice taskset chrt srun screen gosu doas"
    wrappers += " unbuffer systemd-run nsys start-stop-daemon daemonize setpriv prlimit nvidia_entrypoint.sh"
    known = (*wrappers.split(), *_TAKE_SHELL_TEXT, *_REPLACED_BY_THE_SUPERVISOR, *_PART_OF_THE_COMMAND)
    return command.program in known or any(word in _MODULES or word in ENGINES for word in command.words[1:])


def missing_script(command: Command) -> str:
    """Return the path of a program or script that the command would run, and that is not on this machine."""
    command = containers.enter(command)[0] if containers.is_run(command) else command
    words = command.words if _may_wrap(command) or command.program in _SHELLS else command.words[:1]
    paths = (word for word in words if re.fullmatch(r"(?!(/usr)?/s?bin/)(\.{0,2}/\S+|[^\s=]+\.sh)", word))
    return next((path for path in paths if not os.path.exists(command.locate(path))), "")


def server_at(words: tuple[str, ...], engine: str = "") -> tuple[str, tuple[str, ...], tuple[str, ...]] | None:
    """Return the engine, its program and its arguments, if the words begin with a server."""
    name = os.path.basename(words[0])
    if _PYTHON.fullmatch(name) or deferred.is_unset(name):
        at = next((at for at, word in enumerate(words) if at and not re.fullmatch(r"-[uBEIOPs]+", word)), 0)
        match words[at:]:
            case ["-m", module, *rest] if module in _MODULES:
                return _MODULES[module], _beside(words[0], _MODULES[module]), tuple(rest)
            case ["-m", module, "serve", *rest] if module in _COMMAND_MODULES:
                return _COMMAND_MODULES[module], _beside(words[0], _COMMAND_MODULES[module]), tuple(rest)
            case [script, *rest] if owner := _engine_of_script(script):
                return owner, _beside(words[0], owner), tuple(rest)
            case [script, "serve", *rest] if "/" in script or script.endswith(".py"):
                others = (name for name in ENGINES if name in script and name != DEFAULT.name)
                return engine or next(others, DEFAULT.name), words[: at + 1], tuple(rest)
    named = next((known for known in ENGINES if known in name), engine)
    if words[1:2] == ("serve",) and (named or (words[2:] and ("/" in words[0] or deferred.is_unset(name)))):
        return named or DEFAULT.name, words[:1], words[2:]
    return None


def _engine_of_script(path: str) -> str:
    """A server's module may also be run by its file."""
    return next((name for module, name in _MODULES.items() if path.endswith(f"{module.replace('.', '/')}.py")), "")


def _beside(python: str, engine: str) -> tuple[str, ...]:
    """The launcher runs `COMMAND serve`. The system's Python has its commands elsewhere."""
    folder = os.path.dirname(python)
    return (engine if folder in ("", "/usr/bin", "/bin") else f"{folder}/{engine}",)


def _server(engine: str, program: tuple[str, ...], arguments: tuple[str, ...], command: Command) -> Server:
    first, *rest = program
    if "/" in first and not command.image:
        first = deferred.absolute(command.folder, first)
    elif command.environment and "/" not in first:
        first = f"{command.environment}/bin/{first}"
    return Server(engine, (*command.prefix, first, *rest), arguments, command)


def _behind(prefix: tuple[str, ...], command: Command) -> Command:
    """Return the command as its wrappers leave it."""
    spread = [part for word in prefix for part in re.split(r"(?<=^--setenv)=|(?<=^--property)=", word)]
    properties = [word for option, word in itertools.pairwise(spread) if option in _PROPERTY]
    command = command.listing(assignments(properties), "not applied. Set that where the launcher is started")
    variables = assignments([word for word in spread if word not in properties])
    command = replace(command, variables={**command.variables, **variables})
    words = [word for word in prefix if not ASSIGNMENT.fullmatch(word)]
    for at, name in enumerate(map(os.path.basename, words)):
        rest = words[at + 1 :]
        value = dict(itertools.pairwise(rest)).get
        if name in _PART_OF_THE_COMMAND:
            return replace(command, prefix=tuple(words[at:]))
        if name == "taskset" and (cpus := value("-c") or value("--cpu-list")):
            command = command.setting(LAUNCH_CPUS=cpus)
        elif name in ("conda", "mamba", "micromamba"):
            notes, wanted = list[str](), value("-n") or value("--name") or value("-p") or value("--prefix") or "base"
            command = replace(command, environment=conda_environment(command, wanted, notes)).noting(*notes)
        elif name in ("uv", "poetry", "pipenv"):
            project = deferred.absolute(command.folder, value("--project") or value("--directory") or ".")
            if os.path.isdir(command.locate(f"{project}/.venv")):
                command = replace(command, environment=f"{project}/.venv")
            else:
                command = command.noting(f"`{name} run`: set LAUNCH_ENGINE_CMD to the command in its environment")
        elif name == "ssh":
            command = command.noting("`ssh`: run the launcher on that host, or name the host in LAUNCH_NODES")
        elif name in _REPLACED_BY_THE_SUPERVISOR[:2] or (not at and name not in _REPLACED_BY_THE_SUPERVISOR):
            command = command.noting(f"`{name}`: the launcher starts the engine itself, as you, and keeps it running")
    return command


def _script(command: Command, is_operand: bool) -> tuple[str, str, tuple[str, ...]] | None:
    """Return the text, path and arguments of the script that the command is."""
    first, *rest = command.words
    if is_operand and " " in first.strip():
        return first, "", ()
    if command.program in _SHELLS:
        letters = ""
        while rest and rest[0].startswith(("-", "+")):
            option = rest.pop(0)
            letters += "" if option.startswith("--") else option
            rest = rest[1:] if re.fullmatch(r"[-+][a-z]*o", option) else rest
        if "c" in letters and rest:
            return rest[0], "", tuple(rest[2:])
        if "s" in letters or not rest:
            return command.stdin, "", tuple(rest)
        first, *rest = rest
    elif "/" not in first and not first.endswith(".sh"):
        return None
    path = deferred.absolute(command.folder, first)
    if path in command.scripts or not (command.words[0] != first or _is_script(command, path)):
        return None
    return None if (text := command.read(path)) is None else (text, path, tuple(rest))


def _is_script(command: Command, path: str) -> bool:
    if path.endswith(".sh") or command.locate(path) in command.written:
        return True
    found = command.locate(path)
    if found.startswith(("/usr/bin/", "/bin/")) or not os.path.isfile(found) or not os.access(found, os.R_OK):
        return False
    with open(found, "rb") as file:  # Where a path is long, pip begins a Python program with /bin/sh and three quotes.
        return bool(re.match(rb"#!.*\b(ba|da|z)?sh\b(?!\n''')", file.read(100)))


def _in_container(command: Command, engine: str) -> list[Server]:
    inside, has_entrypoint = containers.enter(command)
    if found := servers(inside, engine):
        return found
    if not inside.image or has_entrypoint:
        return []
    words = inside.words[1:] if inside.words[:1] == ("serve",) else inside.words
    image = inside.image.name
    if not (named := engine or containers.engine_of(image)) and (named := _engine_by_flags(words)):
        inside = inside.noting(f"what the image's entrypoint adds: {named} is a guess from the flags")
    if not words:
        return [Server(named, (named,), None, inside)] if named else []
    is_a_program = re.search(r"\.(sh|py)$|/bin/", words[0]) or inside.program in (*_SHELLS, "sleep", "tail")
    begins_with_model = ("/" in words[0] or deferred.is_unset(words[0]) or "-openai" in image) and not is_a_program
    return [Server(named, (named,), words, inside)] if named and (words[0][:1] == "-" or begins_with_model) else []


def _engine_by_flags(words: tuple[str, ...]) -> str:
    """Guess for an image with a name of its own: the engine that knows most of the flags, one of them unmistakable."""
    flags = [re.split("[= ]", word)[0] for word in words if word.startswith("--")]
    for engine in ENGINES:
        known = [flag for flag in flags if Catalogue(engine).option(flag)]
        if 3 * len(known) > 2 * len(flags) and any(flag.count("-") > 3 for flag in known):
            return engine
    return ""
