"""What every reader yields: a command with its variables, and once it proves to be an engine's, a Server."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from launcher.config.envfile import read_text
from launcher.importing import deferred

ASSIGNMENT = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)=(.*)", re.DOTALL)


@dataclass(frozen=True)
class Image:
    name: str
    options: tuple[str, ...] = ()  # These are the options of `docker run` that the launcher does not decide itself.
    ports: tuple[str, ...] = ()  # Each has the form [[address:]outer:]inner.
    mounts: Mapping[str, str] = field(default_factory=dict)  # An inner path maps to its outer path.
    on_host_network: bool = False

    def outside(self, path: str) -> str:
        """Return where a file of the container lies on the host. Empty if it is not mounted."""
        for inner, outer in sorted(self.mounts.items(), reverse=True):
            if Path(path).is_relative_to(inner):
                return str(Path(outer) / Path(path).relative_to(inner))
        return ""


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    removed: tuple[str, ...] = ()  # The command must not inherit these variables.
    folder: str = "/"
    name: str = ""  # --service chooses by this name.
    environment: str = ""  # This is the folder of the virtual or conda environment that is active.
    prefix: tuple[str, ...] = ()  # This is a wrapper that has to stay in front, such as `numactl …`.
    image: Image | None = None
    settings: Mapping[str, str] = field(default_factory=dict)  # The keys are LAUNCH_* settings.
    notes: tuple[str, ...] = ()  # The notes say what was left out.
    helpers: frozenset[str] = frozenset()  # A script read these variables itself.
    # All that the script set is kept, so that its secrets are known.
    assigned: Mapping[str, str] = field(default_factory=dict)
    stdin: str = ""
    written: Mapping[str, str] = field(default_factory=dict)  # A script would have written these files by now.
    scripts: tuple[str, ...] = ()  # These scripts led to the command.

    @property
    def program(self) -> str:
        return os.path.basename(self.words[0]) if self.words else ""

    def noting(self, *notes: str) -> "Command":
        return replace(self, notes=(*self.notes, *notes))

    def listing(self, names: Iterable[str], advice: str) -> "Command":
        """Note these as left out, if there are any."""
        return self.noting(f"{listed}: {advice}") if (listed := ", ".join(dict.fromkeys(names))) else self

    def setting(self, **settings: str) -> "Command":
        return replace(self, settings={**self.settings, **settings})

    def value_of(self, name: str) -> str:
        return self.variables.get(name, deferred.reference(name))

    def locate(self, path: str) -> str:
        """Return a file's path on this machine. Empty for one that only the image has."""
        path = deferred.absolute(self.folder, path)
        return deferred.here(self.image.outside(path) if self.image else path)

    def read(self, path: str) -> str | None:
        """Return a file as the command would find it, or None."""
        found = self.locate(path)
        if (name := found or deferred.absolute(self.folder, path)) in self.written:
            return self.written[name]
        return read_text(Path(found)) if os.path.isfile(found) else None


@dataclass(frozen=True)
class Server:
    engine: str
    program: tuple[str, ...]  # These words stand before `serve`.
    arguments: tuple[str, ...] | None  # They are None where an image makes its own out of variables.
    command: Command


def assignments(words: tuple[str, ...] | list[str]) -> dict[str, str]:
    return {found[1]: found[2] for found in map(ASSIGNMENT.fullmatch, words) if found}
