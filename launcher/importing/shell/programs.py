"""Programs are recorded. Only one whose output makes a value is run, and then it is confined."""

import os
import re

from launcher.engines.registry import ENGINES
from launcher.importing import deferred
from launcher.importing.command import Command
from launcher.importing.shell import confined
from launcher.importing.shell.interface import Caller

# What these answer belongs to the set-up. What others answer, such as the time or the free GPUs, belongs to one start.
_TEXT_TOOLS = re.compile(
    "awk|basename|bc|cut|dirname|envsubst|expr|grep|head|id|jq|paste|readlink|realpath|sed|seq|sort|tail|tr|uniq|wc"
)
_STARTERS = re.compile(rf"docker(-compose)?|podman|nerdctl|apptainer|singularity|({'|'.join(ENGINES)})(\..+)?")
_SEARCHES = ("grep", "pgrep", "pidof", "lsof", "fuser")
_CONDA_ROOTS = ("miniconda3", "anaconda3", "miniforge3", "micromamba", ".conda")


def start(shell: Caller, words: list[str]) -> int:
    """Return its exit status. One that is not run is taken to succeed, and a search to find nothing."""
    trace, command = shell.scope.trace, shell.command(words)
    source = deferred.unknown_in(" ".join((*words, command.stdin)))
    if source or not _may_run(shell, command):
        (trace.asked if shell.is_substitution else trace.started).append(command)
        source = source or f"`{deferred.shown(command.program)}`"
        trace.doubts.append(source)
        shell.stdout.write(deferred.unknown(source))
        return int(command.program in _SEARCHES)
    env = {name: os.environ[name] for name in deferred.ALWAYS_SET if name in os.environ}
    env |= {name: deferred.here(value) for name, value in command.variables.items()}
    answer = confined.run(list(map(deferred.here, words)), deferred.here(shell.stdin.read()), _folder(command), env)
    if answer is None:
        trace.failures.append(f"`{command.program}`, which fails here, where it may only read")
        trace.notes.append(
            f"the output of `{command.program}` at {shell.scope.where}: it fails, or does more than read"
        )
        return 1
    shell.stdout.write(answer[1])
    return answer[0]


def _folder(command: Command) -> str:
    return folder if os.path.isdir(folder := deferred.here(command.folder)) else "/"


def _may_run(shell: Caller, command: Command) -> bool:
    if any(map(deferred.unset_in, command.words)):
        return False
    if _TEXT_TOOLS.fullmatch(command.words[0]):
        return shell.is_substitution or (command.program == "grep" and bool(command.stdin))
    names = map(os.path.basename, " ".join(command.words).split())
    return shell.is_substitution and shell.scope.trace.is_env_file and not any(map(_STARTERS.fullmatch, names))


def conda_environment(command: Command, name: str, notes: list[str]) -> str:
    """Return its folder, or nothing and a note."""
    if "/" in name:
        return deferred.absolute(command.folder, name)
    suffix = "" if name == "base" else f"/envs/{name}"
    if root := command.variables.get("CONDA_ROOT"):
        return root + suffix
    folders = [*(f"{deferred.reference('HOME')}/{root}{suffix}" for root in _CONDA_ROOTS), f"/opt/conda{suffix}"]
    if found := next((folder for folder in folders if os.path.isdir(deferred.here(folder))), ""):
        return found
    notes.append(f"the conda environment {name}, which was not found: set LAUNCH_ENGINE_CMD to the command in its bin/")
    return ""
