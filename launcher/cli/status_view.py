"""`launch status`, in its three forms, for this host or several. Plain `status` must import little."""

import os
from collections.abc import Sequence

from launcher.cli import status_text
from launcher.cli.output import print_json, say
from launcher.errors import NotRunning
from launcher.oncall.rows import gather
from launcher.storage import Json

HOSTS = "LAUNCH_HOSTS"


def answer_quickly(arguments: list[str]) -> int | None:
    """None where the arguments need the full parser."""
    names = [word for word in arguments if word != "--json"]
    if len(names) > 1 or any(word.startswith("-") for word in names) or os.environ.get(HOSTS):
        return None
    return show(names[0] if names else None, "json" if "--json" in arguments else "text")


def show(name: str | None, form: str, hosts: Sequence[str] = ()) -> int:
    """Print the status, and return the exit code."""
    rows, notes, rendered = _view(name, form, hosts)
    if form == "json":
        print_json(rows)
        say(*notes)
    else:
        print(rendered)
    states = {row["state"] for row in rows} - {"stopped"}
    return 0 if states == {"ready"} or form == "prometheus" else 1 if states else NotRunning.code


def _view(name: str | None, form: str, hosts: Sequence[str]) -> tuple[list[Json], list[str], str]:
    if not hosts:
        rows, notes = gather(name)
        return rows, notes, prometheus(rows) if form == "prometheus" else text(rows, notes, name)
    from launcher.oncall import fleet, metrics

    answers = fleet.ask_all(list(hosts), name)
    rows = [row for answer in answers for row in answer.shown_rows]
    notes = [f"{answer.host}: {note}" for answer in answers for note in answer.notes]
    if form == "prometheus":
        hosts_up = {answer.host: not answer.problem for answer in answers}
        return rows, notes, metrics.render([row for row in rows if hosts_up[row["host"]]], hosts_up)
    return rows, notes, "\n".join([status_text.of_hosts(answers), *notes])


def text(rows: list[Json], notes: list[str], name: str | None = None) -> str:
    lines = [line for row in rows for line in status_text.of_row(row)] + notes
    return "\n".join(lines if rows or name else ["Nothing is running.", *lines])


def prometheus(rows: list[Json]) -> str:
    from launcher.oncall import metrics

    return metrics.render(rows)


def watch(name: str | None, hosts: Sequence[str] = ()) -> None:
    import time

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
            time.sleep(5 if hosts else 1)  # each look at a host is a login there
