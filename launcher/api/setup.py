"""What `init`, `import`, `fetch`, `demo` and `overlay` do."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from launcher.config import names
from launcher.config.envfile import decode_text, read_bytes
from launcher.config.names import Source
from launcher.config.settings import Settings
from launcher.demo.install import install
from launcher.errors import LaunchError, Say
from launcher.importing.forms import import_text
from launcher.importing.request import Request
from launcher.overlay.build import build, write_build
from launcher.overlay.lock import Lock, Roots, parse_roots
from launcher.plan.checks import placeholders
from launcher.plan.compose import compose, engine_location
from launcher.plan.machine import demo_dir, free_disk
from launcher.preflight.fetch import fetched
from launcher.storage import Json, digest

_DEFAULT_SITE = Path("configs/site.env")
_OWN_SITE = """\
# The site in use when none is named. Every set-up gets what you put here, such as: LAUNCH_USE=sites/template
"""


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


def init(folder: Path) -> tuple[int, int]:
    """Return how many files were written, and how many were there already."""
    shipped = [
        path.relative_to(names.SHIPPED)
        for part in ("configs", "profiles")
        for path in (names.SHIPPED / part).rglob("*")
        if path.suffix == ".env" or (path.parent.name == "hooks" and path.is_file())
    ]
    missing = [path for path in shipped if not (folder / path).exists()]
    for path in missing:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        if path == _DEFAULT_SITE:
            (folder / path).write_text(_OWN_SITE)
        else:
            shutil.copyfile(names.SHIPPED / path, folder / path)
        if path.suffix != ".env":
            (folder / path).chmod(0o755)
    return len(missing), len(shipped) - len(missing)


def import_config(
    file: str, base: Path | None, engine: str, service: str, arguments: tuple[str, ...]
) -> tuple[str, list[str]]:
    """Return the config's text, and an account of what was left out."""
    path = Path("stdin" if file == "-" else file)
    text = decode_text(read_bytes(Path("/dev/stdin") if file == "-" else path), str(path))
    result = import_text(text, Request(path, base, engine, service, arguments))
    return result.text(path.name), list(result.account())


def fetch(source: Source, say: Say) -> Iterator[str]:
    """Download the models, and yield a line for each on each machine."""
    composition = compose(source)
    composition.findings.raise_errors()
    for node, found in fetched(composition.plan, composition.variables.secret_values, say).items():
        where = f"on node {node}" if node else "on this machine"
        if found is None:
            raise LaunchError(f"The engine {where} cannot be asked, so nothing was fetched. See `launch doctor`.")
        if not found.names:
            raise LaunchError(f"{composition.plan.model} does not come from Hugging Face, so nothing was fetched.")
        yield from (f"{model} is {where}." for model in found.names)


def install_demo(say: Say, engine: str, pairs: bool) -> None:
    install(demo_dir().absolute(), free_disk(demo_dir().absolute()), say, engine, pairs)


def verify_overlay(path: Path, pairs: list[str] | None, root: Path | None, site: str | None) -> Json:
    lock = Lock.load(path)
    return {"pins": len(lock.pins), "problems": lock.verify(_roots(lock, pairs, root, site))[0]}


def build_overlay(
    path: Path, pairs: list[str] | None, root: Path | None, site: str | None, out: Path, manifest: Path | None
) -> Json:
    lock = Lock.load(path)
    tree = build(lock, _roots(lock, pairs, root, site), manifest)
    write_build(tree, out, lock.document.get("image", ""))
    return {"out": out, "files": len(tree.files), "tree_sha256": digest(tree.hashes)}


def lock_overlay(
    path: Path, pairs: list[str] | None, root: Path | None, site: str | None, patches: list[Path] | None
) -> list[str]:
    """Return the pins that have changed."""
    lock = Lock(path) if patches and not path.exists() else Lock.load(path)
    roots = _roots(lock, pairs, root, site)
    return (lock.with_patches(patches, roots.folders["repo"]) if patches else lock).refresh(roots)
