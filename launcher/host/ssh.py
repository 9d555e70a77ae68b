"""Other machines, reached through the system's ssh or, in a Slurm allocation, through srun.

A request travels as JSON on standard input, so values arrive byte for byte and secrets stay out of argv.
"""

import json
import os
import shlex
from dataclasses import dataclass
from typing import Any

from launcher import __version__, storage
from launcher.errors import BY_CODE, Busy, ConfigError, Say
from launcher.host import commands

REPLY = "launch-reply "  # This sets our lines apart from whatever a login script prints.
CUT_SHORT = "the connection broke in the middle of a reply"
_KILLED = 128  # From here on, an exit code stands for a signal or for ssh's own failure.
_SSH_OPTIONS = ("BatchMode=yes", "ConnectTimeout=10", "ServerAliveInterval=5", "ServerAliveCountMax=3")


class Unreachable(Busy):
    pass


class CutShort(Unreachable):
    pass


def allocation() -> list[str]:
    """Return the nodes of the Slurm job that this process runs in."""
    if not (os.environ.get("SLURM_JOB_ID") and (listed := os.environ.get("SLURM_JOB_NODELIST"))):
        return []
    return commands.output(["scontrol", "show", "hostnames", listed]).split()


@dataclass(frozen=True)
class Link:
    """How the launcher is run on other nodes."""

    python: tuple[str, ...] = ()  # This is the launcher's interpreter on a node.
    ssh: tuple[str, ...] = ("ssh",)
    slurm_nodes: tuple[str, ...] = ()

    def command(self, node: str) -> list[str]:
        agent = [*self.python, "-P", "-m", "launcher.operate.agent"]
        if node in self.slurm_nodes:
            return ["srun", "--overlap", "--unbuffered", "--nodes=1", "--ntasks=1", f"--nodelist={node}", *agent]
        return self.over_ssh(node, agent)

    def over_ssh(self, host: str, argv: list[str]) -> list[str]:
        options = (word for option in _SSH_OPTIONS for word in ("-o", option))
        return [*self.ssh, "-T", *options, "--", host, shlex.join(argv)]

    def address(self, node: str) -> str:
        """Return the host behind an ssh alias. This reads ssh's config, and contacts nothing."""
        lines = [] if node in self.slurm_nodes else commands.run([*self.ssh, "-G", "--", node]).stdout.splitlines()
        return next((line.split()[1] for line in lines if line.startswith("hostname ")), node.rpartition("@")[2])

    def call(self, node: str, do: str, timeout: float = 60, say: Say | None = None, **arguments: Any) -> Any:
        """Ask a node's agent, and return its answer. `say` hears the notes that come before it."""

        def relay(line: str) -> None:
            if say and REPLY in line and _is_note(note := unwrap(node, line)):
                say(f"node {node}: {note['say']}")

        result = commands.run(self.command(node), request(do, **arguments), timeout, on_line=relay if say else None)
        for line in result.stdout.splitlines():
            if REPLY in line and not _is_note(answer := unwrap(node, line)):
                return answer
        was_killed = not 0 <= result.returncode < _KILLED
        if was_killed or result.returncode == commands.TIMED_OUT or "srun: error: Unable" in result.stderr:
            raise Unreachable(f"node {node} is unreachable: {commands.complaint(result)}")
        raise ConfigError(
            f"node {node} cannot run the launcher: {commands.complaint(result)}. "
            "Install it there, and name its interpreter in LAUNCH_NODE_PYTHON."
        )


def request(do: str, **arguments: Any) -> str:
    return storage.to_json({"do": do, "version": __version__, **arguments}) + "\n"


def unwrap(node: str, line: str) -> Any:
    try:
        reply = json.loads(line.partition(REPLY)[2])
    except ValueError:
        raise CutShort(f"node {node} is unreachable: {CUT_SHORT}") from None
    if "error" in reply:
        raise BY_CODE[reply["code"]](f"node {node}: {reply['error']}")
    return reply["result"]


def _is_note(answer: object) -> bool:
    return isinstance(answer, dict) and "say" in answer
