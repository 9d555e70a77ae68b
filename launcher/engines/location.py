"""Where an engine is installed, and asking it about itself. The answer is kept until the installation changes."""

import base64
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from launcher import storage
from launcher.engines import scripts
from launcher.engines.installation import Installation, fingerprint_path
from launcher.engines.registry import ENGINES, QUIET
from launcher.errors import ConfigError, LaunchError
from launcher.host.containers import Container
from launcher.host.ssh import Link
from launcher.storage import Json

_CLIENT_FAILED = 125  # This exit code of `docker run` says nothing of the image, and asking again costs no time.
_FAILURE_KEPT = 24 * 3600  # Its cause may pass, as a shortage of memory does.
_PYTHON = re.compile(r"python[\d.]*$")
_SHEBANG = re.compile(rb"""#! ?(?:/bin/sh\n'''exec' ['"]?|/usr/bin/env +)?([^'"\n]*?python[\d.]*)['"\s]""")


@dataclass(frozen=True)
class Location:
    """Where an engine is: a command, perhaps in an image, perhaps on another node."""

    engine: str
    command: tuple[str, ...]
    python_path: str = ""
    container: Container | None = None
    node: str = ""
    link: Link = field(default_factory=Link)

    def interpreter(self) -> str | None:
        if _PYTHON.search(self.command[0]):
            return self.command[0]
        if self.container:
            return "python3"
        with suppress(OSError), open(shutil.which(self.command[0]) or "", "rb") as script:
            if match := _SHEBANG.match(script.read(4096)):
                return shutil.which(os.fsdecode(match[1]))
        return None

    def remembered(self) -> Installation | None:
        with suppress(OSError, LaunchError):
            return storage.load(Installation, self._cache())
        return None

    def inspect(self) -> Installation:
        if self.node:
            reply = self.link.call(self.node, "inspect", scripts.TIMEOUT, location=replace(self, node=""))
            return self._remember(storage.decode(Installation, reply["installation"]), reply["fingerprint"])
        if not self.interpreter():
            return Installation(self.engine)
        image_id = self.container.identify() if self.container else ""
        known = self.remembered()
        is_due = known and known.problem and not 0 <= time.time() - known.asked_at < _FAILURE_KEPT
        if known and not is_due and known.signature == (image_id or self._signature(known)):
            return known
        if sys.stderr.isatty():
            print(f"Asking {self.engine} for its flags (once per installation)…", file=sys.stderr)
        try:
            answer = self.ask(self._inquiry, {})
        except scripts.ScriptFailed as failure:
            if self.container and failure.exit_code == _CLIENT_FAILED:
                return Installation(self.engine, image_id=image_id, problem=str(failure))
            problem = f"Python was killed by signal {-failure.exit_code}" if failure.exit_code < 0 else str(failure)
            answer = failure.reply | {"problem": problem}
        if "problem" in answer:
            answer["problem"] += f"; to ask again, delete {self._cache()}"
        files = answer.pop("fingerprint", None)
        answer["asked_at"] = time.time()
        answer |= {"engine": self.engine, "image_id": image_id, "fingerprint": files and storage.digest(files)}
        found = storage.decode(Installation, {key: value for key, value in answer.items() if value})
        return self._remember(replace(found, signature=image_id or self._signature(found)), files)

    def signature(self) -> str:
        """This changes as the installation does, without asking it. An image is pinned, and so has none."""
        return self._signature(known) if not self.container and (known := self.remembered()) else ""

    def read(self, paths: list[str]) -> dict[str, bytes]:
        """Return those of the files that exist, by their path from the folder that holds the engine's package."""
        if self.node:
            encoded = self.link.call(self.node, "read", location=replace(self, node=""), paths=paths)
        elif self.interpreter():
            encoded = self.ask(self._inquiry, {"read": paths})
        else:
            raise ConfigError(f"Cannot find the files of {self.command[0]}: it is no installed Python program.")
        return {path: base64.b64decode(content) for path, content in encoded.items()}

    def ask(self, script: Path, request: Json) -> Json:
        """Run a script in the engine's interpreter or image on this machine, and return its reply."""
        argv = scripts.command(self.interpreter() or "", script)
        env = QUIET | ({"PYTHONPATH": self.python_path} if self.python_path else {})
        request = request | {"package": self.engine}
        if self.container:
            argv = replace(self.container, mounts=()).wrap(argv, ["--interactive"], env)
        else:
            request["script_dirs"] = self.script_dirs
        return scripts.run(argv, request, {**os.environ, "PYTHONPATH": "", **env})

    @property
    def script_dirs(self) -> list[str]:
        """Python puts a script's folder first on its path, so our scripts have to do the same."""
        return [os.path.dirname(word) for word in self.command if os.path.isfile(word)]

    @property
    def _inquiry(self) -> Path:
        return ENGINES[self.engine].inquiry

    def _cache(self) -> Path:
        key = [self.engine, self.command, self.python_path, self.container and self.container.image, self.node]
        return storage.state_dir() / "engines" / f"{storage.digest([*key, scripts.text(self._inquiry)])[:20]}.json"

    def _remember(self, found: Installation, files: Json | None) -> Installation:
        with suppress(OSError):  # A read-only or full state folder only costs time.
            if files and not fingerprint_path(found.fingerprint).exists():
                storage.write_json(fingerprint_path(found.fingerprint), files)
            storage.write_json(self._cache(), found)
        return found

    def _signature(self, found: Installation) -> str:
        """The result changes with any package's version, and with any edit to the engine's files."""
        python = shutil.which(self.interpreter() or "")
        facts: list[Any] = [python, python and os.stat(python).st_mtime_ns]
        for folder in filter(os.path.isdir, found.search_path):
            names = sorted(os.listdir(folder))
            facts += [name for name in names if name.endswith("-info") or name.startswith(self.engine)]
        if os.path.isdir(found.base):
            facts += sorted(_file_dates(found.base, self.engine))
        return storage.digest(facts)


def _file_dates(folder: str, prefix: str = "") -> Iterator[str]:
    for entry in os.scandir(folder):
        if entry.name.startswith(prefix) and entry.name != "__pycache__":
            if entry.is_dir():
                yield from _file_dates(entry.path)
            else:
                status = entry.stat(follow_symlinks=False)
                yield f"{entry.path} {status.st_size} {status.st_mtime_ns}"
