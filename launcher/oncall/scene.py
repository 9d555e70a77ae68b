"""The scene of an incident: the failing program's log, the GPUs, and what became of the requests."""

from contextlib import suppress
from dataclasses import asdict

from launcher import storage, units
from launcher.door import history
from launcher.errors import LaunchError
from launcher.host import gpus
from launcher.oncall import log_reading
from launcher.oncall.incident import Incident
from launcher.plan.model import ENGINE
from launcher.records.runs import DOOR_DIED
from launcher.records.status import HostMemory
from launcher.storage import Json

_LOG_LINES = 400


def log_lines(incident: Incident) -> tuple[str, list[str]]:
    """The program, and the end of its log: as it was saved at the failure, or else as it is."""
    if evidence := incident.evidence:
        program = evidence.get("program") or ENGINE
        return program, log_reading.each_traceback_once(log_reading.choose(evidence.get("logs", {}).get(program, ())))
    program, path = ENGINE, incident.run.log(ENGINE)
    if incident.episode and incident.episode.first_failure.state == DOOR_DIED:
        program, path = "door", history.log_path(incident.run.read_record().door_port)
    with suppress(OSError), path.open(errors="replace") as log:
        return program, log_reading.each_traceback_once(log_reading.choose(log, _LOG_LINES))
    return program, []


def memory_lines(incident: Incident) -> list[str]:
    saved = (incident.evidence or {}).get("host_memory")
    readings = {
        "before the failure": storage.decode(HostMemory, saved) if saved else None,
        "now": incident.now.host_memory if incident.now.is_serving else None,
    }
    return [f"{when:<19} {one.in_words()}  {one.node}" for when, one in readings.items() if one]


def requests(incident: Incident) -> str:
    if port := incident.run.read_record().door_port:
        start, end = incident.span
        seen = history.between(port, start - 1, end + 1)
        waited = f"{seen.waited} waited, for up to {seen.longest_wait:.1f}s" if seen.waited else "none waited"
        return f"{seen.failed} at the door; {waited}"
    if not incident.downtime:
        return "not counted without a door"
    metrics = (incident.evidence or {}).get("metrics", {})
    in_flight = metrics.get("running", 0) + metrics.get("waiting", 0)
    counted = f" ({in_flight:g} at the last look)" if "running" in metrics else ""
    return f"those in flight{counted}, and all that came during the downtime; only a door counts them"


def gpu_lines(incident: Incident) -> list[str]:
    run = incident.run
    lines = [f"at the failure  {_gpu(gpu)}" for gpu in (incident.evidence or {}).get("gpus", ())]
    if used := run.placement.all_gpus:
        try:
            lines += [f"now             {_gpu(asdict(gpu))}" for gpu in gpus.refresh(used)]
            lines.append(f"driver          {run.read_record().driver} at the start, {gpus.driver_version()} now")
        except LaunchError as error:
            lines.append(f"now             {error}")
    return lines + [f"Xid {event['xid']} at {event['at']}" for event in run.events() if "xid" in event]


def _gpu(gpu: Json) -> str:
    facts = [gpu["unusable"], f"{len(gpu['pids'])} processes"]
    if gpu["total"]:
        facts.append(f"{units.gib(gpu['total'] - (gpu['free'] or 0))} of {units.gib(gpu['total'])} in use")
    return f"GPU {gpu['index']} ({gpu['name']}): {', '.join(filter(None, facts))}"
