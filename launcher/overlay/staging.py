"""An overlay as a run uses it: a read-only copy named by its content, and a view that leaves the engine alone."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from launcher import storage
from launcher.errors import ConfigError
from launcher.overlay.tree import drifted


@dataclass(frozen=True)
class Overlay:
    """The files that a run sees in place of the engine's own."""

    files: dict[str, str]  # A target maps to its SHA-256.
    bases: dict[str, str | None] = field(default_factory=dict)
    base: str = ""  # This folder holds the engine's package.

    @property
    def tree(self) -> str:
        return storage.digest(self.files)

    @property
    def folder(self) -> Path:
        return storage.state_dir() / "overlays" / self.tree

    def staged(self, target: str) -> Path:
        return self.folder / target.lstrip("/")

    def stage(self, contents: Mapping[str, bytes]) -> None:
        for target, content in contents.items():
            path = self.staged(target)
            if not path.is_file() or path.read_bytes() != content:
                storage.write_text(path, content.decode("utf-8", "surrogateescape"), mode=0o555)

    def contents(self) -> dict[str, bytes]:
        """Return the staged files, checked against their hashes."""
        files = {target: self.staged(target).read_bytes() for target in self.files if self.staged(target).is_file()}
        if problems := drifted(self.files, files):
            remedy = "Delete that folder, and run `launch restart --reload`."
            raise ConfigError(f"The staged overlay in {self.folder} is damaged: {'; '.join(problems)}. {remedy}")
        return files

    def check_bases(self, engine_files: Mapping[str, bytes]) -> None:
        if problems := drifted(self.bases, engine_files):
            raise ConfigError(
                f"The engine is not the one that the overlay was made for: {'; '.join(problems)}. "
                "Reinstall that engine, or port the overlay and pin it again."
            )

    def mounts(self) -> list[str]:
        return [f"{self.staged(target)}:{Path(self.base, target)}:ro" for target in self.files]

    def build_view(self, view: Path, is_in_use: bool = False) -> None:
        """Build a folder for PYTHONPATH: the overlaid packages as links, to the staged file or else the installed one.

        One that `is_in_use` is only added to.
        """
        if not is_in_use:
            shutil.rmtree(view, ignore_errors=True)
        folders = {parent for target in self.files for parent in Path(target).parents[:-1]}
        storage.make_dir(view)
        for target in (target for target in self.files if not os.path.lexists(view / target)):
            (storage.make_dir((view / target).parent) / Path(target).name).symlink_to(self.staged(target))
        patched = {(Path(target).parent / "__pycache__", Path(target).stem) for target in self.files}
        # Bytecode gets folders of its own, or Python would write the overlay's into the installation.
        for folder in (*(folder / "__pycache__" for folder in folders), *folders):
            storage.make_dir(view / folder)
            installed = Path(self.base, folder)
            for name in os.listdir(installed) if installed.is_dir() else ():
                if not os.path.lexists(view / folder / name) and (folder, name.partition(".")[0]) not in patched:
                    (view / folder / name).symlink_to(installed / name)
