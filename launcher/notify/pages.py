"""Paging: the one way in, for supervisors, commands and sweeps."""

import os
import shlex
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from launcher import storage, units
from launcher.config import secrets
from launcher.errors import LaunchError
from launcher.host.processes import MARKER, Identity
from launcher.notify import alarms, messages, outbox, store
from launcher.notify.alarms import Alarms, Kind, Notice, Origin
from launcher.plan.model import Plan
from launcher.plan.recovery import secret_values
from launcher.state.runs import Run

LOST_URLS = f"{secrets.NOTIFY} came from --set or a shell, and was not found again. Put it in a file"
_ALARMS = "alarms.json"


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
    name, values = name or plan.name, secret_values or recovered(plan)
    if not (urls := values.get(secrets.NOTIFY)):
        store.note_delivery(name, 1, LOST_URLS)
        return None
    origin, delivery = _origin(run_id), None
    with store.turn(name):
        before, now = told(name), time.time()
        after, notice = alarms.decide(before, kind, origin, now, plan.policy.stable_after, messages.new_key())
        if notice:
            if kind is Kind.RECOVERED:
                cause = f"{cause} The first page was {units.span(max(0, now - notice.since))} ago."
            elif notice.replicas and origin.replicas > 1:
                cause = f"{cause.rstrip('. ')}. Other replicas that fail with it send no page of their own."
            command = _with_state_folder(command or f"launch incident {run_id or name}")
            subject = _subject(name, notice.replicas, origin)
            message = messages.write(kind, subject, secrets.redact(cause, values.values()), command, notice.keys)
            try:
                delivery = _dispatch(name, urls, message, notice)
            except OSError as error:
                store.note_delivery(name, 1, f"no process could be started to deliver them: {error}")
                return None
        if after != before:
            store.save(name, _ALARMS, after)
    return delivery


def told(name: str) -> Alarms:
    return store.load(name, _ALARMS, Alarms)


def _origin(run_id: str) -> Origin:
    with suppress(*store.UNREADABLE):
        if run_id:
            record = (run := Run(run_id)).read_record()
            started = datetime.fromisoformat(record.started_at).timestamp()
            return Origin(record.replica, run.setup.replicas, started, record.verb == "ensure" or not _has_served(run))
    return Origin()


def _has_served(run: Run) -> bool:
    with suppress(*store.UNREADABLE):
        return bool(run.read_status().ready_at)
    return False


def _subject(name: str, replicas: tuple[int, ...], origin: Origin) -> str:
    if not replicas or origin.replicas == 1:
        return name
    return f"{name} ({'replica' if len(replicas) == 1 else 'replicas'} {', '.join(map(str, replicas))})"


def recovered(plan: Plan) -> dict[str, str]:
    """Return those of a stored Plan's secrets that can be found. One that is gone must not silence a page."""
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


def _dispatch(name: str, urls: str, message: messages.Message, notice: Notice) -> Identity:
    """Its own session and marker let it outlive the run whose end it reports."""
    delivery = subprocess.Popen(
        [sys.executable, "-P", "-m", "launcher.notify.courier"],
        env=os.environ | {MARKER: "courier", "LAUNCH_STATE": str(storage.state_dir())}, cwd="/",
        stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True,
    )  # fmt: skip
    identity = Identity.of(delivery.pid)
    outbox.add(name, outbox.Entry(identity, notice.keys, notice.replicas))  # The courier waits for its input till then.
    assert delivery.stdin
    with delivery.stdin:
        delivery.stdin.write(storage.to_json({"name": name, "urls": urls, "message": message}).encode())
    return identity
