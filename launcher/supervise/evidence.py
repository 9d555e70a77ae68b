"""What a failure looked like, saved before the restart destroys it."""

import re
import signal

from launcher import storage, units
from launcher.engines.diagnosis import KILLED, Diagnosis
from launcher.engines.registry import is_routine
from launcher.errors import Busy
from launcher.host import processes
from launcher.state.runs import new_id
from launcher.state.status import Cause
from launcher.storage import Json
from launcher.supervise.context import Context
from launcher.supervise.process import lifetime
from launcher.supervise.process.cores import Death
from launcher.supervise.programs.child import Failure
from launcher.supervise.programs.group import Group

KEPT = 20
_TAIL_BYTES, _START_BYTES = 2**15, 2**20
_LOOKED_THROUGH = 2**18
_OUT_OF_MEMORY = KILLED._replace(
    advice="The host ran out of memory. Free some, or raise the container's or job's limit."
)
_KILLED_OTHERWISE = Diagnosis("", "Somebody sent that signal, or a daemon such as earlyoom or systemd-oomd did.")


def explain(context: Context, group: Group, failure: Failure) -> Json:
    """Return the status fields that say why, with the cause out of the failing program's log."""
    child, has_served = group.children.get(failure.program), context.current.is_serving
    reason, cause, found = str(failure), failure.cause, Diagnosis("")
    # A program that has served has logged other people's errors too, and its last line is seldom the cause.
    log = child.log.tail(_TAIL_BYTES if has_served else _START_BYTES) if child else ""
    engine = context.plan.kind
    has_ended_itself = bool(engine.self_kill_pattern and re.search(engine.self_kill_pattern, log))
    if child and (failure.signal != signal.SIGKILL or has_ended_itself):
        found = engine.diagnose(log)
    if has_ended_itself and found.is_error:
        reason, cause = f"{failure.program} ended after an error", Cause.EXITED
    elif death := _fatal_death(context, failure):
        reason, cause = str(death), Cause.KILLED if death.signal or death.is_oom else Cause.EXITED
        if death.is_oom:
            found = _OUT_OF_MEMORY
        elif death.signal == signal.SIGKILL and (has_served or not found.is_error or found.advice == KILLED.advice):
            # At a start, an error outranks this, since the server kills a core that has failed.
            found = _KILLED_OTHERWISE
    elif failure.signal == signal.SIGKILL and child and not child.program.node and context.cores.oom_killer_struck():
        reason, found = f"{reason}, from the kernel's OOM killer", _OUT_OF_MEMORY
    if found.cause and (found.is_error or not has_served) and child and not child.program.node:  # A node adds its own.
        reason += f": {found.cause}"
    return {
        "reason": context.redact(reason),
        "cause": Cause.BUSY if found.may_pass else cause,
        "advice": failure.advice or found.advice,
        "keys": tuple(dict.fromkeys(found.keys)),
        "log": str(context.run.log(failure.program or (context.plan.ranks or context.plan.programs)[0].name)),
        "code": Busy.code if found.may_pass else failure.code,
    }


def _fatal_death(context: Context, failure: Failure) -> Death | None:
    """Return the end of a core, if the failure follows from it."""
    death = context.cores.first_death()
    is_cause = death and death.program == failure.program and not (death.was_asked_for or failure.signal)
    return death if is_cause else None


async def collect(context: Context, group: Group, reason: str, advice: str = "", program: str = "") -> None:
    folder = context.run.dir / "evidence"
    logs = {name: child.log.tail(_LOOKED_THROUGH) for name, child in group.children.items()}
    tree = await lifetime.in_thread(lambda: [processes.stat(member.pid) for member in group.members()])
    evidence = {
        "at": units.timestamp(),
        "reason": reason,
        "advice": advice,
        "program": program,
        "processes": [entry._asdict() for entry in tree if entry],
        **await context.driver.snapshot(),
        "metrics": context.last_metrics,
        "host_memory": context.current.host_memory,
    }

    def write() -> None:
        tails = {name: _what_matters(log) for name, log in logs.items()}
        storage.write_json(folder / f"{new_id()}.json", evidence | {"logs": tails}, durable=False)
        for old in sorted(folder.glob("*.json"))[:-KEPT]:
            old.unlink()

    context.on_disk(write)


def _what_matters(log: str) -> list[str]:
    return "\n".join(line for line in log.splitlines() if not is_routine(line))[-_TAIL_BYTES:].splitlines()
