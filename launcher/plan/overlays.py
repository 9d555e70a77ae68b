"""From LAUNCH_OVERLAYS and LAUNCH_OVERLAY_LOCK to the files that they stand for."""

from pathlib import Path

from launcher.config.settings import Settings
from launcher.engines.location import Location
from launcher.errors import ConfigError, LaunchError
from launcher.overlay.build import build
from launcher.overlay.lock import Lock, Roots, parse_roots
from launcher.overlay.tree import Tree, target_of
from launcher.plan.options import locate

KEYS = ("LAUNCH_OVERLAY_LOCK", "LAUNCH_OVERLAYS")


def engine_files(location: Location, base: str, paths: list[str]) -> dict[str, bytes]:
    if location.container or location.node or not base:
        return location.read(paths) if paths else {}
    return {path: Path(base, path).read_bytes() for path in paths if Path(base, path).is_file()}


def read_tree(settings: Settings, location: Location, base: str, with_lock: bool) -> Tree:
    tree, key = Tree(), KEYS[0]
    try:
        if with_lock and settings.get(key):
            lock = Lock.load(locate(settings, key, settings.get(key)))
            given = parse_roots(settings.words("LAUNCH_OVERLAY_FROM"), settings.root)
            roots = Roots({"repo": lock.guess_repo()} | given, lambda paths: engine_files(location, base, paths))
            tree = build(lock, roots)
        key = KEYS[1]
        for word in settings.words(key):
            _add(tree, settings, word, base)
        if not location.container and (outside := [name for name in tree.files if name.startswith("/")]):
            raise ConfigError(f"{outside[0]} is outside the engine's packages, which only a container allows.")
    except LaunchError as error:
        settings.findings.error(settings.where(key), str(error))
    return tree


def _add(tree: Tree, settings: Settings, word: str, base: str) -> None:
    source, is_pair, target = word.partition("=")
    path = locate(settings, KEYS[1], source)
    if is_pair:
        tree.add_pair(path, target_of(target, KEYS[1], base))
    elif path.is_dir() or path.suffix == ".json":
        tree.add_manifest(path / "MANIFEST.json" if path.is_dir() else path, base)
    else:
        raise ConfigError(f"{word} is neither source=target nor a manifest.")
