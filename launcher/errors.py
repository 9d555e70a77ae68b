"""What can be wrong, and the exit code that says so."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

Say = Callable[[str], None]  # This hears a note for the user.
_MOST_FINDINGS = 200


class LaunchError(Exception):
    code = 1


class ConfigError(LaunchError):
    code = 2


class UnknownConfig(ConfigError):
    pass


class NotRunning(LaunchError):
    code = 3


class Busy(LaunchError):
    """May pass by itself: a held GPU or port, a hold, a node or driver that is not up yet."""

    code = 75


class Damaged(LaunchError):
    """A file of the state folder that cannot be read as what it should be."""


BY_CODE = {kind.code: kind for kind in (LaunchError, ConfigError, NotRunning, Busy)}


def combined(errors: list[LaunchError], done: Iterable[str] = ()) -> LaunchError:
    """Return one error for several names. What will not pass by itself decides the exit code."""
    if len(errors) == 1 and not done:
        return errors[0]
    code = min(error.code for error in errors)
    return BY_CODE[code]("\n".join([*dict.fromkeys(map(str, errors)), *done]))


class Finding(NamedTuple):
    level: Literal["error", "warning"]
    where: str
    message: str

    def __str__(self) -> str:
        return ": ".join(part for part in self if part)


class Findings(list[Finding]):
    """Problems gathered so that all of them are reported at once."""

    def error(self, where: str, message: str) -> None:
        self._add(Finding("error", where, message))

    def warn(self, where: str, message: str) -> None:
        self._add(Finding("warning", where, message))

    def _add(self, finding: Finding) -> None:
        has_room = len(self) < _MOST_FINDINGS or (finding.level == "error" and not self.failed)
        if has_room and finding not in self:
            self.append(finding)

    @property
    def failed(self) -> bool:
        return any(finding.level == "error" for finding in self)

    def raise_errors(self) -> None:
        if self.failed:
            raise ConfigError(
                "\n".join(map(str, sorted(self, key=lambda finding: finding.level))).removeprefix("error: ")
            )


def ignore(*_: object) -> None:
    """This is a listener for a caller who wants no notes or progress."""


def did_you_mean(word: str, known: Iterable[str], count: int = 1) -> str:
    """Return a sentence to append to a message, or nothing when no known word is near."""
    import difflib

    near = difflib.get_close_matches(word[:200], list(known), count, cutoff=0.6)
    return f" Did you mean {' or '.join(near)}?" if near else ""


class Interrupted(BaseException):
    """This ends a sweep early. No handler of ordinary errors catches it."""
