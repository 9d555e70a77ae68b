"""The state folder: private or group-shared files, written atomically and versioned."""

import dataclasses
import fcntl
import json
import math
import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from launcher.errors import Busy, Damaged, LaunchError

FORMAT = 1
Json = dict[str, Any]
T = TypeVar("T")
_QUIET_WAIT = 2  # Only a process that is stuck holds a lock for longer.


def state_dir() -> Path:
    base = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return Path(os.environ.get("LAUNCH_STATE") or Path(base, "launch")).expanduser().absolute()


def share_like_parent(path: Path) -> None:
    """Make the path private, unless the folder above is group-writable: then that group gets the owner's rights."""
    parent = path.parent.stat()
    shared = parent.st_mode & stat.S_IWGRP and path != state_dir()
    with suppress(PermissionError):  # A colleague's file has the right mode already.
        if shared:
            os.chown(path, -1, parent.st_gid)
        path.chmod((0o2770 if shared else 0o700) if path.is_dir() else (0o660 if shared else 0o600))


def make_dir(path: Path) -> Path:
    if not path.is_dir():
        if path != state_dir():
            make_dir(path.parent)
        path.mkdir(0o700, parents=True, exist_ok=True)
        share_like_parent(path)
    return path


def open_append(path: Path, makes_folder: bool = True) -> int:
    if makes_folder:
        make_dir(path.parent)
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    share_like_parent(path)
    return descriptor


def write_text(path: Path, text: str, mode: int | None = None, durable: bool = True, makes_folder: bool = True) -> None:
    """Readers see the old content or the new, also after a crash or on a full disk."""
    draft = path.parent / f".{path.name}.{os.urandom(4).hex()}"
    try:
        with open(open_append(draft, makes_folder), "w", encoding="utf-8", errors="surrogateescape") as file:
            file.write(text)
            file.flush()
            if durable:
                os.fsync(file)
        if mode is not None:
            draft.chmod(mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def to_json(value: Any, indent: int | None = None) -> str:
    def plain(item: Any) -> Any:
        return str(item) if isinstance(item, Path) else dataclasses.asdict(item)

    return json.dumps(value, indent=indent, default=plain)


def write_json(
    path: Path, value: Any, mode: int | None = None, durable: bool = True, makes_folder: bool = True
) -> None:
    fields = value if isinstance(value, dict) else dataclasses.asdict(value)
    write_text(path, to_json({"format": FORMAT, **fields}, indent=1) + "\n", mode, durable, makes_folder)


def read_json(path: Path) -> Json:
    try:
        data: Json = json.loads(path.read_bytes())
        is_newer = data.get("format", FORMAT) > FORMAT
    except (ValueError, AttributeError, TypeError) as error:
        raise Damaged(f"{path} is damaged ({error}).") from None
    if is_newer:
        raise LaunchError(f"{path} was written by a newer launcher. Upgrade this one.")
    return data


def read_lines(path: Path, most_bytes: int) -> Iterator[Json]:
    """Return the objects at the end of a file of JSON lines. A line that is damaged, as by a full disk, is skipped."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - most_bytes))
            tail = file.read(most_bytes)
    except FileNotFoundError:
        return
    for line in re.finditer(rb'^\{".*', tail, re.MULTILINE):
        with suppress(ValueError, RecursionError):
            yield json.loads(line[0])


def decode(kind: type[T], data: Any, origin: object = "A stored value") -> T:
    """Rebuild a dataclass from JSON. A missing field takes its default, so that old files still open."""
    try:
        return msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        raise Damaged(f"{origin} is damaged ({error}).") from None


def load(kind: type[T], path: Path) -> T:
    return decode(kind, read_json(path), path)


@contextmanager
def locked(folder: Path, wait: bool = True, patience: float = math.inf) -> Iterator[None]:
    """Hold an exclusive lock that ends with this process, however that ends. Raises Busy when patience runs out."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        began, has_told = time.monotonic(), False
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if not wait:
                    raise
            waited = time.monotonic() - began
            if waited > patience:
                raise Busy(f"{folder} is locked by {_lock_holder(descriptor)}. Let that go on, or end it.")
            if waited > _QUIET_WAIT and not has_told:
                import logging

                logging.getLogger(__name__).warning("Waiting for %s, which locks %s", _lock_holder(descriptor), folder)
                has_told = True
            time.sleep(min(0.05, 0.001 + waited / 10))
        yield
    finally:
        os.close(descriptor)


def _lock_holder(descriptor: int) -> str:
    inode = f":{os.fstat(descriptor).st_ino}"
    with suppress(OSError):
        for row in map(str.split, Path("/proc/locks").read_text().splitlines()):
            if row[1] == "FLOCK" and row[5].endswith(inode):
                title, _, rest = Path(f"/proc/{row[4]}/stat").read_text().partition("(")[2].rpartition(") ")
                return f"pid {row[4]} ({title}{', suspended' if rest[0] == 'T' else ''})"
    return "another process"


def digest(content: Any) -> str:
    """Return SHA-256 of bytes, or of a value's canonical JSON."""
    import hashlib

    raw = content if isinstance(content, bytes) else json.dumps(content, sort_keys=True).encode()
    return hashlib.sha256(raw).hexdigest()
