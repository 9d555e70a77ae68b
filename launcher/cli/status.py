"""`launch status` as text, JSON or metrics, for this host or several. It answers without loading typer."""

import os
import time
from typing import TYPE_CHECKING

from launcher import storage, units
from launcher.api import monitoring
from launcher.cli.output import coloured, listed, print_json, say, shortened, table
from launcher.errors import NotRunning
from launcher.state import rows
from launcher.state.status import HostMemory
from launcher.storage import Json

if TYPE_CHECKING:
    from launcher.oncall.hosts import Answer

HOSTS = "LAUNCH_HOSTS"


def answer_quickly(arguments: list[str]) -> int | None:
    """Return None where the arguments need the full parser."""
    names = [word for word in arguments if word != "--json"]
    if len(names) > 1 or any(word.startswith("-") for word in names) or os.environ.get(HOSTS):
        return None
    return show_status(names[0] if names else None, "json" if "--json" in arguments else "text")


def show_status(name: str | None, form: str, hosts: str = "") -> int:
    """Print the status, and return the exit code."""
    found, notes, rendered = _view(name, form, hosts)
    if form == "json":
        print_json(found)
        say(*notes)
    else:
        print(rendered)
    states = {row["state"] for row in found} - {"stopped"}
    return 0 if states == {"ready"} or form == "prometheus" else 1 if states else NotRunning.code


def _view(name: str | None, form: str, hosts: str) -> tuple[list[Json], list[str], str]:
    """Return the rows, the notes, and both as text or metrics."""
    if not hosts:
        found, notes = monitoring.status_here(name)
        return found, notes, _as_metrics(found, {}) if form == "prometheus" else as_text(found, notes, name)
    answers = monitoring.status_of_hosts(hosts, name)
    found = [row for answer in answers for row in answer.shown_rows]
    notes = [f"{answer.host}: {note}" for answer in answers for note in answer.notes]
    if form == "prometheus":
        hosts_up = {answer.host: not answer.problem for answer in answers}
        return found, notes, _as_metrics([row for row in found if hosts_up[row["host"]]], hosts_up)
    return found, notes, "\n".join([of_hosts(answers), *notes])


def as_text(found: list[Json], notes: list[str], name: str | None = None) -> str:
    lines = [line for row in found for line in of_row(row)] + notes
    return "\n".join(lines if found or name else ["Nothing is running.", *lines])


def _as_metrics(found: list[Json], hosts_up: dict[str, bool]) -> str:
    from launcher.oncall import metrics

    return metrics.render(found, hosts_up)


def watch_status(name: str | None, hosts: str = "") -> None:
    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False) as live:
        while True:
            rendered = _view(name, "text", hosts)[2]
            view = Text.from_ansi(f"{time.strftime('%H:%M:%S')}  (Ctrl-C leaves)\n{rendered}")
            if live.console.is_terminal:
                live.update(view, refresh=True)
            else:
                print(view.plain, flush=True)
            time.sleep(5 if hosts else 1)  # Each look at a host is a login there.


def of_row(row: Json) -> list[str]:
    copies, door, standby = rows.replicas(row), row.get("door"), row.get("standby")
    details = [("reason", row["reason"]), ("phase", row["phase"])]
    if row["state"] in ("failed", "degraded") and "`launch " not in row["reason"]:
        details.append(("next", f"`launch incident {row['name']}` tells the first cause, and what to try"))
    details += [("warning", text) for text in (row.get("warnings") or {}).values()]
    if row["started_at"]:
        restarts = "1 restart" if row["restarts"] == 1 else f"{row['restarts']} restarts"
        details.append(("run", f"{row['run_id']}, since {units.clock(row['started_at'])}, {restarts}"))
    if changed := row.get("changed_files"):
        details.append(("changed", f"{listed(changed)} since the start. See: launch diff {row['name']}"))
    details += [("--set", shortened(text)) for text in row.get("overrides") or ()]
    if probation := row.get("probation"):
        failed = f"{probation['errors']} of {probation['requests']} requests have failed"
        details.append(("probation", f"{units.span(max(0, probation['until'] - time.time()))} left, {failed}"))
    if door:
        details.append(("door", f"pid {door['pid']}, {door['waiting'] or 0} waiting" if door["pid"] else "not running"))
    if standby:
        memory = f", {units.gib(standby['memory'])} of memory" if standby.get("memory") else ""
        details.append(("standby", f"{standby['kind']}, {standby['state']}{memory}"))
    lines = [f"{row['name']}  {coloured(row['state'])}  {row['url']}"]
    if len(copies) < 2:
        return lines + _indented(details + _of_engine(row), "  ")
    lines += _indented(details, "  ")
    for at, replica in enumerate(copies):
        title = f"replica {replica.get('replica', at)}"
        lines.append(f"  {title:<10} {coloured(replica['state'])}  {replica['url']}  run {replica['run_id']}")
        lines += _indented([("reason", replica.get("reason", "")), *_of_engine(replica)], "    ")
    return lines


def _indented(details: list[tuple[str, str]], indent: str) -> list[str]:
    return [f"{indent}{key:<10} {value}" for key, value in details if value]


def _of_engine(row: Json) -> list[tuple[str, str]]:
    health = rows.health(row)
    latency = {"to the first token": health.get("ttft_ms"), "a token": health.get("tpot_ms")}
    programs = [
        f"{p['name']} {p['pid'] or '-'}{' on ' + p['node'] if p.get('node') else ''} {p['state']}"
        for p in row["processes"]
    ]
    traffic = {"of requests": row.get("share"), "of prompt tokens cached": health.get("cache_hit_rate")}
    load = [f"{health[key]:g} {key}" for key in ("running", "waiting") if health.get(key) is not None]
    load += [f"KV cache {health['kv_usage']:.0%}"] if health.get("kv_usage") is not None else []
    drafts = [f"{health['acceptance']:.0%} accepted"] if health.get("acceptance") is not None else []
    drafts += [f"{name} {count}" for name, count in (health.get("proxy") or {}).items()]
    memory = [_memory(gpu) for gpu in health.get("gpu_memory", ()) if gpu["total"]]
    return [
        ("serving", _serving(row)),
        ("latency", ", ".join(f"{_time(value)} {what}" for what, value in latency.items() if value is not None)),
        ("errors", f"{share:.0%} of recent requests" if (share := health.get("error_share")) else ""),
        ("traffic", ", ".join(f"{value:.0%} {what}" for what, value in traffic.items() if value is not None)),
        ("load", ", ".join(load)),
        ("drafts", ", ".join(drafts)),
        ("processes", ", ".join(programs)),
        ("memory", _host_memory(row)),
        ("GPUs", ", ".join(memory or map(str, row["gpus"]))),
    ]


def _host_memory(row: Json) -> str:
    if not (fields := rows.host_memory(row)):
        return ""
    figures = storage.decode(HostMemory, fields)
    return f"{figures.node}: {figures.in_words()}" if figures.node else figures.in_words()


def _serving(row: Json) -> str:
    if rows.health(row).get("asleep"):
        return "asleep"
    return {True: "yes", False: "NO", None: "unknown"}[rows.is_serving(row)]


def _time(milliseconds: float | None) -> str:
    if milliseconds is None:
        return ""
    return f"{milliseconds:.0f} ms" if milliseconds < 1000 else f"{milliseconds / 1000:.1f} s"


def _memory(gpu: Json) -> str:
    """A card's use is everybody's, so a run's own part is named where it is known."""
    card = f"{units.gib(gpu['used'])} of {units.gib(gpu['total'])}"
    if gpu.get("own") is None:
        return f"{gpu['index']}: {card} in use on the card"
    return f"{gpu['index']}: {units.gib(gpu['own'])} (the card: {card})"


def of_hosts(answers: list["Answer"]) -> str:
    header = ("HOST", "NAME", "STATE", "SERVING", "FIRST TOKEN", "PER TOKEN", "QUEUE", "RESTARTS", "NOTE")
    lines: list[list[object]] = []
    for answer in answers:
        if not answer.rows:
            state = "unreachable" if answer.problem else "idle"
            lines.append([answer.host, "-", state, *[""] * 5, answer.problem or "nothing is running"])
        lines += [[answer.host, *_cells(row)] for row in answer.rows]
    return table(header, lines)


def _cells(row: Json) -> list[object]:
    """Return a row's cells. Of several replicas, they show the worst latency and the whole queue."""
    engines = [rows.health(engine) for engine in rows.replicas(row) or [row]]

    def known(key: str) -> list[float]:
        return [health[key] for health in engines if health.get(key) is not None]

    waiting = [*known("waiting"), *filter(None, [(row.get("door") or {}).get("waiting")])]
    notes = [row.get("reason") or row.get("phase"), *(row.get("warnings") or {}).values()]
    notes += [note for key, note in (("hold", "held"), ("changed_files", "files changed")) if row.get(key)]
    return [
        row["name"],
        row["state"],
        _serving(row),
        *(_time(max(known(key), default=None)) for key in ("ttft_ms", "tpot_ms")),
        f"{sum(waiting):g}" if waiting else "",
        row.get("restarts"),
        shortened("; ".join(filter(None, notes))),
    ]
