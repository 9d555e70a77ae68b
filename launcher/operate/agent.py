"""The launcher on another node: one request on stdin, replies on stdout.

A node runs its part of a Plan as an ordinary run, in the folder `node` of its state folder.
"""

import base64
import json
import os
import select
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher import __version__, storage
from launcher.config import secrets
from launcher.engines.installation import Location, fingerprint_path
from launcher.errors import ConfigError, LaunchError, NotRunning
from launcher.host import leases
from launcher.host.nodes import REPLY
from launcher.host.processes import boot_id
from launcher.operate import adoption, displacement, intent, prune, start, waiting
from launcher.operate.request import Request
from launcher.plan import machine, placement
from launcher.plan.model import Plan
from launcher.records import diff, provenance, runs
from launcher.records.runs import Run
from launcher.records.status import Status
from launcher.storage import Json
from launcher.supervise import control
from launcher.supervise.spawn import spawn

_LOG_BYTES_A_REPLY = 2**20
_PARTS_KEPT = 50


def reply(**fields: Any) -> None:
    print(REPLY + storage.to_json(fields), flush=True)


def inspect(request: Json) -> Json:
    found = storage.decode(Location, request["location"]).inspect()
    return {
        "installation": found,
        "fingerprint": found.fingerprint and storage.read_json(fingerprint_path(found.fingerprint)),
    }


def boot(request: Json) -> str:
    return boot_id()


def read(request: Json) -> Json:
    files = storage.decode(Location, request["location"]).read(request["paths"])
    return {path: base64.b64encode(content).decode() for path, content in files.items()}


def deep(request: Json) -> Any:
    from launcher.preflight.deep import TASK

    return TASK.serve(request)


def fetch(request: Json) -> Any:
    from launcher.preflight.fetch import TASK

    return TASK.serve(request)


def read_ahead(request: Json) -> Any:
    from launcher.preflight.fetch import READ_AHEAD

    return READ_AHEAD.serve(request)


def _leftovers(plan: Plan, request: Json) -> list[Run]:
    """Earlier parts of the same name from the same head, which it may have failed to reach."""
    found = []
    for run in runs.unfinished():
        with suppress(OSError, LaunchError):  # a damaged part of another run must not block this one
            record = run.read_record()
            is_namesake = (record.name, record.origin) == (plan.name, request["origin"])
            if is_namesake and record.group not in request.get("siblings", ()):
                found.append(run)
    return found


def check(request: Json) -> Json:
    plan = storage.decode(Plan, request["plan"])
    if plan.container and (here := replace(plan.container, image_id="").identify()) != plan.container.image_id:
        try:
            plan.container.identify()
        except ConfigError:
            raise ConfigError(
                f"{plan.container.image} is {here[:19]} here, but {plan.container.image_id[:19]} on rank 0."
            ) from None
    if plan.overlay:
        plan.overlay.stage({target: base64.b64decode(content) for target, content in request["files"].items()})
    findings = machine.check(plan)
    findings.raise_errors()
    leaving = [lease.id for lease in leases.live() if lease.group in request["leaving"]]
    leaving += [run.read_record().lease_id for run in _leftovers(plan, request)]
    held, free = displacement.split_leases([*leaving, *_lingering(plan, request)])
    chosen = placement.place(plan, held, free, os.environ, request.get("promised", ()))
    engine = _engine(plan)
    files = diff.engine_facts(engine)["engine files"]
    build = f"{engine['version']} ({storage.digest(files)[:12]})" if files else ""
    return {"port": chosen.port, "warnings": [finding.message for finding in findings], "build": build}


def _engine(plan: Plan) -> Json:
    """As installed on this node. An image needs no asking, since its id is the same on all."""
    return provenance.of_engine(plan.location.inspect()) if plan.ranks and not plan.container else {}


def _lingering(plan: Plan, request: Json) -> list[str]:
    """Leases that this name keeps through a restart, with no process behind them."""
    own = [
        lease for lease in leases.live() if lease.name == plan.name and lease.group not in request.get("siblings", ())
    ]
    return [lease.id for lease in own if not any(holder.alive for holder in lease.holders)]


def _tombstone(part: Run) -> Path:
    """A stop travels on a connection of its own, and can overtake the start."""
    return storage.state_dir() / "cancelled" / part.id


def _refuse_cancelled(part: Run) -> None:
    if _tombstone(part).exists():
        _tombstone(part).unlink()
        raise LaunchError("it was stopped before it began")


def run(request: Json) -> None:
    """Start the part unless it has been, then report its status and log until it ends."""
    part = Run(request["part_id"])
    _refuse_cancelled(part)
    if request["is_new"] and not part.exists:
        _start(part, request)
    elif not part.exists:
        raise NotRunning("the node no longer knows this run")
    adoption.adopt(part, needs_secrets=False)
    if not request.get("is_ahead") and part.read_status().is_ahead:
        control.ask(part, "go")
    signal.signal(signal.SIGTERM, lambda *_: adoption.tell(part, "stop", now=True, why="stopped by SIGTERM"))
    offset, told = request["offset"], None
    hidden = [*secrets.parts(request["secrets"]), *secrets.in_environment(os.environ)]
    facts = {key: part.record[key] for key in ("host", "driver", "gpu_details", "engine")}

    def report(status: Status) -> None:
        nonlocal offset, told
        log = b""
        with suppress(FileNotFoundError), part.log(part.plan.programs[0].name).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            offset = max(offset if offset <= size else 0, size - _LOG_BYTES_A_REPLY)  # of a flood, the newest
            log = os.pread(file.fileno(), _LOG_BYTES_A_REPLY, offset)
        if not status.has_ended and len(log) < _LOG_BYTES_A_REPLY:
            log = log[: max(log.rfind(b"\n"), log.rfind(b"\r")) + 1]
        offset += len(log)
        if log or status != told:
            text = secrets.redact(log.decode(errors="replace"), hidden)
            reply(result={"status": status.to_json(), "machine": facts, "log": text, "offset": offset})
            told = status
        elif _is_hung_up():
            raise BrokenPipeError

    report(waiting.wait(part, lambda status: False, report))


def _is_hung_up() -> bool:
    poll = select.poll()
    poll.register(sys.stdout, select.POLLERR | select.POLLHUP)
    return bool(poll.poll(0))


def _start(part: Run, request: Json) -> None:
    plan = storage.decode(Plan, request["plan"])
    machine.check(plan).raise_errors()
    facts = {key: request[key] for key in ("lease_id", "group", "origin", "measured", "lingers")}
    facts |= {"verb": "part", "engine": _engine(plan)}
    wanted = Request(plan, request["secrets"], {**os.environ, **plan.inherited}, facts)
    leftovers, is_ahead = _leftovers(plan, request), request.get("is_ahead", False)
    serving = [old for old in leftovers if is_ahead and not old.read_status().is_ahead]
    _refuse_cancelled(part)  # after the listing: a part that has been stopped may have a successor among them
    for old in (old for old in leftovers if old not in serving):
        if adoption.adopt(old, needs_secrets=False):
            adoption.tell(old, "stop", now=True, why="left over")
            waiting.until_ended(old)
    for old in serving:
        with suppress(LaunchError):  # without its notes, a standby only has less of a head start
            control.ask(old, "learn")
    with intent.lock():
        _refuse_cancelled(part)
        if is_ahead:
            start.record(wanted, part, _place_ahead(wanted, serving, request), is_ahead=True)
        else:
            for lease_id in set(_lingering(plan, request)) - {request["lease_id"]}:
                leases.release(lease_id)
            start.create(wanted, part, [])
        spawn(part, wanted.secrets, wanted.environ)


def _place_ahead(wanted: Request, serving: list[Run], request: Json) -> placement.Placement:
    """Where it will go once the part before it has ended. It takes no lease until then."""
    if own := [old for old in serving if old.read_record().lease_id == request["lease_id"]]:
        return own[-1].placement
    leaving = [lease.id for lease in leases.live() if lease.group in (request["group"], *request["replaces"])]
    return placement.place(wanted.plan, *displacement.split_leases(leaving), wanted.environ)


def stop(request: Json) -> None:
    part = Run(request["part_id"])
    with intent.lock():
        if not part.exists:
            storage.write_text(_tombstone(part), "")
            return
    if adoption.adopt(part, needs_secrets=False):
        adoption.tell(part, "stop", request["now"])
        waiting.until_ended(part)


def release(request: Json) -> None:
    leases.release(request["lease_id"])
    prune.prune(keep=_PARTS_KEPT)


VERBS: dict[str, Callable[[Json], Any]] = {
    verb.__name__: verb for verb in (inspect, boot, read, deep, fetch, read_ahead, check, run, stop, release)
}


def main() -> None:
    os.environ["LAUNCH_STATE"] = str(storage.make_dir(storage.state_dir() / "node"))
    request = json.loads(sys.stdin.readline())
    with suppress(BrokenPipeError):
        try:
            if request["version"] != __version__ and request["do"] == "check":
                raise ConfigError(f"it has launcher {__version__}, and this machine {request['version']}. Upgrade it.")
            result = VERBS[request["do"]](request)
            if request["do"] != "run":
                reply(result=result)
        except (LaunchError, PermissionError) as error:
            reply(error=str(error), code=getattr(error, "code", 1))
    os._exit(0)


if __name__ == "__main__":
    main()
