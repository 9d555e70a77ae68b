"""A lock: the pinned inputs from which an overlay is built."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from launcher.errors import ConfigError, LaunchError
from launcher.host import commands
from launcher.overlay.tree import drifted, read_document, read_inside, safe_path
from launcher.storage import Json, digest

ROOTS = ("repo", "image", "donor")


class Roots(NamedTuple):
    folders: dict[str, Path]
    read_engine: Callable[[list[str]], dict[str, bytes]]  # This stands in for an `image` folder.

    def read(self, root: str, paths: list[str]) -> dict[str, bytes]:
        if root not in self.folders:
            return self.read_engine(paths) if root == "image" and paths else {}
        found = {path: read_inside(self.folders[root], path) for path in paths}
        return {path: content for path, content in found.items() if content is not None}

    def read_pins(self, pins: Iterable[str]) -> dict[str, bytes]:
        split = [pin.split(":", 1) for pin in pins]
        by_root = {root: self.read(root, [path for name, path in split if name == root]) for root in ROOTS}
        return {f"{root}:{path}": content for root, files in by_root.items() for path, content in files.items()}

    def donor_commit(self) -> str:
        """Return the commit, or what keeps the donor from being a clean checkout of one."""
        git = ["git", "-C", str(self.folders["donor"])]
        head = commands.run([*git, "rev-parse", "HEAD"])
        if head.returncode:
            return "no commit"
        dirty = commands.run([*git, "status", "--porcelain", "--untracked-files=no"]).stdout
        return head.stdout.strip() + (" with uncommitted changes" if dirty else "")


def parse_roots(pairs: Iterable[str], relative_to: Path) -> dict[str, Path]:
    folders = {}
    for pair in pairs:
        root, _, folder = pair.partition("=")
        folders[root] = relative_to / Path(folder).expanduser()
        if root not in ROOTS or not folder or not folders[root].is_dir():
            raise ConfigError(f"{pair}: expected repo=DIR, image=DIR or donor=DIR, with a folder that exists.")
    return folders


@dataclass(frozen=True)
class Lock:
    path: Path
    document: Json = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> "Lock":
        lock = cls(path, read_document(path))
        try:
            names = [*lock.pins, *lock.seed, *lock.steps]
            well_formed = all(isinstance(pin, str) for pin in lock.pins.values())
        except (AttributeError, KeyError, TypeError, ValueError):
            well_formed = False
        if not well_formed or not names:
            raise ConfigError(f"{path}: expected `files` (root:path to hash), `seed` (path to root) and `steps`.")
        for name in names:
            root, _, inside = name.partition(":")
            if root not in ROOTS:
                raise ConfigError(f"{path}: {name} has no root of {', '.join(ROOTS)}.")
            safe_path(inside, path)
        return lock

    @property
    def pins(self) -> dict[str, str]:
        return dict(self.document.get("files", {}))

    @property
    def seed(self) -> list[str]:
        return [f"{root}:{path}" for path, root in self.document.get("seed", {}).items()]

    @property
    def steps(self) -> list[str]:
        return [f"{step['kind']}:{step['path']}" for step in self.document.get("steps", [])]

    def guess_repo(self) -> Path:
        """Return the nearest folder, from the lock upwards, that holds one of its `repo` files."""
        paths = [name[5:] for name in (*self.steps, *self.pins) if name.startswith("repo:")]
        above = self.path.resolve().parents
        return next((folder for folder in above if any((folder / path).exists() for path in paths)), above[0])

    def verify(self, roots: Roots) -> tuple[list[str], dict[str, bytes]]:
        """Return what is wrong, and the bytes that were checked."""
        files = roots.read_pins(self.pins)
        problems = drifted(self.pins, files)
        problems += [f"{name} is used but not pinned" for name in (*self.seed, *self.steps) if name not in self.pins]
        if wanted := self.document.get("donor_sha"):
            if "donor" not in roots.folders:
                problems.append(f"donor: no folder was given for the checkout of {wanted}")
            elif (found := roots.donor_commit()) != wanted:
                problems.append(f"donor is at {found}, not {wanted}")
        return problems, files

    def with_patches(self, patches: list[Path], repo: Path) -> "Lock":
        """Add steps, and seed the engine's files that they change."""
        seed, steps, created = (dict(self.document.get("seed", {})), list(self.document.get("steps", [])), set())
        for patch in patches:
            if not patch.resolve().is_relative_to(repo.resolve()):
                raise ConfigError(f"{patch} is outside the repo {repo}. Name that with --from repo=DIR.")
            step = {"kind": "repo", "path": str(patch.resolve().relative_to(repo.resolve()))}
            steps += [] if step in steps else [step]
            for old, new in re.findall(r"^--- (\S+).*\n\+\+\+ (\S+)", patch.read_text(errors="replace"), re.M):
                if old == "/dev/null":
                    created.add(new.partition("/")[2])
                elif (path := safe_path(old.partition("/")[2], patch)) not in created:
                    seed.setdefault(path, "image")
        return Lock(self.path, self.document | {"seed": seed, "steps": steps})

    def refresh(self, roots: Roots) -> list[str]:
        """Write the pins of today's files, and return those that changed."""
        names = list(dict.fromkeys((*self.pins, *self.seed, *self.steps)))
        files = roots.read_pins(names)
        if missing := [name for name in names if name not in files]:
            raise LaunchError("\n".join([f"{self.path} is unchanged, since these are missing:", *missing]))
        pins = {name: digest(files[name]) for name in names}
        document = self.document | {"files": pins}
        if "donor" in roots.folders:
            document["donor_sha"] = roots.donor_commit()
            if " " in document["donor_sha"]:
                raise LaunchError(f"The donor must be a clean checkout, but is at {document['donor_sha']}.")
        draft = self.path.with_name(f".{self.path.name}.new")
        draft.write_text(json.dumps(document, indent=1) + "\n")
        draft.replace(self.path)
        return [name for name in names if self.pins.get(name) != pins[name]]
