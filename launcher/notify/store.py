"""`pages/NAME/` in the state folder: the standing alarms, and the deliveries that failed. `status` reads it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from launcher import storage, units
from launcher.errors import LaunchError
from launcher.records.runs import names_in

_FAILURE_SHOWN_FOR = 7 * 86400  # its URL may have been taken out since
UNREADABLE = (OSError, LaunchError, KeyError, TypeError, ValueError)


def folder(name: str) -> Path:
    return storage.state_dir() / "pages" / Path(name).name


def url_folder(name: str, number: int) -> Path:
    """A URL goes by its place in the list, since its text is secret."""
    return folder(name) / f"url-{number}"


@contextmanager
def turn(place: Path) -> Iterator[None]:
    """A lock where one can be had: a full disk is just when a page must get out."""
    with ExitStack() as held:
        with suppress(OSError):
            held.enter_context(storage.locked(storage.make_dir(place)))
        yield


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
    """For each name whose last page did not arrive, why."""
    found: dict[str, list[str]] = {}
    for name in names_in("pages"):
        for path in sorted(folder(name).glob("url-*/failure.json")):
            with suppress(*UNREADABLE):
                failure = storage.read_json(path)
                if units.age(failure["at"]) < _FAILURE_SHOWN_FOR:
                    found.setdefault(name, []).append(f"{failure['problem']} ({units.clock(failure['at'])})")
    return {name: f"pages do not arrive: {'; '.join(problems)}" for name, problems in found.items()}
