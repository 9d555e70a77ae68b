"""Getting a Plan's models onto each machine that needs them, so that no download counts as downtime."""

import time
from dataclasses import asdict, dataclass, replace

from launcher import storage, units
from launcher.errors import ConfigError, LaunchError, Say
from launcher.nodes.requests import Task, raise_errors
from launcher.plan import pins, weights
from launcher.plan.model import Pin, Plan
from launcher.preflight import models
from launcher.preflight.sandbox import Sandbox, sandbox_of

_TIMEOUT = 7 * 86400  # The client has its own, for a connection that stalls.
_SECONDS_A_LINE = 30


@dataclass(frozen=True)
class Fetched:
    """What one machine has now."""

    names: tuple[str, ...]
    pins: tuple[Pin, ...]  # Only models from the hub have a pin.


def fetch(plan: Plan, secrets: dict[str, str], say: Say) -> Plan:
    """Return the Plan, pinned to what was fetched.

    Says nothing where all is there, and raises for what cannot be had.
    """
    known = plan.location.remembered()
    if not (known and known.catalogue):
        return plan
    named = models.named_by(plan)
    if all(model.name.startswith("/") for model in named):
        return plan
    by_node = fetched(plan, secrets, say)
    return pins.with_pins(plan, {node: found.pins for node, found in by_node.items() if found})


def fetched(plan: Plan, secrets: dict[str, str], say: Say) -> dict[str, Fetched | None]:
    """Return what was fetched, by node; None where its engine cannot be asked.

    All nodes get the commits that rank 0's has.
    """
    by_node = _on_each_node(plan, secrets, say)
    answers = list(filter(None, by_node.values()))
    if len({tuple(pin.commit for pin in answer.pins) for answer in answers}) > 1:
        by_node = _on_each_node(pins.with_pins(plan, dict.fromkeys(by_node, answers[0].pins)), secrets, say)
    return by_node


def _on_each_node(plan: Plan, secrets: dict[str, str], say: Say) -> dict[str, Fetched | None]:
    results = TASK.everywhere(plan, secrets, say)
    raise_errors(results.values())
    return {node: storage.decode(Fetched, got) if isinstance(got, dict) else got for node, got in results.items()}


def _fetch_here(plan: Plan, secrets: dict[str, str], say: Say) -> Fetched | None:
    if plan.location.inspect().catalogue is None:
        return None
    with sandbox_of(plan, secrets) as sandbox:
        try:
            located = models.locate(sandbox)
        except LaunchError as error:  # This is our own failure, which says nothing of the model.
            say(f"warning: the engine's Hugging Face client could not be asked ({error}).")
            return None
        # An adapter's or drafter's folder is the deep check's affair, which can be skipped: a hook may yet make it.
        located = [found for found in located if not (found.model.flag and found.model.name.startswith("/"))]
        for found in located:
            _raise_unless_available(found)
        located = [_download(sandbox, found, say) if found.state == "absent" else found for found in located]
    return Fetched(tuple(found.model.name for found in located), tuple(_pin(one) for one in located if one.commit))


def _pin(found: models.Found) -> Pin:
    """Weights in a format that we do not fetch are left to the engine, which then needs the model's name."""
    is_whole = found.weights or found.model.kind == "settings"
    return Pin(found.model.flag, found.model.name, found.commit, found.path if is_whole else "")


def _raise_unless_available(found: models.Found) -> None:
    if found.obstacle:
        kind = ConfigError if found.state == "refused" else LaunchError
        raise kind(f"{found.model.name} cannot be had: {found.obstacle}.")
    if found.state == "unknown":
        raise LaunchError(f"{found.model.name} could not be fetched ({found.why}). Try again; what has come is kept.")


def _download(sandbox: Sandbox, found: models.Found, say: Say) -> models.Found:
    name, began = found.model.name, time.monotonic()
    if sandbox.plan.container and not found.is_mounted:
        say(f"warning: each start downloads {name}, since {found.path} is not mounted. Set HF_HOME to keep it.")
        return replace(found, path="")
    next_line = began

    def progress(amount: int) -> None:
        nonlocal next_line
        if (now := time.monotonic()) >= next_line:
            next_line = now + min(_SECONDS_A_LINE, (now - began) / 3)
            speed = f"{amount / 2**20 / (now - began):.0f} MiB/s"
            say(f"{name}: {units.gib(min(amount, found.needed))} of {units.gib(found.needed)}, {speed}")

    say(f"Fetching {name}: {units.gib(found.needed)} into {found.path}, which has {units.gib(found.free)} free.")
    request = {"model": asdict(found.model), "commit": found.commit, "files": found.files}
    _raise_unless_available(
        got := models.Found(found.model, **sandbox.run(models.HUB_SCRIPT, request, {}, _TIMEOUT, progress))
    )
    say(f"Fetched {name} in {units.span(time.monotonic() - began)}.")
    return got


TASK = Task("fetch", _fetch_here, _TIMEOUT)
READ_AHEAD = Task("read_ahead", weights.read_ahead, _TIMEOUT)
