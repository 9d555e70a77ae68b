"""Paging: the one way in, for supervisors, commands and sweeps."""

import os
import shlex
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from launcher import storage, units
from launcher.config import secrets
from launcher.errors import LaunchError
from launcher.host.processes import MARKER, Identity
from launcher.notify import alarms, messages, store
from launcher.notify.alarms import Alarm, Kind
from launcher.plan.model import Plan
from launcher.records.runs import Run

LOST_URLS = f"{secrets.NOTIFY} came from --set or a shell, and was not found again. Put it in a file"


def is_wanted(plan: Plan) -> bool:
    return any(secret.key == secrets.NOTIFY for secret in plan.secrets)


def page(
    kind: Kind,
    plan: Plan,
    cause: str,
    *,
    run_id: str = "",
    name: str = "",
    command: str = "",
    secret_values: Mapping[str, str] | None = None,
) -> Identity | None:
    """Tell LAUNCH_NOTIFY, unless it knows already. Returns at once, with the process that delivers; never raises."""
    if not is_wanted(plan) and not (secret_values or {}).get(secrets.NOTIFY):
        return None
    name, values = name or plan.name, secret_values or found_again(plan)
    replica = None if kind is Kind.ROLLED_BACK else _replica(run_id)
    if not (urls := values.get(secrets.NOTIFY)):
        store.note_delivery(name, 1, LOST_URLS)
        return None
    with store.turn(store.folder(name)):
        before, now = standing(name, replica), time.time()
        alarm, is_news = alarms.decide(before, kind, now, plan.policy.stable_after)
        if not is_news:
            return None
        if kind is Kind.RECOVERED:
            cause = f"{cause} The first page was {units.span(max(0, now - before.since))} ago."
        command = _with_state_folder(command or f"launch incident {run_id or name}")
        subject = name if replica is None else f"{name} (replica {replica})"
        message = messages.write(kind, subject, secrets.redact(cause, values.values()), command)
        try:
            courier = _dispatch(name, urls, message)
        except OSError as error:
            store.note_delivery(name, 1, f"no process could be started to deliver them: {error}")
            return None
        with suppress(OSError):
            storage.write_json(_alarm_path(name, replica), alarm)
    return courier


def standing(name: str, replica: int | None) -> Alarm:
    with suppress(*store.UNREADABLE):
        return storage.decode(Alarm, storage.read_json(_alarm_path(name, replica)))
    return Alarm()


def _alarm_path(name: str, replica: int | None) -> Path:
    """One for each replica, so that a sound one never passes for the recovery of another."""
    return store.folder(name) / f"alarm-{replica or 0}.json"


def _replica(run_id: str) -> int | None:
    with suppress(*store.UNREADABLE):
        if run_id and (run := Run(run_id)).setup.replicas > 1:
            return run.read_record().replica
    return None


def found_again(plan: Plan) -> dict[str, str]:
    """Those of a stored Plan's secrets that can be found. One that is gone must not silence a page."""
    from launcher.plan.recovery import secret_values

    values: dict[str, str] = {}
    for secret in plan.secrets:
        with suppress(LaunchError, OSError):
            values |= secret_values(replace(plan, secrets=(secret,)))
    return values


def _with_state_folder(command: str) -> str:
    """Whoever is paged has another shell than the one that started the run."""
    folder = storage.state_dir()
    is_default = folder == Path("~/.local/state/launch").expanduser()
    return command if is_default else f"LAUNCH_STATE={shlex.quote(str(folder))} {command}"


def _dispatch(name: str, urls: str, message: messages.Message) -> Identity:
    """Its own session and marker let it outlive the run whose end it reports."""
    courier = subprocess.Popen(
        [sys.executable, "-P", "-m", "launcher.notify.courier"],
        env=os.environ | {MARKER: "courier", "LAUNCH_STATE": str(storage.state_dir())}, cwd="/",
        stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True,
    )  # fmt: skip
    assert courier.stdin
    with courier.stdin:
        courier.stdin.write(storage.to_json({"name": name, "urls": urls, "message": message}).encode())
    return Identity.of(courier.pid)
