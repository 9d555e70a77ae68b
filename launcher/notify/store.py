"""`pages/NAME/` in the state folder: the alarms, the pages under way, and the deliveries that failed."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from launcher import storage, units
from launcher.errors import Busy, LaunchError
from launcher.state.runs import names_in

T = TypeVar("T")
_FAILURE_SHOWN_FOR = 7 * 86400  # Its URL may have been taken out since.
_LOCK_PATIENCE = 20  # The lock is held for milliseconds, so only a suspended process takes this long.
UNREADABLE = (OSError, LaunchError, KeyError, TypeError, ValueError)


def folder(name: str) -> Path:
    return storage.state_dir() / "pages" / Path(name).name


def url_folder(name: str, number: int) -> Path:
    """A URL goes by its place in the list, since its text is secret."""
    return folder(name) / f"url-{number}"


@contextmanager
def turn(name: str) -> Iterator[None]:
    """Lock a name's files, or go on without a lock: a page must get out even when the disk fails."""
    with ExitStack() as held:
        # A full disk may have no room for the name's folder, but the folder of the runs exists already.
        for place in (folder(name), storage.state_dir() / "runs"):
            with suppress(OSError, Busy):
                held.enter_context(storage.locked(storage.make_dir(place), patience=_LOCK_PATIENCE))
                break
        yield


def save(name: str, file: str, value: object) -> None:
    """Write to shared memory while the disk is full, or each crash of a loop would pass for the first."""
    path = folder(name) / file
    with suppress(OSError):
        try:
            storage.write_json(path, value)
        except OSError:
            storage.write_json(_in_memory(path), value, mode=0o600)
        else:
            _in_memory(path).unlink()


def load(name: str, file: str, kind: type[T]) -> T:
    """Return the newest that was saved, or an empty one."""
    path, written = folder(name) / file, {}
    with suppress(OSError):
        if (found := _in_memory(path).lstat()).st_uid == os.getuid():  # Anybody can put a file there.
            written[_in_memory(path)] = found.st_mtime_ns
    with suppress(OSError):
        written[path] = path.stat().st_mtime_ns
    with suppress(*UNREADABLE):
        newest = max(written, key=written.__getitem__)
        return storage.load(kind, newest)
    return kind()


def _in_memory(path: Path) -> Path:
    return Path(f"/dev/shm/launch-pages-{os.getuid()}-{storage.digest(str(path))[:32]}.json")


def note_delivery(name: str, number: int, problem: str) -> None:
    path = url_folder(name, number) / "failure.json"
    with suppress(OSError):
        if problem:
            storage.write_json(path, {"at": units.timestamp(), "problem": problem}, durable=False)
        else:
            path.unlink()


def forget_failures(name: str) -> None:
    for path in folder(name).glob("url-*/failure.json"):
        path.unlink(missing_ok=True)


def failures() -> dict[str, str]:
    """Say, for each name whose last page did not arrive, why."""
    found: dict[str, list[str]] = {}
    for name in names_in("pages"):
        for path in sorted(folder(name).glob("url-*/failure.json")):
            with suppress(*UNREADABLE):
                failure = storage.read_json(path)
                if units.age(failure["at"]) < _FAILURE_SHOWN_FOR:
                    found.setdefault(name, []).append(f"{failure['problem']} ({units.clock(failure['at'])})")
    return {name: f"pages do not arrive: {'; '.join(problems)}" for name, problems in found.items()}
