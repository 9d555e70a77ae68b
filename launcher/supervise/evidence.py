"""What a failure looked like, saved before the restart destroys it."""

from contextlib import suppress

from launcher import storage, units
from launcher.engines.diagnosis import diagnose
from launcher.errors import Busy
from launcher.host import gpus, processes
from launcher.records.runs import SERVING, new_id
from launcher.storage import Json
from launcher.supervise.child import Failure
from launcher.supervise.context import Context
from launcher.supervise.group import Group

KEPT = 20
_TAIL_BYTES, _START_BYTES = 2**15, 2**20


def explain(context: Context, group: Group, failure: Failure) -> Json:
    """The status fields that say why, with the cause out of the failing program's log."""
    child = group.children.get(failure.program)
    has_served = context.status["state"] in SERVING
    # A program that has served has logged other people's errors too, and its last line is seldom the cause.
    log = child.log.tail(_TAIL_BYTES if has_served else _START_BYTES) if child else ""
    found = diagnose("" if "killed by signal 9" in str(failure) else log)
    reason = str(failure)
    if found.cause and (found.is_error or not has_served) and child and not child.program.node:  # a node adds its own
        reason += f": {found.cause}"
    return {
        "reason": context.redact(reason),
        "advice": found.advice,
        "keys": list(dict.fromkeys(found.keys)),
        "log": str(context.run.log(failure.program or "engine")),
        "code": Busy.code if found.may_pass else failure.code,
    }


def save(context: Context, group: Group, reason: str) -> None:
    folder = context.run.dir / "evidence"
    tree = filter(None, (processes.stat(member.pid) for member in group.members()))
    evidence = {
        "at": units.timestamp(),
        "reason": reason,
        "logs": {name: child.log.tail(_TAIL_BYTES).splitlines() for name, child in group.children.items()},
        "processes": [entry._asdict() for entry in tree],
        "gpus": gpus.refresh(context.placement.all_gpus),
        "gpu_telemetry": gpus.telemetry(context.placement.all_gpus),
        "metrics": context.last_metrics,
    }
    with suppress(OSError):
        storage.write_json(folder / f"{new_id()}.json", evidence, durable=False)
        for old in sorted(folder.glob("*.json"))[:-KEPT]:
            old.unlink()
