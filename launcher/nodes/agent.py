"""The launcher on another node: one request on stdin, replies on stdout.

A node runs its share of a Plan as an ordinary run, in the folder `node` of its state folder.
"""

import base64
import json
import os
import select
import signal
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from launcher import __version__, storage
from launcher.config import secrets
from launcher.engines.installation import fingerprint_path
from launcher.engines.location import Location
from launcher.errors import ConfigError, LaunchError, NotRunning
from launcher.host import leases
from launcher.host.processes import boot_id
from launcher.host.ssh import REPLY
from launcher.lifecycle import adoption, create, reservations, waiting
from launcher.lifecycle.request import Request
from launcher.lifecycle.spawn import spawn
from launcher.nodes.requests import Task
from launcher.plan import machine, placement
from launcher.plan.model import Plan
from launcher.state import diff, history, intent, provenance, runs
from launcher.state.runs import Run
from launcher.state.status import Status
from launcher.storage import Json
from launcher.supervise import control

_LOG_BYTES_A_REPLY = 2**20
_RUNS_KEPT = 50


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


def _leftovers(plan: Plan, request: Json) -> list[Run]:
    """Return earlier node runs of the same name from the same head, which it may have failed to reach."""
    found = []
    for run in runs.unfinished():
        with suppress(OSError, LaunchError):  # Another head's damaged node run must not block this one.
            record = run.read_record()
            is_namesake = (record.name, record.origin) == (plan.name, request["origin"])
            if is_namesake and record.group not in request.get("siblings", ()):
                found.append(run)
    return found


def check(request: Json) -> Json:
    plan = _staged(request)
    if plan.container and (here := replace(plan.container, image_id="").identify()) != plan.container.image_id:
        try:
            plan.container.identify()
        except ConfigError:
            raise ConfigError(
                f"{plan.container.image} is {here[:19]} here, but {plan.container.image_id[:19]} on rank 0."
            ) from None
    findings = machine.check(plan)
    findings.raise_errors()
    leaving = [lease.id for lease in leases.live() if lease.group in request["leaving"]]
    leaving += [run.read_record().lease_id for run in _leftovers(plan, request)]
    held, free = reservations.split_leases([*leaving, *_lingering(plan, request)])
    chosen = placement.place(plan, held, free, os.environ, request.get("promised", ()))
    engine = _engine(plan)
    files = diff.engine_facts(engine)["engine files"]
    build = f"{engine['version']} ({storage.digest(files)[:12]})" if files else ""
    return {
        "port": chosen.port,
        "role_ports": chosen.role_ports,
        "warnings": [finding.message for finding in findings],
        "build": build,
    }


def _engine(plan: Plan) -> Json:
    """Describe the engine as installed on this node. An image needs no asking, since its id is the same on all."""
    return provenance.of_engine(plan.location.inspect()) if plan.ranks and not plan.container else {}


def _lingering(plan: Plan, request: Json) -> list[str]:
    """Return leases that this name keeps through a restart, with no process behind them."""
    own = [
        lease for lease in leases.live() if lease.name == plan.name and lease.group not in request.get("siblings", ())
    ]
    return [lease.id for lease in own if not any(holder.alive for holder in lease.holders)]


def _tombstone(node_run: Run) -> Path:
    """A stop travels on a connection of its own, and can overtake the start."""
    return storage.state_dir() / "cancelled" / node_run.id


def _refuse_cancelled(node_run: Run) -> None:
    if _tombstone(node_run).exists():
        _tombstone(node_run).unlink()
        raise LaunchError("it was stopped before it began")


def run(request: Json) -> None:
    """Start the node run unless it has been, then report its status and log until it ends."""
    node_run = Run(request["part_id"])
    _refuse_cancelled(node_run)
    if request["is_new"] and not node_run.exists:
        _start(node_run, request)
    elif not node_run.exists:
        raise NotRunning("the node no longer knows this run")
    adoption.adopt(node_run, needs_secrets=False)
    if not request.get("is_ahead") and node_run.read_status().is_prewarming:
        control.ask(node_run, "go")
    signal.signal(signal.SIGTERM, lambda *_: adoption.tell(node_run, "stop", now=True, why="stopped by SIGTERM"))
    offset, told = request["offset"], None
    hidden = [*secrets.parts(request["secrets"]), *secrets.in_environment(os.environ)]
    facts = {key: node_run.record[key] for key in ("host", "driver", "gpu_details", "engine")}

    def report(status: Status) -> None:
        nonlocal offset, told
        log = b""
        with suppress(FileNotFoundError), node_run.log(node_run.plan.programs[0].name).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            # Of a flood, only the newest lines are sent.
            offset = max(offset if offset <= size else 0, size - _LOG_BYTES_A_REPLY)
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

    report(waiting.wait(node_run, lambda status: False, report))


def _is_hung_up() -> bool:
    poll = select.poll()
    poll.register(sys.stdout, select.POLLERR | select.POLLHUP)
    return bool(poll.poll(0))


def _start(node_run: Run, request: Json) -> None:
    plan = storage.decode(Plan, request["plan"])
    machine.check(plan).raise_errors()
    facts = {key: request[key] for key in ("lease_id", "group", "origin", "measured", "lingers")}
    facts |= {"verb": "part", "engine": _engine(plan), "terms": request.get("terms")}
    wanted = Request(plan, request["secrets"], {**os.environ, **plan.inherited}, facts)
    leftovers, is_prewarming = _leftovers(plan, request), request.get("is_ahead", False)
    serving = [old for old in leftovers if is_prewarming and not old.read_status().is_prewarming]
    _refuse_cancelled(node_run)  # Only now, since a stopped run may have a successor in that list.
    for old in (old for old in leftovers if old not in serving):
        if adoption.adopt(old, needs_secrets=False):
            adoption.tell(old, "stop", now=True, why="left over")
            waiting.until_ended(old)
    for old in serving:
        with suppress(LaunchError):  # Without its import trace, a standby only has less of a head start.
            control.ask(old, "learn")
    with intent.lock():
        _refuse_cancelled(node_run)
        if is_prewarming:
            create.record(wanted, node_run, _place_prewarming(wanted, serving, request), is_prewarming=True)
        else:
            for lease_id in set(_lingering(plan, request)) - {request["lease_id"]}:
                leases.release(lease_id)
            create.create(wanted, node_run, [])
        spawn(node_run, wanted.secrets, wanted.environ)


def _place_prewarming(wanted: Request, serving: list[Run], request: Json) -> placement.Placement:
    """Return where it will go once the node run before it has ended. It takes no lease until then."""
    if own := [old for old in serving if old.read_record().lease_id == request["lease_id"]]:
        return own[-1].placement
    leaving = [lease.id for lease in leases.live() if lease.group in (request["group"], *request["replaces"])]
    return placement.place(wanted.plan, *reservations.split_leases(leaving), wanted.environ)


def stop(request: Json) -> None:
    node_run = Run(request["part_id"])
    with intent.lock():
        if not node_run.exists:
            storage.write_text(_tombstone(node_run), "")
            return
    if adoption.adopt(node_run, needs_secrets=False):
        adoption.tell(node_run, "stop", request["now"])
        waiting.until_ended(node_run)


def verify(request: Json) -> Json | None:
    return control.ask(Run(request["part_id"]), "verify", request["patience"], checks=request["checks"])


def release(request: Json) -> None:
    leases.release(request["lease_id"])
    history.prune(keep=_RUNS_KEPT)


def _perform(task: Task, request: Json) -> Json:
    plan = _staged(request)
    return {"done": task.do(plan, request["secrets"], lambda note: reply(result={"say": note}))}


def _staged(request: Json) -> Plan:
    """Return the request's Plan, with its overlay copied to this node."""
    plan = storage.decode(Plan, request["plan"])
    if plan.overlay:
        plan.overlay.stage({target: base64.b64decode(content) for target, content in request["files"].items()})
    return plan


def serve(tasks: Iterable[Task]) -> None:
    """Answer the request on standard input, and exit."""
    verbs: dict[str, Callable[[Json], Any]] = {task.verb: partial(_perform, task) for task in tasks}
    verbs |= {verb.__name__: verb for verb in (inspect, boot, read, check, run, stop, verify, release)}
    os.environ["LAUNCH_STATE"] = str(storage.make_dir(storage.state_dir() / "node"))
    request = json.loads(sys.stdin.readline())
    with suppress(BrokenPipeError):
        try:
            if request["version"] != __version__ and request["do"] == "check":
                raise ConfigError(f"it has launcher {__version__}, and this machine {request['version']}. Upgrade it.")
            result = verbs[request["do"]](request)
            if request["do"] != "run":
                reply(result=result)
        except (LaunchError, PermissionError) as error:
            reply(error=str(error), code=getattr(error, "code", 1))
    os._exit(0)
