"""Running one of our scripts in an engine's interpreter, where the launcher is not installed."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from launcher.engines.in_engine.prelude import REPLY
from launcher.errors import LaunchError
from launcher.host import commands
from launcher.storage import Json

TIMEOUT = 600
SHARED = Path(__file__).with_name("in_engine")
_OWN_IMPORT = re.compile(r"^from (launcher\.[\w.]+) import", re.MULTILINE)
_PACKAGES = Path(__file__).parents[2]


class ScriptFailed(LaunchError):
    """`reply` is the last one that it gave before that, if any."""

    def __init__(self, result: commands.Result, reply: Json) -> None:
        complaint = commands.complaint(commands.Result(result.args, result.returncode, "", result.stderr))
        super().__init__(f"it was killed by signal {-result.returncode}" if result.returncode < 0 else complaint)
        self.exit_code, self.reply = result.returncode, reply


def command(python: str, script: Path) -> list[str]:
    return [python, "-c", text(script)]


def text(script: Path) -> str:
    """Return the script as a program that also holds the modules of ours that it imports."""
    source, lines = script.read_text("utf-8"), ["import sys, types"]
    for name, module in _imported_by(source).items():
        lines += [
            f"sys.modules[{name!r}] = types.ModuleType({name!r})",
            f"exec({module!a}, vars(sys.modules[{name!r}]))",
        ]
    return "\n".join([*lines, f"exec({source!a})"])


def _imported_by(source: str) -> dict[str, str]:
    """Each module comes after those that it imports itself."""
    found: dict[str, str] = {}
    for name in _OWN_IMPORT.findall(source):
        module = (_PACKAGES / f"{name.replace('.', '/')}.py").read_text("utf-8")
        found |= _imported_by(module) | {name: module}
    return found


def run(
    argv: Sequence[str],
    request: Json,
    env: Mapping[str, str],
    timeout: float = TIMEOUT,
    cwd: str | None = None,
    on_progress: Callable[[int], None] | None = None,
) -> Json:
    """Return the script's last reply. The request travels on standard input, so it may hold secrets."""

    def relay(line: str) -> None:
        if on_progress and "progress" in (reply := _reply(line)):
            on_progress(reply["progress"])

    result = commands.run(argv, json.dumps(request) + "\n", timeout, env, cwd, relay if on_progress else None)
    replies = [_reply(line) for line in result.stdout.splitlines() if line.startswith(REPLY)]
    answers = [reply for reply in replies if "progress" not in reply]
    if not answers or answers[-1].pop("is_provisional", False):
        raise ScriptFailed(result, answers[-1] if answers else {})
    return answers[-1]


def _reply(line: str) -> Json:
    reply: Json = json.loads(line.removeprefix(REPLY)) if line.startswith(REPLY) else {}
    return reply
