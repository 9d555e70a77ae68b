"""`launch status`, in its three forms."""

from launcher import units
from launcher.cli.output import coloured, print_json, say
from launcher.errors import NotRunning
from launcher.host import leases
from launcher.operate import overview
from launcher.records import holds
from launcher.records.runs import SERVING
from launcher.storage import Json

_GAUGES = {"acceptance": "draft_acceptance", "running": "requests_running", "waiting": "requests_waiting"}


def answer_quickly(arguments: list[str]) -> int | None:
    """None where the arguments need the full parser."""
    names = [word for word in arguments if word != "--json"]
    if len(names) > 1 or any(word.startswith("-") for word in names):
        return None
    return show(names[0] if names else None, "json" if "--json" in arguments else "text")


def gather(name: str | None) -> tuple[list[Json], list[str]]:
    """The runs, and what else on-call should know."""
    rows, notes = [], []
    try:
        rows = [overview.describe(run) for run in ([overview.find(name)] if name else overview.current())]
        notes += [f"hold: {hold}" for hold in holds.stored() if hold.stands and (not name or hold.name in (name, ""))]
    except NotRunning as absence:
        notes.append(str(absence))
    except PermissionError as error:
        notes.append(f"{error.filename} is private to another user.")
    ours = {row["run_id"] for row in rows}
    for lease in leases.live():
        if lease.group not in ours and name in (None, lease.name):
            held = [f"port {port}" for port in lease.ports] + [f"{len(lease.gpus)} GPU(s)"] * bool(lease.gpus)
            notes += [f"lease: {lease} holds {', '.join(held)}"] if held else []
    return rows, notes


def show(name: str | None, form: str) -> int:
    rows, notes = gather(name)
    if form == "json":
        print_json(rows)
        say(*notes)
    else:
        print(prometheus(rows) if form == "prometheus" else text(rows, notes))
    states = {row["state"] for row in rows} - {"stopped"}
    return 0 if states == {"ready"} or form == "prometheus" else 1 if states else NotRunning.code


def text(rows: list[Json], notes: list[str]) -> str:
    lines = [line for row in rows for line in _describe(row)] + notes
    return "\n".join(lines if rows or any("not running" in note for note in notes) else ["Nothing is running.", *lines])


def _describe(row: Json) -> list[str]:
    health = row["health"] if row["health"] and row["state"] in SERVING else {}
    programs = [
        f"{p['name']} {p['pid'] or '-'}{' on ' + p['node'] if p.get('node') else ''} {p['state']}"
        for p in row["processes"]
    ]
    load = [f"{health[key]:g} {key}" for key in ("running", "waiting") if health.get(key) is not None]
    load += [f"KV cache {health['kv_usage']:.0%}"] if health.get("kv_usage") is not None else []
    drafts = [f"{health['acceptance']:.0%} accepted"] if health.get("acceptance") is not None else []
    drafts += [f"{name} {count}" for name, count in (health.get("proxy") or {}).items()]
    memory = [
        f"{gpu['index']}: {units.gib(gpu['used'])} of {units.gib(gpu['total'])}"
        for gpu in health.get("gpu_memory", ())
        if gpu["total"]
    ]
    details = {
        "reason": row["reason"],
        "phase": row["phase"],
        "run": f"{row['run_id']}, since {units.clock(row['started_at'])}, {row['restarts']} restarts",
        "processes": ", ".join(programs),
        "GPUs": ", ".join(memory or map(str, row["gpus"])),
        "load": ", ".join(load),
        "drafts": ", ".join(drafts),
    }
    return [
        f"{row['name']}  {coloured(row['state'])}  {row['url']}",
        *(f"  {key:<10} {value}" for key, value in details.items() if value),
    ]


def prometheus(rows: list[Json]) -> str:
    from launcher.supervise.states import State

    series: dict[str, list[str]] = {}
    for row in {row["name"]: row for row in rows}.values():
        label, health = f'name="{row["name"]}"', row["health"] or {}
        values = {
            "up": row["state"] in SERVING,
            "restarts_total": row["restarts"],
            "held": bool(row["hold"]),
        }
        values |= {metric: health[key] for key, metric in _GAUGES.items() if health.get(key) is not None}
        for metric, value in values.items():
            series.setdefault(metric, []).append(f"{{{label}}} {float(value):g}")
        series.setdefault("state", []).extend(
            f'{{{label},state="{state}"}} {int(state == row["state"])}' for state in State
        )
    lines = []
    for metric, samples in series.items():
        lines.append(f"# TYPE launch_{metric} {'counter' if metric.endswith('_total') else 'gauge'}")
        lines += [f"launch_{metric}{sample}" for sample in samples]
    return "\n".join(lines)


def watch(name: str | None) -> None:
    import time

    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False) as live:
        while True:
            view = Text.from_ansi(f"{time.strftime('%H:%M:%S')}  (Ctrl-C leaves)\n{text(*gather(name))}")
            live.update(view, refresh=True) if live.console.is_terminal else print(view.plain, flush=True)
            time.sleep(1)
