"""Getting a Plan's models onto each machine that needs them, so that no download counts as downtime."""

import time
from dataclasses import asdict

from launcher import units
from launcher.errors import Busy, ConfigError, LaunchError
from launcher.plan.model import Plan
from launcher.preflight import models
from launcher.preflight.command_line import CommandLine
from launcher.preflight.interpreter import Interpreter, interpreter_of
from launcher.preflight.ranks import Say, Task
from launcher.standby import weights

_TIMEOUT = 7 * 86400  # the client has its own, for a connection that stalls
_SECONDS_A_LINE = 30


def fetch(plan: Plan, secrets: dict[str, str], say: Say) -> None:
    """Says nothing where all is there. Raises LaunchError where a model cannot be had."""
    fetched(plan, secrets, say)


def fetched(plan: Plan, secrets: dict[str, str], say: Say) -> dict[str, list[str] | None]:
    """As `fetch`. By node, the models that it has now; None where its engine cannot be asked."""
    results = TASK.everywhere(plan, secrets, say)
    if errors := [result for result in results.values() if isinstance(result, LaunchError)]:
        lasting = next((error for error in errors if not isinstance(error, Busy)), errors[0])
        raise type(lasting)("\n".join(map(str, errors)))
    return results


def _fetch_here(plan: Plan, secrets: dict[str, str], say: Say) -> list[str] | None:
    if (installation := plan.location.inspect()).catalogue is None:
        return None
    line = CommandLine.of(plan, plan.ranks[0], installation.flags())
    with interpreter_of(plan, secrets) as interpreter:
        try:
            located = models.locate(interpreter, line)
        except LaunchError as error:  # our own failure, which says nothing of the model
            say(f"warning: the engine's Hugging Face client could not be asked ({error}).")
            return None
        # An adapter's or drafter's folder is the deep check's affair, which can be skipped: a hook may yet make it.
        located = [found for found in located if not (found.model.flag and found.model.name.startswith("/"))]
        for found in located:
            _raise_unless_available(found)
        for found in located:
            if found.state == "absent":
                _download(interpreter, found, say)
    return [found.model.name for found in located]


def _raise_unless_available(found: models.Found) -> None:
    if found.obstacle:
        kind = ConfigError if found.state == "refused" else LaunchError
        raise kind(f"{found.model.name} cannot be had: {found.obstacle}.")
    if found.state == "unknown":
        raise LaunchError(f"{found.model.name} could not be fetched ({found.why}). Try again; what has come is kept.")


def _download(interpreter: Interpreter, found: models.Found, say: Say) -> None:
    name, began = found.model.name, time.monotonic()
    next_line = began

    def progress(amount: int) -> None:
        nonlocal next_line
        if (now := time.monotonic()) >= next_line:
            next_line = now + min(_SECONDS_A_LINE, (now - began) / 3)
            speed = f"{amount / 2**20 / (now - began):.0f} MiB/s"
            say(f"{name}: {units.gib(min(amount, found.needed))} of {units.gib(found.needed)}, {speed}")

    say(f"Fetching {name}: {units.gib(found.needed)} into {found.path}, which has {units.gib(found.free)} free.")
    request = {"model": asdict(found.model), "files": found.files}
    _raise_unless_available(models.Found(found.model, **interpreter.run("hub", request, {}, _TIMEOUT, progress)))
    say(f"Fetched {name} in {units.span(time.monotonic() - began)}.")


TASK = Task("fetch", _fetch_here, _TIMEOUT)
READ_AHEAD = Task("read_ahead", weights.read_ahead, _TIMEOUT)
