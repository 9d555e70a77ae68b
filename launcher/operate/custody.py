"""Taking charge of a run whose supervisor is gone, frozen or old, and waiting on a run."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from launcher import __version__, units
from launcher.errors import Busy, ConfigError, LaunchError
from launcher.host import containers, leases, processes
from launcher.operate import intent
from launcher.plan import recovery
from launcher.plan.invocation import invocation
from launcher.plan.model import ENGINE
from launcher.records.journal import Journal
from launcher.records.runs import ENDED, SERVING, Run, identity
from launcher.storage import Json
from launcher.supervise import control
from launcher.supervise.spawn import spawn

Progress = Callable[[Json], None]
_MOST_ADOPTIONS = 3


def tend(run: Run, upgrade: bool = False, needs_secrets: bool = True) -> bool:
    """Whether the run is live. If so, it has a supervisor that answers. Call it under the lock."""
    if (status := run.status())["state"] in ENDED:
        return False
    supervisor = identity(status.get("supervisor"))
    is_ours = os.getuid() in (0, run.record["uid"])
    # One in the foreground belongs to systemd or Slurm, and is upgraded by restarting that.
    is_old = upgrade and is_ours and status.get("launcher_version") != __version__ and not run.record.get("foreground")
    if supervisor and supervisor.alive and not supervisor.frozen and not is_old and control.ask(run, "status"):
        return True
    if (status := run.status())["state"] in ENDED:
        return False
    known = [processes.Identity(**member) for entry in status["processes"] for member in entry.get("family", ())]
    known += filter(None, (identity(entry.get("identity")) for entry in status["processes"]))
    survivors = processes.family(run.marker, known)
    if not is_ours and (survivors or run.plan.remote or (supervisor and supervisor.alive)):
        raise Busy(
            f"The supervisor of {status['name']} is gone or stuck, and only {run.record['user']} or root can take over."
        )
    secrets, environ = still_in_use(run, needs_secrets and bool(survivors or run.plan.remote))
    if supervisor and supervisor.alive:
        supervisor.signal(signal.SIGKILL)
        wait_for_exit(supervisor)
        survivors = processes.family(run.marker, known)
    if survivors or any(entry.get("part_id") for entry in status["processes"]):
        spawn(run, secrets, environ, is_adoption=True)
        return True
    _close(run, run.status())
    return False


def still_in_use(run: Run, needs_secrets: bool = True) -> tuple[dict[str, str], dict[str, str]]:
    """The secrets and environment of the run's live processes, else what can be found again."""
    plan, found, environ = run.plan, dict[str, str](), recovery.environment(run.plan)
    for program, entry in zip(plan.programs, run.status()["processes"], strict=False):
        leader = identity(entry.get("identity"))
        if leader and leader.stat() and (seen := processes.environment(leader.pid)):
            mine = [secret for secret in plan.secrets if secret.program in ("", program.name)]
            found |= {secret.key: seen[secret.variable] for secret in mine if secret.variable in seen}
            ours = {*invocation(plan, program, run.placement, run.dir, seen).env, *(secret.variable for secret in mine)}
            environ = {name: value for name, value in seen.items() if name not in ours} | plan.inherited
    try:
        return recovery.secret_values(plan, found), environ
    except ConfigError:
        if needs_secrets:
            raise
        return dict.fromkeys((secret.key for secret in plan.secrets), "") | found, environ


def _close(run: Run, status: Json) -> None:
    """Nothing of it lives, as after a reboot."""
    if status["state"] in ENDED:
        return
    if run.plan.container and not run.plan.remote:
        run.plan.container.remove(containers.run_label(run.id))
    was_asked = status["state"] == "stopping" and not status.get("failing")
    ending = (
        {"state": "stopped"} if was_asked else {"state": "failed", "reason": "its supervisor and processes are gone"}
    )
    journal = Journal(run)
    journal.add("state", previous=status["state"], **ending)
    journal.flush()
    leases.release(run.record["lease_id"])
    with suppress(OSError):
        run.write_status(
            status | ending | {"is_lost": not status.get("failing"), "processes": [], "ended_at": units.timestamp()}
        )


def tell(run: Run, do: str, now: bool = False, why: str = "") -> Json | None:
    verb = {"stop": "stopped", "restart": "restarted", "abandon": "abandoned"}[do]
    return control.ask(run, do, timeout=120, now=now, reason=why or f"{verb} by {processes.user_name()}")


def wait_for_exit(process: processes.Identity, patience: float = 10) -> None:
    deadline = time.monotonic() + patience
    while process.alive and time.monotonic() < deadline:
        time.sleep(0.005)


def wait(run: Run, is_settled: Callable[[Json], bool], progress: Progress = lambda status: None) -> Json:
    """Until the run has settled or ended. A supervisor that dies meanwhile is replaced."""
    for _ in range(_MOST_ADOPTIONS):
        for status in control.follow(run, every=0.25):
            progress(status)
            if status["state"] in ENDED:
                wait_for_exit(processes.Identity(**status["supervisor"]))
            if status["state"] in ENDED or is_settled(status):
                return status
        with intent.lock():
            if not tend(run, needs_secrets=False):
                return run.status()
    raise LaunchError(f"The supervisor keeps dying. See {run.log('supervisor')}.")


def wait_until_up(run: Run, progress: Progress = lambda status: None, after_restarts: int = -1) -> Json:
    def is_settled(status: Json) -> bool:
        # An adopted run is still called ready for a moment, while its engine is found dead or asked for on a node.
        engine = [entry for entry in status["processes"] if entry["name"] == ENGINE and entry["state"] == "ready"]
        is_confirmed = bool(engine) and (bool(engine[0]["pid"]) or status["state"] == "degraded")
        is_up = status["state"] in SERVING and is_confirmed and status["restarts"] > after_restarts
        return is_up or bool(status.get("waiting"))

    return wait(run, is_settled, progress)


def wait_until_ended(run: Run, progress: Progress = lambda status: None) -> Json:
    status = wait(run, lambda status: status["state"] == "stopping" and bool(status.get("waiting")), progress)
    if status["state"] not in ENDED and control.ask(run, "status"):
        raise Busy(
            f"{status['name']} is still stopping: {status.get('phase')}. To give up on that: launch stop --abandon"
        )
    return status
