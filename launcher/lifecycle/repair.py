"""Runs whose files are damaged or gone, known by the marker that their processes carry."""

import os
import signal
import time
from contextlib import suppress
from dataclasses import replace

from launcher.errors import Damaged
from launcher.host import processes
from launcher.host.processes import MARKER, Identity
from launcher.plan.invocation import place
from launcher.state.runs import Run
from launcher.state.status import Process, State, Status
from launcher.supervise import control


def readable_status(run: Run) -> Status:
    """A damaged status is written anew: as the supervisor tells it, or else from the processes that are there."""
    try:
        return run.read_status()
    except Damaged:
        answer = control.ask(run, "status")
        status = Status.from_json(answer) if answer else _rebuilt(run)
    run.write_status(status)
    return status


def _rebuilt(run: Run) -> Status:
    record, found = run.read_record(), []
    for program in run.plan.local:
        slots = [event["slot"] for event in run.events() if event.get("process") == program.name and "slot" in event]
        slot = slots[-1] if slots else 0
        if family := processes.family(run.marker + place(program, slot), ()):
            leader = min(family, key=lambda member: (member.started, member.pid))
            found.append(
                Process(program.name, "starting", leader.pid, identity=leader, family=tuple(family), slot=slot)
            )
    states = [event for event in run.events() if event.get("event") == "state"]
    ready_at = next((event["at"] for event in states if event["state"] == State.READY), None)
    status = Status(run.id, record.name, record.started_at, State.STARTING, url=run.placement.url, ready_at=ready_at)
    if states and not found and states[-1]["state"] in (State.STOPPED, State.FAILED):
        return replace(status, state=State(states[-1]["state"]), reason=states[-1].get("reason", ""))
    indices = tuple(gpu.index for gpu in run.placement.all_gpus)
    return replace(status, processes=tuple(found), gpus=indices, supervisor=supervisor_of(run))


def supervisor_of(run: Run) -> Identity | None:
    """Find the supervisor by the log that it has open, which it keeps even if that is deleted."""
    for entry in processes.table():
        with suppress(OSError):
            is_supervisor = processes.environment(entry.pid).get(MARKER) == "supervisor"
            if is_supervisor and f"/{run.id}/supervisor.log" in os.readlink(f"/proc/{entry.pid}/fd/1"):
                return Identity.of(entry.pid)
    return None


def stop_by_signal(run: Run, patience: float) -> None:
    """Stop a run without its files: the supervisor stops the run on SIGTERM, and what is left after that is killed."""
    supervisor = supervisor_of(run)
    known = processes.family(run.marker, filter(None, [supervisor]))
    if supervisor:
        supervisor.signal(signal.SIGTERM)
        supervisor.signal(signal.SIGCONT)
        deadline = time.monotonic() + patience
        while supervisor.alive and time.monotonic() < deadline:
            time.sleep(0.01)
    processes.kill_family(run.marker, known)
