"""Docker or podman, through its command line. Only containers that carry our label are ever touched."""

import os
import re
import subprocess
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from launcher import storage
from launcher.errors import Busy, ConfigError
from launcher.host import commands
from launcher.host.gpus import Gpu

_NO_DAEMON = re.compile(r"(cannot|failed to|unable to) connect|error during connect", re.IGNORECASE)
_PYTHON_PATH = re.compile(r"^(?:-e|--env=)?PYTHONPATH=(.*)", re.MULTILINE)
_NO_IMAGE = re.compile(r"no such (image|object)|image not known|failed to find image", re.IGNORECASE)


def _mounts(args: Sequence[str]) -> Iterator[tuple[Path, range]]:
    """Yield the target of each mount, with the positions of its words."""
    for at, (word, following) in enumerate(pairwise([*args, ""])):
        option, equals, value = word.partition("=")
        value, targets = value if equals else following, []
        if option in ("-v", "--volume", "--tmpfs"):
            targets = [part for part in value.split(":") if part.startswith("/")]
        elif option == "--mount":
            targets = re.findall(r"(?:^|,)(?:target|destination|dst)=([^,]+)", value)
        if targets:
            yield Path(targets[-1]), range(at, at + (1 if equals else 2))


def mount_points(args: Sequence[str]) -> list[Path]:
    return [target for target, _ in _mounts(args)]


def with_last_mounts(args: Sequence[str]) -> tuple[str, ...]:
    """Keep the last mount for each target. Docker refuses two, and a config's own follows its site's."""
    last = dict(_mounts(args))
    replaced = {at for target, positions in _mounts(args) if positions != last[target] for at in positions}
    return tuple(word for at, word in enumerate(args) if at not in replaced)


@dataclass(frozen=True)
class Container:
    """An image, and how to run a command in it."""

    command: tuple[str, ...]
    image: str
    image_id: str = ""  # The id is what runs, so that a moved tag changes no restart.
    args: tuple[str, ...] = ()
    mounts: tuple[str, ...] = ()  # Each is a value for `-v`.

    @property
    def has_own_network(self) -> bool:
        return bool(re.search(r"(^| )--net(work)?[ =](?!host( |$))", " ".join(self.args)))

    @property
    def is_podman(self) -> bool:
        return any("podman" in os.path.basename(word) for word in self.command)

    @property
    def uses_sudo(self) -> bool:
        return any(os.path.basename(word) in ("sudo", "doas") for word in self.command)

    @property
    def can_pin_cpus(self) -> bool:
        """Rootless podman seldom has the cpuset controller, and then refuses to start."""
        return not self.is_podman or self.uses_sudo or os.geteuid() == 0

    @property
    def mount_points(self) -> list[Path]:
        """Return where the user's own options mount something."""
        return mount_points(self._own_args())

    def _own_args(self) -> list[str]:
        return [arg.replace("$HOME", os.path.expanduser("~")) for arg in self.args]  # `\$HOME` is each node's own.

    def identify(self) -> str:
        image = self.image_id or self.image
        result = commands.run([*self.command, "image", "inspect", "--format", "{{.Id}}", image])
        if result.returncode == 0:
            return "sha256:" + result.stdout.strip().removeprefix("sha256:")
        complaint = commands.complaint(result)
        if _NO_DAEMON.search(result.stderr) or result.returncode == commands.TIMED_OUT:
            raise Busy(f"The container engine is not up: {complaint}")
        if _NO_IMAGE.search(result.stderr):
            raise ConfigError(f"LAUNCH_IMAGE {image} is not on this machine ({complaint}). Pull it first.")
        raise ConfigError(
            f"LAUNCH_IMAGE {image} could not be looked up ({complaint}). "
            f"Check the name, and that this user can run `{' '.join(self.command)}` without a prompt."
        )

    def wrap(
        self, argv: Sequence[str], options: Iterable[str] = (), env: Mapping[str, str] = {}, secrets: Iterable[str] = ()
    ) -> list[str]:
        """`secrets` go by name, for the client to read from its own environment. sudo drops them: see `env_file`."""
        network = [] if any(arg.startswith("--net") for arg in self.args) else ["--network", "host"]
        # We read the client's output. The daemon's own copy would be neither capped nor cleared of secrets.
        log = [] if any(arg.startswith("--log-") for arg in self.args) else ["--log-driver", "none"]
        return [
            *self.command, "run", "--rm", "--pull", "never", *network, *log, *options,
            *(word for mount in self.mounts for word in ("-v", mount)),
            *(word for name, value in env.items() for word in ("-e", f"{name}={value}")),
            *(word for name in secrets for word in ("-e", name)),
            *self._own_args(), "--entrypoint=", self.image_id or self.image, *argv,
        ]  # fmt: skip

    def pinning(self, gpus: Sequence[Gpu], cpus: Sequence[int]) -> list[str]:
        options = ["--cpuset-cpus", ",".join(map(str, cpus))] if cpus else []
        if self.is_podman:
            return options + [word for gpu in gpus for word in ("--device", f"nvidia.com/gpu={gpu.uuid}")]
        return options + (["--gpus", f'"device={",".join(gpu.uuid for gpu in gpus)}"'] if gpus else [])

    def python_path(self, ours: str | None) -> str:
        """Return what PYTHONPATH would be inside: the user's options outrank our variables, and those the image's."""
        if given := _PYTHON_PATH.findall("\n".join(self._own_args())):
            return str(given[-1])
        if ours is not None:
            return ours
        template = "{{range .Config.Env}}{{println .}}{{end}}"
        of_image = commands.run([*self.command, "image", "inspect", "--format", template, self.image_id or self.image])
        return "".join(_PYTHON_PATH.findall(of_image.stdout)[-1:])

    def pid(self, name: str) -> int:
        """Return the pid of its first process, or 0."""
        said = commands.run([*self.command, "inspect", "--format", "{{.State.Pid}}", name], timeout=10).stdout.strip()
        return int(said) if said.isdigit() else 0

    def read(self, name: str, path: str) -> str:
        result = commands.run([*self.command, "exec", name, "cat", path], timeout=10)
        return "" if result.returncode else result.stdout

    def sockets(self, name: str) -> set[str] | None:
        """Return those that it holds open, asked inside since its processes may be root's.

        None where that cannot be told.
        """
        result = commands.run([*self.command, "exec", name, "sh", "-c", "LC_ALL=C ls -l /proc/[0-9]*/fd/"], timeout=10)
        if " -> " not in result.stdout:  # It has no shell, or has not started yet.
            return None if commands.run([*self.command, "ps", "--quiet", f"--filter=name={name}"]).stdout else set()
        return None if "denied" in result.stderr else set(re.findall(r"socket:\[\d+\]", result.stdout))

    def remove(self, label: str, spare: Callable[[], Iterable[str]] = tuple) -> None:
        """`spare` gives the labels of those that stay.

        It is asked after the listing, so that it covers one that has just started.
        """
        if found := self._labelled(label):
            found -= {container for other in spare() for container in self._labelled(other)}
        if found:
            commands.run([*self.command, "kill", *found])  # podman's `rm -f` would wait ten seconds first.
            removal = commands.run([*self.command, "rm", "--force", *found])
            if removal.returncode and (left := found & self._labelled(label)):
                raise Busy(f"container {min(left)} cannot be removed: {commands.complaint(removal)}")

    def _labelled(self, label: str) -> set[str]:
        return set(commands.output([*self.command, "ps", "--all", "--quiet", "--filter", f"label={label}"]).split())


def fit_for_env_file(variables: Mapping[str, str]) -> dict[str, str]:
    """Its lines are taken as they are, with no quoting, so it cannot hold a line break."""
    return {name: value for name, value in variables.items() if not re.search(r"[\r\n]", value)}


@contextmanager
def env_file(variables: Mapping[str, str]) -> Iterator[int]:
    """Give standard input for `--env-file /dev/stdin`. The file is in memory and unnamed, so no crash leaves it."""
    if not variables:
        yield subprocess.DEVNULL
        return
    with open(os.memfd_create("secrets"), "w+b") as file:
        os.fchmod(file.fileno(), 0o600)
        file.writelines(os.fsencode(f"{name}={value}\n") for name, value in variables.items())
        file.seek(0)
        yield file.fileno()


def run_label(run_id: str) -> str:
    return f"launch.run={run_id}"


def place_label(container: str) -> str:
    """Tell a run's engine from its standby."""
    return f"launch.place={container}"


def name_label(name: str) -> str:
    """Shared by all runs of one name from this state folder, so that a new one clears what an old one left."""
    return f"launch.name={name}@{storage.digest(str(storage.state_dir()))[:12]}"
