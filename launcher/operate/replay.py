"""A recorded Plan, held against the machine as it is now."""

import re
import socket
from contextlib import suppress
from dataclasses import replace

from launcher.errors import LaunchError, Say
from launcher.host import gpus
from launcher.lifecycle.request import Request
from launcher.plan import weights
from launcher.plan.compose import checked_name
from launcher.state import diff, runs
from launcher.state.runs import Run

_MOST_TOLD = 40


def prepared(text: str, name: str, is_strict: bool, say: Say) -> Request:
    run = runs.find(text)
    request, source = request_for(run, name), run.plan.source
    say(f"{request.plan.name}: the Plan of run {run.id}, from root {source.root}, site {source.site_name}")
    changed = differences(run, request)
    for change in changed[:_MOST_TOLD]:
        say(f"  {change.section}, {change.name}: {_short(change.a)} -> {_short(change.b)}")
    if len(changed) > _MOST_TOLD:
        say(f"  and {len(changed) - _MOST_TOLD} more")
    if changed and is_strict:
        raise LaunchError("Not started, since --strict allows no difference.")
    return request


def _short(value: object) -> str:
    return "(absent)" if value is None else re.sub(r"\b([0-9a-f]{12})[0-9a-f]{52}\b", r"\1", str(value))


def request_for(run: Run, name: str = "") -> Request:
    request = Request.again(run, "replay")
    return replace(request, plan=replace(request.plan, name=checked_name(name))) if name else request


def differences(run: Run, request: Request) -> list[diff.Difference]:
    """Return the differences of what a Plan does not fix: the installed engine, the model's files and the machine."""
    whole, plan = run.whole(), request.plan
    then = diff.engine_facts(whole["engine"]) | {"machine": {"host": whole["host"], "driver": whole["driver"]}}
    now = diff.engine_facts(request.facts["engine"])
    now["machine"] = {"host": socket.gethostname()}
    with suppress(LaunchError):
        present = {gpu.name for gpu in gpus.discover()} if whole["gpu_details"] else set()
        now["machine"]["driver"] = gpus.driver_version() if whole["driver"] else None
        for gpu in whole["gpu_details"]:
            then["machine"]["GPU"] = gpu["name"]
            now["machine"]["GPU"] = gpu["name"] if gpu["name"] in present else ", ".join(present) or None
    if whole.get("model_revision") and not plan.remote and not plan.ranks[0].model_pin:
        then["model"] = {"revision": whole["model_revision"]}
        now["model"] = {"revision": weights.revision(plan, request.environ)}
    return diff.compare(then, now)
