"""The installed engine, asked in its own interpreter. The answer is kept until the installation changes."""

import base64
import json
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from launcher import storage
from launcher.engines.catalogue import Catalogue
from launcher.errors import ConfigError, LaunchError
from launcher.host import commands
from launcher.host.containers import Container
from launcher.host.nodes import Link
from launcher.storage import Json

INQUIRY = Path(__file__).with_name("inquiry.py")
INQUIRY_TIMEOUT = 600
_REPLY = "launch-inquiry "
QUIET = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
_PYTHON = re.compile(r"python[\d.]*$")
_SHEBANG = re.compile(rb"""#! ?(?:/bin/sh\n'''exec' ['"]?|/usr/bin/env +)?([^'"\n]*?python[\d.]*)['"\s]""")


@dataclass(frozen=True)
class Installation:
    engine: str
    version: str = ""
    base: str = ""  # the folder that holds its package
    fingerprint: str = ""
    image_id: str = ""
    catalogue: Json | None = None
    mentioned: tuple[str, ...] = ()  # variables named in its source
    edited: tuple[str, ...] = ()  # files that differ from their wheel's RECORD
    problem: str = ""
    search_path: tuple[str, ...] = ()
    signature: str = ""

    def flags(self) -> Catalogue:
        return Catalogue(self.engine, self.catalogue, self.version)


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
            return storage.decode(Installation, storage.read_json(self._cache()))
        return None

    def inspect(self) -> Installation:
        if self.node:
            reply = self.link.call(self.node, "inspect", INQUIRY_TIMEOUT, location=replace(self, node=""))
            return self._remember(storage.decode(Installation, reply["installation"]), reply["fingerprint"])
        if not self.interpreter():
            return Installation(self.engine)
        image_id = self.container.identify() if self.container else ""
        known = self.remembered()
        if known and known.signature == (image_id or self._signature(known)):
            return known
        if sys.stderr.isatty():
            print(f"Asking {self.engine} for its flags (once per installation)…", file=sys.stderr)
        try:
            answer = self._ask()
        except LaunchError as error:
            return Installation(self.engine, image_id=image_id, problem=str(error))
        files = answer.pop("fingerprint", None)
        answer |= {"engine": self.engine, "image_id": image_id, "fingerprint": files and storage.digest(files)}
        found = storage.decode(Installation, {key: value for key, value in answer.items() if value})
        return self._remember(replace(found, signature=image_id or self._signature(found)), files)

    def read(self, paths: list[str]) -> dict[str, bytes]:
        """Those of the files that exist, by their path from the folder that holds the engine's package."""
        if self.node:
            encoded = self.link.call(self.node, "read", location=replace(self, node=""), paths=paths)
        elif self.interpreter():
            encoded = self._ask(read=paths)
        else:
            raise ConfigError(f"Cannot find the files of {self.command[0]}: it is no installed Python program.")
        return {path: base64.b64decode(content) for path, content in encoded.items()}

    def _ask(self, **request: Any) -> Json:
        argv = [self.interpreter() or "", "-c", INQUIRY.read_text()]
        env = QUIET | ({"PYTHONPATH": self.python_path} if self.python_path else {})
        if self.container:
            argv = replace(self.container, mounts=()).wrap(argv, ["--interactive"], env)
        else:
            request["script_dirs"] = [os.path.dirname(word) for word in self.command if os.path.isfile(word)]
        stdin = json.dumps({"package": self.engine, **request})
        result = commands.run(argv, stdin, INQUIRY_TIMEOUT, {**os.environ, "PYTHONPATH": "", **env})
        if _REPLY not in result.stdout:
            raise LaunchError(commands.complaint(result))
        answer: Json = json.loads(result.stdout.rpartition(_REPLY)[2].partition("\n")[0])
        return answer

    def _cache(self) -> Path:
        key = [self.engine, self.command, self.python_path, self.container and self.container.image, self.node]
        return storage.state_dir() / "engines" / f"{storage.digest([*key, INQUIRY.read_text()])[:20]}.json"

    def _remember(self, found: Installation, files: Json | None) -> Installation:
        with suppress(OSError):  # a read-only or full state folder only costs time
            if files and not fingerprint_path(found.fingerprint).exists():
                storage.write_json(fingerprint_path(found.fingerprint), files)
            storage.write_json(self._cache(), found)
        return found

    def _signature(self, found: Installation) -> str:
        """Changes with any package's version, and with any edit to the engine's files."""
        facts: list[Any] = [self.interpreter()]
        for folder in filter(os.path.isdir, found.search_path):
            names = sorted(os.listdir(folder))
            facts += [name for name in names if name.endswith("-info") or name.startswith(self.engine)]
        if os.path.isdir(found.base):
            facts += sorted(_file_dates(found.base, self.engine))
        return storage.digest(facts)


def fingerprint_path(fingerprint: str) -> Path:
    return storage.state_dir() / "fingerprints" / f"{fingerprint}.json"


def _file_dates(folder: str, prefix: str = "") -> Iterator[str]:
    for entry in os.scandir(folder):
        if entry.name.startswith(prefix) and entry.name != "__pycache__":
            if entry.is_dir():
                yield from _file_dates(entry.path)
            else:
                status = entry.stat(follow_symlinks=False)
                yield f"{entry.path} {status.st_size} {status.st_mtime_ns}"
