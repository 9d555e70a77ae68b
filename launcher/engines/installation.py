"""What an installed engine has said of itself."""

import re
from dataclasses import dataclass
from pathlib import Path

from launcher import storage
from launcher.engines.catalogue import Catalogue
from launcher.storage import Json


@dataclass(frozen=True)
class Installation:
    """What an installed engine has said about itself."""

    engine: str
    version: str = ""
    base: str = ""  # This folder holds the engine's package.
    fingerprint: str = ""
    image_id: str = ""
    catalogue: Json | None = None
    mentioned: tuple[str, ...] = ()  # The engine's source names these variables.
    edited: tuple[str, ...] = ()  # These files differ from their wheel's RECORD.
    problem: str = ""
    search_path: tuple[str, ...] = ()
    signature: str = ""
    asked_at: float = 0

    def known_flags(self) -> Catalogue:
        return Catalogue(self.engine, self.catalogue, self.version)

    @property
    def release(self) -> tuple[int, ...]:
        """Return (0, 17) for 0.17.1. Empty where it is not known."""
        return tuple(map(int, re.findall(r"\d+", self.version)[:2]))


def fingerprint_path(fingerprint: str) -> Path:
    return storage.state_dir() / "fingerprints" / f"{fingerprint}.json"
