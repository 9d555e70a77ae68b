"""Taking charge of a run whose supervisor is gone, frozen or old."""

import itertools
import os
import signal
import time
from contextlib import suppress
from dataclasses import replace

from launcher import __version__, storage, units
from launcher.errors import Busy, ConfigError, Damaged
from launcher.host import containers, leases, processes
from launcher.host.processes import Identity
from launcher.lifecycle import repair
from launcher.lifecycle.spawn import spawn
from launcher.plan import recovery, secret_flags
from launcher.plan.invocation import container_name, invocation
from launcher.state.runs import Journal, Run
from launcher.state.status import Cause, State, Status
from launcher.supervise import control

Credentials = tuple[dict[str, str], dict[str, str]]  # The pair holds the secrets and the environment.
_LOCK_PATIENCE = 60  # Another adoption may be waiting for a supervisor's answer, and then for its end.


def adopt(run: Run, upgrade: bool = False, needs_secrets: bool = True) -> bool:
    """See that a run has a supervisor that answers, or record its end. Returns whether it is live."""
    with suppress(Damaged):
        if (status := run.read_status()).has_ended or _is_supervised(run, status, upgrade):
            return not status.has_ended
    with storage.locked(run.dir, patience=_LOCK_PATIENCE):
        status = repair.readable_status(run)
        if status.has_ended or _is_supervised(run, status, upgrade):
            return not status.has_ended
        return _take_over(run, needs_secrets)


def _is_ours(run: Run) -> bool:
    return os.getuid() in (0, run.read_record().uid)


def _is_supervised(run: Run, status: Status, upgrade: bool) -> bool:
    # One in the foreground belongs to systemd or Slurm, and is upgraded by restarting that.
    if upgrade and status.launcher_version != __version__ and _is_ours(run) and not run.read_record().foreground:
        return False
    supervisor = status.supervisor
    return bool(supervisor and supervisor.alive and not supervisor.frozen and control.ask(run, "status"))


def survivors(run: Run, status: Status) -> list[Identity]:
    known = (member for entry in status.processes for member in (entry.identity, *entry.family) if member)
    return processes.family(run.marker, known)


def _take_over(run: Run, needs_secrets: bool) -> bool:
    if (status := run.read_status()).has_ended:
        return False
    supervisor = status.supervisor if status.supervisor and status.supervisor.alive else None
    may_serve = bool(survivors(run, status) or run.plan.remote)
    if not _is_ours(run) and (may_serve or supervisor):
        owner = run.read_record().user
        raise Busy(f"The supervisor of {status.name} is gone or stuck, and only {owner} or root can take over.")
    secrets, environ = still_in_use(run, needs_secrets and may_serve)
    if supervisor:
        supervisor.signal(signal.SIGKILL)
        wait_for_exit(supervisor)
    if (status := run.read_status()).has_ended:
        return False
    if survivors(run, status) or any(entry.part_id for entry in status.processes):
        spawn(run, secrets, environ, is_adoption=True)
        return True
    close(run, status)
    return False


def still_in_use(run: Run, needs_secrets: bool = True) -> Credentials:
    """Return the secrets and environment of the run's live processes, else what can be found again."""
    plan, found, environ = run.plan, dict[str, str](), recovery.environment(run.plan)
    status = run.read_status()
    for program in plan.programs:
        # A standby has the same secrets, and may be all that is left.
        entries = (entry for entry in (*status.processes, *status.standby_processes) if entry.name == program.name)
        leader = next((entry.identity for entry in entries if entry.identity and entry.identity.stat()), None)
        if leader and (seen := processes.environment(leader.pid)):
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


def close(run: Run, status: Status) -> None:
    """Record the end of a run of which nothing lives, as after a reboot."""
    if run.plan.container and not run.plan.remote:
        run.plan.container.remove(containers.run_label(run.id))
    for rank, slot in itertools.product(run.plan.ranks, (0, 1)):
        secret_flags.remove_file(container_name(run.dir, rank, slot))
    ended = replace(status, state=State.FAILED, processes=(), ended_at=units.timestamp())
    if status.state is State.STOPPING and not status.failing:
        ended = replace(ended, state=State.STOPPED)
    elif not status.failing:
        ended = replace(ended, reason="its supervisor and processes are gone", cause=Cause.LOST, is_lost=True)
    journal = Journal(run)
    journal.add("state", previous=status.state, state=ended.state, reason=ended.reason)
    journal.flush()
    leases.release(run.read_record().lease_id)
    with suppress(OSError):
        run.write_status(ended)


def tell(run: Run, do: str, now: bool = False, why: str = "", no_verify: bool = False) -> storage.Json | None:
    """Return None where no supervisor answers."""
    verb = {"stop": "stopped", "restart": "restarted", "abandon": "abandoned"}[do]
    timeout = 120 if do == "restart" else 10  # A restart is checked first.
    reason = why or f"{verb} by {processes.user_name()}"
    return control.ask(run, do, timeout=timeout, now=now, reason=reason, no_verify=no_verify)


def wait_for_exit(process: Identity, patience: float = 15) -> None:
    deadline = time.monotonic() + patience
    while process.alive and time.monotonic() < deadline:
        time.sleep(0.005)
