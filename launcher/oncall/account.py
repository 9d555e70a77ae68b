"""An incident as Markdown, for a ticket. What programs and people wrote stands only in code blocks and spans."""

import re
import time
from contextlib import suppress
from dataclasses import asdict
from datetime import datetime

from launcher import storage, units
from launcher.config import secrets
from launcher.door import history
from launcher.errors import LaunchError
from launcher.host import gpus
from launcher.oncall import disclosure, log_reading
from launcher.oncall.events import in_words
from launcher.oncall.incident import Incident, seconds
from launcher.oncall.outages import Episode
from launcher.state import diff, provenance
from launcher.state.runs import DOOR_DIED, Run
from launcher.state.status import HostMemory
from launcher.storage import Json
from launcher.verify import results, wording

PRIVACY = "Secrets are masked, but logs may hold users' prompts and replies. Read this before you pass it on."
_ESCAPES = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_MOST_LINES = 40
_LOG_LINES = 400


def write(incident: Incident, for_bundle: bool = False) -> str:
    record = incident.run.read_record()
    sections = {
        "What happened": _block(_timeline(incident)),
        "First cause": _cause(incident),
        "What changed": _changes(incident, for_bundle),
        "GPUs": _block(gpu_lines(incident)) or "This run has none on this host.",
        "Host memory": _block(memory_lines(incident)),
        "What to try": "\n".join(f"- {step}" for step in _steps(incident)),
        "Earlier incidents": _block([_one_line(episode) for episode in reversed(incident.earlier[-5:])]),
    }
    parts = [f"# Incident: {_span(record.name)} on {_span(record.host)}", _summary(incident), f"> {PRIVACY}"]
    parts += [f"## {title}\n\n{text}" for title, text in sections.items() if text]
    return (
        secrets.redact("\n\n".join(parts), [value for run in incident.involved for value in disclosure.secrets_of(run)])
        + "\n"
    )


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(ticks) + 1 for ticks in re.findall("`+", text))])


def _span(text: object) -> str:
    line = " ".join(str(text).split())
    fence, pad = _fence(line, 1), " " if "`" in line else ""
    return f"{fence}{pad}{line}{pad}{fence}"


def _block(lines: list[str]) -> str:
    """Make a code block. Of too many lines, it keeps the first and the last."""
    if len(lines) > _MOST_LINES:
        half = _MOST_LINES // 2
        lines = [*lines[:half], f"… {len(lines) - _MOST_LINES} more lines …", *lines[-half:]]
    text = _ESCAPES.sub("", "\n".join(line.rstrip()[:1000] for line in lines))
    return f"{_fence(text, 3)}text\n{text}\n{_fence(text, 3)}" if lines else ""


def _clock(moment: float) -> str:
    return datetime.fromtimestamp(moment).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")


def _duration(length: float) -> str:
    return f"{length:.1f}s" if length < 10 else units.span(length)


def _one_line(episode: Episode) -> str:
    length = episode.until(time.time()) - episode.start
    return f"{_clock(episode.start)}  {_duration(length)}  {episode.first_failure.reason}"


def _summary(incident: Incident) -> str:
    run, episode, now = incident.run, incident.episode, incident.now
    record = run.read_record()
    facts = {"Now": f"{now.state}{f', {_span(now.reason)}' if now.reason else ''} (run {now.run_id})"}
    if episode:
        ending = f"{_clock(episode.end.at)}, {episode.end.state}" if episode.end else "not yet"
        facts |= {
            "Began": _clock(episode.start),
            "Ended": ending,
            "Downtime": _downtime(incident, episode),
            "Failed requests": requests(incident),
        }
    else:
        facts["Trouble"] = "none is recorded"
    if (traffic := (now if now.run_id == run.id else run.read_status()).traffic) and traffic.requests:
        share = f"{traffic.errors / traffic.requests:.0%}"
        facts["Clients' errors"] = (
            f"the engine failed {traffic.errors} of this run's {traffic.requests} requests ({share})"
        )
    replica = f" (replica {record.replica})" if run.setup.replicas > 1 else ""
    facts["Run"] = f"{run.id}{replica}, started by {_span(record.user)} ({record.verb})"
    engine = f"{record.engine.get('name', '')} {record.engine.get('version', '')}"
    facts["Engine"] = (
        f"{_span(engine)} with {_span(run.plan.model)} at {_span(record.door_url or run.read_status().url)}"
    )
    return "\n".join(f"- **{title}:** {text}" for title, text in facts.items())


def _downtime(incident: Incident, episode: Episode) -> str:
    if not incident.downtime:
        return "none"
    length = _duration(sum(end - start for start, end in incident.downtime))
    if not episode.end:
        length += " so far"
    is_unwatched = not (incident.now.supervisor or incident.now.ended_at)
    if is_unwatched or any(run.read_status().is_lost for run in incident.involved):
        return f"at least {length}; no supervisor was left to note when it began"
    return length


def _timeline(incident: Incident) -> list[str]:
    start, end = incident.span
    lead_in = 5  # The exit that a restart answers is noted just before the restart.
    has_several = len(incident.involved) > 1
    happenings = sorted(
        (seconds(event["at"]), number, f"{run.id[-7:]}  {in_words(event)}" if has_several else in_words(event))
        for run in incident.involved
        for number, event in enumerate(run.events())
    )
    return [f"{_clock(at)}  {text}" for at, _, text in happenings if start - lead_in <= at <= end]


def _cause(incident: Incident) -> str:
    if not incident.episode:
        return ""
    program, lines = log_lines(incident)
    when = "before it" if incident.evidence else "now; none was saved at the time"
    parts = [_block([incident.episode.first_failure.reason])]
    if found := results.stored(incident.run.read_status()):
        parts += filter(None, [_block(wording.evidence(found))])
    if lines:
        parts += [
            f"From the log of {_span(program)} ({when}):",
            _block(log_reading.telling(incident.run.plan.kind, lines, _MOST_LINES)),
        ]
    return "\n\n".join(parts)


def _changes(incident: Incident, for_bundle: bool) -> str:
    run, good = incident.run, incident.last_good
    parts = ["No earlier run came up, so there is nothing to compare with."]
    if good:
        differences = _differences(good, run)
        if for_bundle:
            differences = disclosure.differences(differences, run)
        lines = [f"{found.section}: {found.name}: {found.a} -> {found.b}" for found in differences]
        parts = [f"Since the last good run, {good.id}:", _block(lines)] if lines else [f"Nothing since run {good.id}."]
    if edited := provenance.changed_layers(run.record):
        parts += ["Edited after this run started, and so not part of it:", _block(edited)]
    return "\n\n".join(parts)


def _differences(good: Run, run: Run) -> list[diff.Difference]:
    found = diff.compare(diff.run_facts(good.whole()), diff.run_facts(run.whole()))
    return [difference for difference in found if difference.section != "measured"]


def _steps(incident: Incident) -> list[str]:
    run, now = incident.run, incident.now
    steps = []
    if incident.episode:
        found = run.plan.kind.diagnose("\n".join(log_lines(incident)[1]))
        advice = (incident.evidence or {}).get("advice") or found.advice or run.read_status().advice
        settings = run.read_record().settings or {}
        steps += [advice] if advice else []
        steps += [
            "Look at " + _span(f"{settings[key]['where']}: {key}={settings[key]['value']}")
            for key in found.keys
            if key in settings and found.advice
        ]
    if now.state == "ready":
        steps.append("It serves now, so nothing is urgent.")
    elif now.supervisor:
        steps.append(f"Its supervisor is at work: `launch status {now.name} --watch`.")
    else:
        steps.append(f"Bring it back: `launch {'restart' if now.has_ended and now.ended_at else 'ensure'} {now.name}`.")
    is_current = now.run_id == run.id and incident.episode
    if is_current and incident.last_good and _differences(incident.last_good, run):
        steps.append(f"If a change above is to blame: `launch rollback {now.name}`.")
    return [*steps, f"Read on: `launch logs {run.id}`, `launch runs {run.id}`."]


def log_lines(incident: Incident) -> tuple[str, list[str]]:
    """Return the program, and the end of its log: as it was saved at the failure, or else as it is."""
    program = incident.run.plan.ranks[0].name
    if evidence := incident.evidence:
        program = evidence.get("program") or program
        return program, log_reading.each_traceback_once(log_reading.choose(evidence.get("logs", {}).get(program, ())))
    path = incident.run.log(program)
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
