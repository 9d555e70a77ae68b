"""`launch overlay`: verify, build and lock."""

import os
from pathlib import Path
from typing import Annotated

import typer

from launcher.cli.common import AsJson, Root, Site
from launcher.cli.output import print_json
from launcher.config import names
from launcher.config.settings import Settings
from launcher.overlay import build as building
from launcher.overlay.lock import Lock, Roots, parse_roots
from launcher.plan.checks import placeholders
from launcher.plan.compose import engine_location
from launcher.storage import digest

overlay = typer.Typer(no_args_is_help=True, help="Pinned patches.\n\nExample: launch overlay verify inputs.lock.json")
LockFile = Annotated[Path, typer.Argument(metavar="LOCK", help="The lock file.")]
From = Annotated[
    list[str] | None,
    typer.Option(
        "--from", metavar="ROOT=DIR", help="repo (default: above the lock), donor, image (default: the site's engine)."
    ),
]


def _roots(lock: Lock, pairs: list[str] | None, root: Path | None, site: str | None) -> Roots:
    def read_engine(paths: list[str]) -> dict[str, bytes]:
        folder = names.find_root(root)
        settings = Settings(folder, os.environ)
        if site_file := names.find_site(folder, site):
            settings.apply(Path(site_file))
        location = engine_location(settings)[0]
        settings.findings.extend(finding for finding in placeholders(settings) if location.node or location.container)
        settings.findings.raise_errors()
        return location.read(paths) if location.node or location.interpreter() else {}

    return Roots({"repo": lock.guess_repo()} | parse_roots(pairs or (), Path.cwd()), read_engine)


@overlay.command()
def verify(lock: LockFile, pairs: From = None, site: Site = None, root: Root = None, as_json: AsJson = False) -> None:
    """List every pin that is missing or has drifted, and check the donor's commit.

    Example: launch overlay verify inputs.lock.json --from repo=. --from donor=../donor
    """
    loaded = Lock.load(lock)
    problems = loaded.verify(_roots(loaded, pairs, root, site))[0]
    print_json({"pins": len(loaded.pins), "problems": problems}) if as_json else print(
        "\n".join(problems) or f"All {len(loaded.pins)} pins hold."
    )
    raise typer.Exit(1 if problems else 0)


@overlay.command()
def build(
    lock: LockFile,
    pairs: From = None,
    out: Annotated[Path, typer.Option("--out", help="Gets MANIFEST.json and overlay/.")] = Path("overlay-build"),
    manifest: Annotated[Path | None, typer.Option(help="A manifest whose files are laid over the seed.")] = None,
    site: Site = None,
    root: Root = None,
    as_json: AsJson = False,
) -> None:
    """Verify a lock, apply its patches without fuzz, and write the tree with its manifest.

    Example: launch overlay build inputs.lock.json --from repo=. --out overlays/pack
    """
    loaded = Lock.load(lock)
    tree = building.build(loaded, _roots(loaded, pairs, root, site), manifest)
    building.write_build(tree, out, loaded.document.get("image", ""))
    facts = {"out": out, "files": len(tree.files), "tree_sha256": digest(tree.hashes)}
    print_json(facts) if as_json else print(f"{len(tree.files)} files in {out}, tree {facts['tree_sha256']}")


@overlay.command("lock")
def lock_command(
    lock: LockFile,
    pairs: From = None,
    patches: Annotated[
        list[Path] | None, typer.Option("--patch", exists=True, dir_okay=False, help="Add a -p1 patch as a step.")
    ] = None,
    site: Site = None,
    root: Root = None,
) -> None:
    """Write or refresh a lock's pins from today's files.

    Example: launch overlay lock patches/fix.lock.json --patch patches/fix.patch
    """
    loaded = Lock(lock) if patches and not lock.exists() else Lock.load(lock)
    roots = _roots(loaded, pairs, root, site)
    changed = (loaded.with_patches(patches, roots.folders["repo"]) if patches else loaded).refresh(roots)
    print("\n".join(f"pinned {name}" for name in changed) or "No pin has changed.")
