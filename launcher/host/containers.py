"""Docker or podman, through its command line. Only containers that carry our label are ever touched."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from launcher import storage
from launcher.errors import Busy, ConfigError
from launcher.host import commands
from launcher.host.gpus import Gpu


@dataclass(frozen=True)
class Container:
    command: tuple[str, ...]
    image: str
    image_id: str = ""  # what runs, so that a moved tag changes no restart
    args: tuple[str, ...] = ()
    mounts: tuple[str, ...] = ()  # `-v` values

    @property
    def has_own_network(self) -> bool:
        return bool(re.search(r"(^| )--net(work)?[ =](?!host( |$))", " ".join(self.args)))

    def identify(self) -> str:
        image = self.image_id or self.image
        result = commands.run([*self.command, "image", "inspect", "--format", "{{.Id}}", image])
        if result.returncode == 0:
            return "sha256:" + result.stdout.strip().removeprefix("sha256:")
        complaint = commands.complaint(result)
        if "cannot connect" in complaint.lower():
            raise Busy(f"The container engine is not up: {complaint}")
        raise ConfigError(f"LAUNCH_IMAGE {image} is not on this machine ({complaint}). Pull it first.")

    def wrap(
        self, argv: Sequence[str], options: Iterable[str] = (), env: Mapping[str, str] = {}, secrets: Iterable[str] = ()
    ) -> list[str]:
        """A secret is given by name only; the client reads its value from its own environment."""
        network = [] if any(arg.startswith("--net") for arg in self.args) else ["--network", "host"]
        return [
            *self.command, "run", "--rm", "--pull", "never", *network, *options,
            *(word for mount in self.mounts for word in ("-v", mount)),
            *(word for name, value in env.items() for word in ("-e", f"{name}={value}")),
            *(word for name in secrets for word in ("-e", name)),
            *(arg.replace("$HOME", os.path.expanduser("~")) for arg in self.args),  # `\$HOME` is each node's own
            "--entrypoint=", self.image_id or self.image, *argv,
        ]  # fmt: skip

    def pinning(self, gpus: Sequence[Gpu], cpus: Sequence[int]) -> list[str]:
        options = ["--cpuset-cpus", ",".join(map(str, cpus))] if cpus else []
        if any("podman" in os.path.basename(word) for word in self.command):
            return options + [word for gpu in gpus for word in ("--device", f"nvidia.com/gpu={gpu.uuid}")]
        return options + (["--gpus", f'"device={",".join(gpu.uuid for gpu in gpus)}"'] if gpus else [])

    def read(self, name: str, path: str) -> str:
        result = commands.run([*self.command, "exec", name, "cat", path], timeout=10)
        return "" if result.returncode else result.stdout

    def sockets(self, name: str) -> set[str] | None:
        """Those that it holds open, asked inside since its processes may be root's. None where that cannot be told."""
        result = commands.run([*self.command, "exec", name, "sh", "-c", "LC_ALL=C ls -l /proc/[0-9]*/fd/"], timeout=10)
        if " -> " not in result.stdout:  # it has no shell, or has not started yet
            return None if commands.run([*self.command, "ps", "--quiet", f"--filter=name={name}"]).stdout else set()
        return None if "denied" in result.stderr else set(re.findall(r"socket:\[\d+\]", result.stdout))

    def remove(self, label: str, spare: Callable[[], Iterable[str]] = tuple) -> None:
        """`spare` gives the labels of those that stay. It is asked after the listing, so that it covers a newcomer."""
        if found := self._labelled(label):
            found -= {container for other in spare() for container in self._labelled(other)}
        if found:
            commands.run([*self.command, "kill", *found])  # podman's `rm -f` would wait ten seconds first
            removal = commands.run([*self.command, "rm", "--force", *found])
            if removal.returncode and (left := found & self._labelled(label)):
                raise Busy(f"container {min(left)} cannot be removed: {commands.complaint(removal)}")

    def _labelled(self, label: str) -> set[str]:
        return set(commands.output([*self.command, "ps", "--all", "--quiet", "--filter", f"label={label}"]).split())


def run_label(run_id: str) -> str:
    return f"launch.run={run_id}"


def name_label(name: str) -> str:
    """Shared by all runs of one name from this state folder, so that a new one clears what an old one left."""
    return f"launch.name={name}@{storage.digest(str(storage.state_dir()))[:12]}"
