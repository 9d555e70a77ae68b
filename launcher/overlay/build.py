"""From a verified lock to a patched tree and its manifest."""

import json
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from launcher.errors import ConfigError, LaunchError
from launcher.host import commands
from launcher.overlay.lock import Lock, Roots
from launcher.overlay.tree import Tree, drifted
from launcher.storage import digest

_PATCH = ("patch", "-p1", "--fuzz=0", "--batch", "--forward", "--no-backup-if-mismatch", "--reject-file=-")


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        path = folder / name.lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def build(lock: Lock, roots: Roots, manifest: Path | None = None) -> Tree:
    problems, inputs = lock.verify(roots)
    laid = Tree()
    if manifest:
        laid.add_manifest(manifest)
        problems += [f"image:{line}" for line in drifted(laid.bases, roots.read("image", list(laid.bases)))]
    if problems:
        raise LaunchError("\n".join([f"{lock.path} does not hold:", *problems]))
    seeded = {name.partition(":")[2]: inputs[name] for name in lock.seed} | laid.files
    with tempfile.TemporaryDirectory() as scratch:
        work, patch = Path(scratch, "tree"), Path(scratch, "step.patch")
        work.mkdir()
        write_files(work, seeded)
        for step in lock.steps:
            patch.write_bytes(inputs[step])
            result = commands.run([*_PATCH, "--directory", str(work), "--input", str(patch)])
            if result.returncode:
                raise LaunchError(f"{step} does not apply:\n{(result.stdout + result.stderr).strip()}")
            if any(path.is_symlink() for path in work.rglob("*")):
                raise LaunchError(f"{step} makes a link, which could leave the tree.")
        files = {str(path.relative_to(work)): path.read_bytes() for path in work.rglob("*") if path.is_file()}
    if deleted := sorted(set(seeded) - set(files)):
        raise LaunchError(f"The patches delete {', '.join(deleted)}, which an overlay cannot do.")
    originals = roots.read("image", list(files))
    bases = {name: digest(originals[name]) if name in originals else None for name in files}
    bases |= {name[6:]: pin for name, pin in lock.pins.items() if name.startswith("image:")}
    return Tree(files, bases, dict.fromkeys(files, str(lock.path)))


def write_build(tree: Tree, out: Path, image: str) -> None:
    """The folder appears whole or not at all. It replaces an earlier build, and nothing else."""
    if out.exists() and not {path.name for path in out.iterdir()} <= {"MANIFEST.json", "overlay"}:
        raise ConfigError(f"{out} holds more than an earlier build. Name another folder with --out.")
    entries = [
        {"path": name, "container_path": name, "base_sha256": tree.bases[name], "overlay_sha256": sha256}
        for name, sha256 in tree.hashes.items()
    ]
    manifest = {"image": image, "tree_sha256": digest(tree.hashes), "files": entries}
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".") as scratch:
        draft = Path(scratch, "new")
        write_files(draft / "overlay", tree.files)
        write_files(draft, {"MANIFEST.json": json.dumps(manifest, indent=1).encode() + b"\n"})
        if out.exists():
            shutil.move(out, Path(scratch, "old"))
        draft.rename(out)
