"""`launch notify`."""

from pathlib import Path

import typer

from launcher.cli import common
from launcher.cli.common import Alias, Name, Root, Sets, Site
from launcher.cli.output import say
from launcher.config.names import Source
from launcher.config.secrets import NOTIFY
from launcher.errors import ConfigError
from launcher.storage import Json


def notify(name: Name, sets: Sets = None, site: Site = None, root: Root = None, alias: Alias = "") -> None:
    """Send a test message to each URL in a set-up's LAUNCH_NOTIFY. Exits 1 if one fails.

    Example: launch notify D-kv6-async-pack
    """
    from launcher.host.processes import user_name
    from launcher.notify import messages, store
    from launcher.notify.alarms import Kind
    from launcher.notify.targets import Delivery, parse
    from launcher.oncall import rows

    running = next((row for row in rows.gather(alias or name)[0] if row["state"] != "stopped"), None)
    composition = common.for_reading(_source(running, name, root, site, sets, alias))
    called = running["name"] if running else alias or composition.plan.name
    if not (urls := composition.variables.secret_values.get(NOTIFY, "").strip()):
        raise ConfigError(
            f"{name} does not set {NOTIFY}. Give it Apprise URLs, such as slack://TOKEN_A/TOKEN_B/TOKEN_C."
        )
    cause = f"A test by {user_name()}. Nothing is wrong."
    message = messages.write(Kind.TEST, called, cause, "launch status", (messages.new_key(),))
    is_its_own = not sets  # other URLs say nothing of the run's
    if is_its_own:
        store.forget_failures(called)
    problems = []
    for target in parse(urls):
        problems.append(problem := Delivery(target, message).attempt())
        print(f"failed: {problem}" if problem else f"sent: {target}", flush=True)
        if running and is_its_own:
            store.note_delivery(called, target.number, problem)
    if running and running["changed_files"]:
        say(f"note: these are the files' URLs. {called} keeps those it started with until `launch restart --reload`.")
    raise typer.Exit(1 if any(problems) else 0)


def _source(
    running: Json | None, name: str, root: Path | None, site: str | None, sets: list[str] | None, alias: str
) -> Source:
    """A run's own root, site and overrides, unless others are given."""
    from launcher.operate.sources import relocated
    from launcher.plan.recovery import source_of
    from launcher.records.runs import Run

    if running and not sets:
        return relocated(source_of(Run(running["run_id"]).setup), root, site)
    return common.source(name, root, site, sets, alias=alias)
