"""The state folder: private or group-shared files, written atomically and versioned."""

import dataclasses
import enum
import fcntl
import functools
import json
import math
import os
import re
import stat
import time
import types
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar, cast, get_args, get_origin, get_type_hints

from launcher.errors import Busy, Damaged, LaunchError

FORMAT = 1
Json = dict[str, Any]
T = TypeVar("T")
_QUIET_WAIT = 2  # for a lock; longer than anybody holds one who is not stuck


def state_dir() -> Path:
    base = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return Path(os.environ.get("LAUNCH_STATE") or Path(base, "launch")).expanduser().absolute()


def share_like_parent(path: Path) -> None:
    """Private, unless the folder above is group-writable: then that group gets the owner's rights."""
    parent = path.parent.stat()
    shared = parent.st_mode & stat.S_IWGRP and path != state_dir()
    with suppress(PermissionError):  # a colleague's file has the right mode already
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


def open_append(path: Path) -> int:
    make_dir(path.parent)
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    share_like_parent(path)
    return descriptor


def write_text(path: Path, text: str, mode: int | None = None, durable: bool = True) -> None:
    """Readers see the old content or the new, also after a crash or on a full disk."""
    draft = make_dir(path.parent) / f".{path.name}.{os.urandom(4).hex()}"
    try:
        with open(open_append(draft), "w", encoding="utf-8", errors="surrogateescape") as file:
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


def write_json(path: Path, value: Any, mode: int | None = None, durable: bool = True) -> None:
    fields = value if isinstance(value, dict) else dataclasses.asdict(value)
    write_text(path, to_json({"format": FORMAT, **fields}, indent=1) + "\n", mode, durable)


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
    """The objects at the end of a file of JSON lines. A line that is damaged, as by a full disk, is skipped."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - most_bytes))
            tail = file.read(most_bytes)
    except FileNotFoundError:
        return
    for line in re.finditer(rb'^\{".*', tail, re.MULTILINE):
        with suppress(ValueError, RecursionError):
            yield json.loads(line[0])


_hints = functools.cache(get_type_hints)


def decode(kind: type[T], data: Any) -> T:
    """Rebuild a dataclass from JSON. Missing fields take their defaults, so old files still open."""
    return cast(T, _decode(kind, data, is_strict=False))


def validate(kind: type[T], data: Any, origin: object) -> T:
    """As `decode`, but a missing or mistyped field is damage. A field named `extra` gets the unknown keys."""
    try:
        return cast(T, _decode(kind, data, is_strict=True))
    except (TypeError, ValueError) as error:
        raise Damaged(f"{origin} is damaged ({str(error).rpartition('__init__() ')[2]}).") from None


def _decode(kind: Any, data: Any, is_strict: bool) -> Any:
    origin, inner = get_origin(kind), get_args(kind)
    if kind is Any or (data is None and (origin is types.UnionType or not is_strict)):
        return data
    if origin is types.UnionType:
        return _decode(inner[0], data, is_strict)
    if isinstance(kind, enum.EnumType):
        return kind(data)
    is_class = isinstance(kind, type) and dataclasses.is_dataclass(kind)
    expected = dict if is_class else (list, tuple) if origin is tuple else (int, float) if kind is float else origin
    if is_strict and not isinstance(data, expected or kind):
        raise TypeError(f"unexpected value {str(data)[:40]!r}")
    if is_class:
        hints = _hints(kind)
        fields = {key: _decode(hint, data[key], is_strict) for key, hint in hints.items() if key in data}
        if is_strict and "extra" in hints:
            fields["extra"] = {key: value for key, value in data.items() if key not in hints}
        return kind(**fields)
    if origin in (tuple, list):
        return origin(_decode(inner[0], item, is_strict) for item in data)
    if origin is dict:
        return {key: _decode(inner[1], item, is_strict) for key, item in data.items()}
    return data


@contextmanager
def locked(folder: Path, wait: bool = True, patience: float = math.inf) -> Iterator[None]:
    """An exclusive lock that ends with this process, however that ends. Raises Busy when patience runs out."""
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
    """SHA-256 of bytes, or of a value's canonical JSON."""
    import hashlib

    raw = content if isinstance(content, bytes) else json.dumps(content, sort_keys=True).encode()
    return hashlib.sha256(raw).hexdigest()
