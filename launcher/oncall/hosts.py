"""Asking several hosts for their status over ssh, all at once."""

import json
import os
import re
import shlex
import sys
from dataclasses import dataclass, field

from launcher.errors import ConfigError
from launcher.host import commands
from launcher.host.ssh import Link
from launcher.state.rows import is_serving
from launcher.storage import Json

TIMEOUT = 10
UNREACHABLE = "unreachable"
_MOST_HOSTS = 256  # Each takes three descriptors, of the usual 1,024.
_HOST = re.compile(r"[\w\[][\w.@:%+/\[\]-]*")
_BEGINS = "launch-status"  # This sets the answer apart from whatever a login script prints.


@dataclass(frozen=True)
class Answer:
    host: str
    rows: list[Json] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    problem: str = ""  # This is why there is no answer.

    @property
    def shown_rows(self) -> list[Json]:
        """Return the rows with their host. One that gave no answer is a row too."""
        if self.problem:
            absent = dict.fromkeys(("name", "run_id", "url", "restarts", "health", "hold", "serving"))
            return [{"host": self.host, **absent, "state": UNREACHABLE, "reason": self.problem, "processes": []}]
        return [{"host": self.host, "serving": is_serving(row)} | row for row in self.rows]


def parse_hosts(text: str) -> list[str]:
    hosts = list(dict.fromkeys(text.replace(",", " ").split()))
    if odd := next((host for host in hosts if not _HOST.fullmatch(host)), None):
        raise ConfigError(f"{odd[:100]!r} is not a host. Give names as ssh takes them: --hosts gpu1,ops@gpu2")
    if len(hosts) > _MOST_HOSTS:
        raise ConfigError(f"That is {len(hosts)} hosts. Ask at most {_MOST_HOSTS} at once.")
    return hosts


def ask_all(hosts: list[str], name: str | None = None, timeout: float = TIMEOUT) -> list[Answer]:
    from concurrent.futures import ThreadPoolExecutor

    link, remote = Link(ssh=tuple(_words("LAUNCH_SSH_CMD") or ["ssh"])), _remote_command(name)

    def ask(host: str) -> Answer:
        result = commands.run(link.over_ssh(host, remote), timeout=timeout)
        if (rows := _rows_in(result.stdout)) is not None:
            return Answer(host, rows, result.stderr.partition(f"{_BEGINS}\n")[2].splitlines())
        if result.returncode == commands.TIMED_OUT:
            return Answer(host, problem=f"no answer within {timeout:g} s")
        problem = commands.complaint(result).replace(_BEGINS, "it gave no status")
        if result.returncode == commands.NOT_FOUND:
            problem += ". Put `launch` on its PATH, or export LAUNCH_NODE_PYTHON"
        return Answer(host, problem=problem)

    with ThreadPoolExecutor(len(hosts)) as pool:
        return list(pool.map(ask, hosts))


def _words(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise ConfigError(f"${variable}: {error}.") from None


def _remote_command(name: str | None) -> list[str]:
    """Return one that every version answers. ssh's PATH is short, so the usual place and our own are added."""
    python = _words("LAUNCH_NODE_PYTHON")
    status = [*([*python, "-P", "-m", "launcher"] if python else ["launch"]), "status", "--json", *filter(None, [name])]
    path = f'"$PATH:$HOME/.local/bin:"{shlex.quote(os.path.dirname(sys.executable))}'
    script = f"echo {_BEGINS}; echo {_BEGINS} >&2; LAUNCH_HOSTS= PATH={path} exec {shlex.join(status)}"
    return ["sh", "-c", script]


def _rows_in(output: str) -> list[Json] | None:
    try:
        rows, _ = json.JSONDecoder().raw_decode(output.partition(f"{_BEGINS}\n")[2])
    except ValueError:
        return None
    is_sound = isinstance(rows, list) and all(isinstance(row, dict) and {"name", "state"} <= {*row} for row in rows)
    return rows if is_sound else None
