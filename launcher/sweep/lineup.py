"""The arms that a sweep file asks for: the listed ones, times the varied keys, and the control without each profile."""

import itertools
import math
from dataclasses import dataclass, replace
from pathlib import Path

from launcher.config.names import Source
from launcher.config.settings import Settings
from launcher.sweep import deploy

_VARY = "SWEEP_VARY_"
PRIVATE_ADDRESS = ("HOST=127.0.0.1", "PORT=auto")


@dataclass(frozen=True)
class Arm:
    label: str
    source: Source
    without: str = ""  # The arm is the control without this profile.
    deploy: str = ""  # This command serves the arm.


@dataclass(frozen=True)
class Lineup:
    listed: list[str]
    varied: dict[str, list[str]]
    without: list[str]
    shared: Source
    folder: Path

    @classmethod
    def read(cls, settings: Settings, source: Source, path: Path) -> "Lineup":
        if not (listed := settings.words("SWEEP_ARMS")):
            settings.findings.error(f"{settings.label(path)}:1", "SWEEP_ARMS is not set. Name the control first.")
        without = list(dict.fromkeys(settings.get("SWEEP_WITHOUT").replace(",", " ").split()))
        return cls(listed, varied_keys(settings), without, _for_every_arm(settings, source), path.parent)

    @property
    def count(self) -> int:
        return math.prod(map(len, (self.listed, *self.varied.values()))) + len(self.without)

    def arms(self) -> tuple[Arm, ...]:
        arms, labels = [], []
        for name, *values in itertools.product(self.listed, *self.varied.values()):
            sets = [f"{key}={value}" for key, value in zip(self.varied, values, strict=True)]
            labels.append(label := " ".join([name, *sets]))
            beside = self.folder / name
            found = str(beside) if name.endswith(".env") and beside.exists() else name
            source = replace(self.shared, name=found, sets=(*self.shared.sets, *sets, *PRIVATE_ADDRESS))
            label = label if labels.count(label) == 1 else f"{label} #{labels.count(label)}"
            arms.append(Arm(label, source, deploy=deploy.command(_as_served(source))))
        control = arms[0]
        for profile in self.without:
            source = replace(control.source, without=(profile,))
            arms.append(Arm(f"{control.label}~{profile}", source, profile, deploy.without(_as_served(source), profile)))
        return tuple(arms)


def varied_keys(settings: Settings) -> dict[str, list[str]]:
    varied = {key: settings.words(key) for key in settings.current if key.startswith(_VARY)}
    return {key.removeprefix(_VARY): values for key, values in varied.items() if values}


def _as_served(source: Source) -> Source:
    """The private address and the sweep's secrets are for its arms alone."""
    sets = source.sets[: -len(PRIVATE_ADDRESS)]
    return replace(source, sets=tuple(text for text in sets if text.partition("=")[0] not in source.secret_sets))


def _for_every_arm(settings: Settings, source: Source) -> Source:
    """Return the source with the sweep's keys that are not SWEEP_*, which would otherwise do nothing."""
    site = Settings(settings.root, settings.environ)
    if source.site:
        site.apply(Path(source.site))
    own = {entry.key: entry for entry in settings.history[len(site.history) :] if not entry.key.startswith("SWEEP_")}
    sets = tuple(
        f"LAUNCH_UNSET={key}"
        if entry.removes
        else f"{key}={entry.words if key.endswith(('_CMD', '_ARGS')) else entry.value}"
        for key, entry in own.items()
    )
    # As overrides, the values no longer show what they were made from.
    hidden = tuple(key for key, entry in own.items() if settings.is_hidden(entry))
    return replace(source, sets=sets, secret_sets=hidden)
