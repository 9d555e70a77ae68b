"""The installed engine, asked in its own interpreter. The answer is kept until the installation changes."""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from launcher import storage
from launcher.engines.catalogue import Catalogue
from launcher.engines.prelude import REPLY
from launcher.errors import ConfigError, LaunchError
from launcher.host import commands
from launcher.host.containers import Container
from launcher.host.nodes import Link
from launcher.storage import Json

INQUIRY = Path(__file__).with_name("inquiry.py")
INQUIRY_TIMEOUT = 600
_PRELUDE = INQUIRY.with_name("prelude.py")
_CLIENT_FAILED = 125  # of `docker run`: it says nothing of the image, and costs no time
_FIRST_WITH_SHUTDOWN_TIMEOUT = (0, 18)
_FAILURE_KEPT = 24 * 3600  # its cause may pass, as a shortage of memory does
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
    asked_at: float = 0

    def flags(self) -> Catalogue:
        return Catalogue(self.engine, self.catalogue, self.version)

    @property
    def release(self) -> tuple[int, ...]:
        """(0, 17) for 0.17.1. Empty where it is not known."""
        return tuple(map(int, re.findall(r"\d+", self.version)[:2]))

    @property
    def takes_shutdown_timeout(self) -> bool:
        """A wrapper or an unseen image may hide a vLLM that would refuse to start with the flag."""
        if self.catalogue:
            return "shutdown-timeout" in self.catalogue["flags"]
        is_another_program = bool(self.search_path) and not self.base and not self.image_id  # its Python has no vLLM
        return self.engine == "vllm" and (is_another_program or self.release >= _FIRST_WITH_SHUTDOWN_TIMEOUT)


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
        is_due = known and known.problem and not 0 <= time.time() - known.asked_at < _FAILURE_KEPT
        if known and not is_due and known.signature == (image_id or self._signature(known)):
            return known
        if sys.stderr.isatty():
            print(f"Asking {self.engine} for its flags (once per installation)…", file=sys.stderr)
        result = self._run(INQUIRY, {})
        answer = _last_reply(result) or {}
        if self.container and not answer and result.returncode == _CLIENT_FAILED:
            return Installation(self.engine, image_id=image_id, problem=_how_it_failed(result))
        if not answer or (result.returncode and "catalogue" not in answer):
            answer["problem"] = _how_it_failed(result)
        if "problem" in answer:
            answer["problem"] += f"; to ask again, delete {self._cache()}"
        files = answer.pop("fingerprint", None)
        answer["asked_at"] = time.time()
        answer |= {"engine": self.engine, "image_id": image_id, "fingerprint": files and storage.digest(files)}
        found = storage.decode(Installation, {key: value for key, value in answer.items() if value})
        return self._remember(replace(found, signature=image_id or self._signature(found)), files)

    def signature(self) -> str:
        """Changes as the installation on this machine does, without asking it. An image is pinned, and cannot."""
        return self._signature(known) if not self.container and (known := self.remembered()) else ""

    def read(self, paths: list[str]) -> dict[str, bytes]:
        """Those of the files that exist, by their path from the folder that holds the engine's package."""
        if self.node:
            encoded = self.link.call(self.node, "read", location=replace(self, node=""), paths=paths)
        elif self.interpreter():
            encoded = self.ask(INQUIRY, {"read": paths})
        else:
            raise ConfigError(f"Cannot find the files of {self.command[0]}: it is no installed Python program.")
        return {path: base64.b64decode(content) for path, content in encoded.items()}

    def ask(
        self, script: Path, request: Json, env: Mapping[str, str] = {}, mounts: Sequence[str] = (),
        timeout: float = INQUIRY_TIMEOUT, cwd: str | None = None,
    ) -> Json:  # fmt: skip
        """Run a script in the engine's interpreter or image on this machine, and return its reply (see `prelude`).

        `env` travels on standard input, so it may hold secrets. `mounts` are `-v` values, for an image.
        """
        result = self._run(script, request | {"environ": dict(env)}, mounts, timeout, cwd)
        if (answer := _last_reply(result)) is None:
            raise LaunchError(_how_it_failed(result))
        return answer

    def _run(
        self, script: Path, request: Json, mounts: Sequence[str] = (),
        timeout: float = INQUIRY_TIMEOUT, cwd: str | None = None,
    ) -> subprocess.CompletedProcess[str]:  # fmt: skip
        argv = [self.interpreter() or "", "-c", script_text(script)]
        env = QUIET | ({"PYTHONPATH": self.python_path} if self.python_path else {})
        request = request | {"package": self.engine}
        if self.container:
            argv = replace(self.container, mounts=tuple(mounts)).wrap(argv, ["--interactive"], env)
        else:
            request["script_dirs"] = [os.path.dirname(word) for word in self.command if os.path.isfile(word)]
        return commands.run(argv, json.dumps(request), timeout, {**os.environ, "PYTHONPATH": "", **env}, cwd)

    def _cache(self) -> Path:
        key = [self.engine, self.command, self.python_path, self.container and self.container.image, self.node]
        return storage.state_dir() / "engines" / f"{storage.digest([*key, script_text(INQUIRY)])[:20]}.json"

    def _remember(self, found: Installation, files: Json | None) -> Installation:
        with suppress(OSError):  # a read-only or full state folder only costs time
            if files and not fingerprint_path(found.fingerprint).exists():
                storage.write_json(fingerprint_path(found.fingerprint), files)
            storage.write_json(self._cache(), found)
        return found

    def _signature(self, found: Installation) -> str:
        """Changes with any package's version, and with any edit to the engine's files."""
        python = shutil.which(self.interpreter() or "")
        facts: list[Any] = [python, python and os.stat(python).st_mtime_ns]
        for folder in filter(os.path.isdir, found.search_path):
            names = sorted(os.listdir(folder))
            facts += [name for name in names if name.endswith("-info") or name.startswith(self.engine)]
        if os.path.isdir(found.base):
            facts += sorted(_file_dates(found.base, self.engine))
        return storage.digest(facts)


def script_text(script: Path) -> str:
    """For `python -c` where the launcher is not installed: the script, with the prelude that it imports."""
    return (
        "import sys, types\n"
        "prelude = sys.modules['launcher.engines.prelude'] = types.ModuleType('prelude')\n"
        f"exec({_PRELUDE.read_text('utf-8')!a}, vars(prelude))\n"
        f"exec({script.read_text('utf-8')!a})"
    )


def _last_reply(result: subprocess.CompletedProcess[str]) -> Json | None:
    _, found, rest = result.stdout.rpartition(REPLY)
    answer: Json | None = json.loads(rest.partition("\n")[0]) if found else None
    return answer


def _how_it_failed(result: subprocess.CompletedProcess[str]) -> str:
    if result.returncode < 0:
        return f"Python was killed by signal {-result.returncode}"
    return commands.complaint(subprocess.CompletedProcess(result.args, result.returncode, "", result.stderr))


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
