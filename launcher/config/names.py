"""From a root and a name to the files that it stands for."""

import os
from dataclasses import dataclass
from pathlib import Path

from launcher.errors import ConfigError, UnknownConfig, did_you_mean

_PACKAGE = Path(__file__).parent.parent
# A wheel carries the files inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent


@dataclass(frozen=True)
class Source:
    """Everything needed to compose a set-up again."""

    name: str
    root: str
    site: str = ""  # This is the site's file, if there is one.
    sets: tuple[str, ...] = ()
    without: tuple[str, ...] = ()  # Profiles to leave out, also where LAUNCH_USE brings them in.
    secret_sets: tuple[str, ...] = ()  # The values of these keys in `sets` were made from a secret.

    @property
    def site_name(self) -> str:
        return Path(self.site).stem if self.site else "none"


def find_root(given: Path | None = None, last_used: str = "") -> Path:
    if chosen := given or os.environ.get("LAUNCH_ROOT"):
        root = Path(chosen).expanduser().resolve()
        if not (root / "configs").is_dir():
            raise ConfigError(f"{root} has no configs/ folder. `launch init {root}` makes one.")
        return root
    here = Path.cwd()
    candidates = [here, *here.parents, *([Path(last_used)] if last_used else [])]
    return next((folder for folder in candidates if os.path.isdir(folder / "configs")), SHIPPED)


def find_site(root: Path, given: str | None = None) -> str:
    if name := given or os.environ.get("LAUNCH_SITE"):
        return str(find_named(root / "configs/sites", name, "site"))
    default = root / "configs/site.env"
    return str(default) if os.path.lexists(default) else ""


def find_named(folder: Path, name: str, kind: str) -> Path:
    """Return NAME.env in the folder, or the file that a path names."""
    if name.endswith(".env") and os.path.exists(name):
        return Path(name).resolve()
    if name.removesuffix(".env") in (known := files_in(folder)):
        return known[name.removesuffix(".env")]
    hint = did_you_mean(name, known, 3) or f" Known: {', '.join(known) or 'none'}."
    raise ConfigError(f"There is no {kind} {name!r} in {folder}.{hint}")


def files_in(folder: Path) -> dict[str, Path]:
    return dict(sorted((path.stem, path) for path in folder.glob("[!.]*.env")))


def configs(root: Path) -> dict[str, Path]:
    return {name: path for name, path in files_in(root / "configs").items() if name != "site"}


def profiles(root: Path) -> dict[str, Path]:
    return files_in(root / "profiles")


def resolve(root: Path, name: str) -> list[Path]:
    """Return the config's file, then the profiles' from left to right."""
    if name.endswith(".env") or "/" in name:
        if not os.path.exists(name):
            raise ConfigError(f"There is no file {name}.")
        return [Path(name).resolve()]
    known, words, files = configs(root), name.split("-"), list[Path]()
    while words:
        lengths = range(len(words), 0, -1)
        if not (length := next((n for n in lengths if "-".join(words[:n]) in known), 0)):
            kind, word = ("profile", words[0]) if files else ("config", name)
            hint = did_you_mean(word, known, 3) or did_you_mean(words[0].upper(), known, 3)
            error = ConfigError if files else UnknownConfig
            raise error(f"There is no {kind} {word!r} in {root}.{hint} `launch list` shows them all.")
        files.append(known["-".join(words[:length])])
        known, words = profiles(root), words[length:]
    return files


def reordered_config(root: Path, name: str) -> str | None:
    """Return a config whose name has the same words in another order, and so may mean more."""
    known = configs(root)
    if name in known:
        return None
    return next((other for other in known if sorted(other.split("-")) == sorted(name.split("-"))), None)


def completions(root: Path, start: str) -> list[str]:
    known = list(configs(root))
    stems = [start[:at] for at, character in enumerate(start) if character == "-"]
    if any(stem in known for stem in stems):
        known += [f"{stem}-{profile}" for stem in stems for profile in profiles(root)]
    return sorted({name for name in known if name.startswith(start)})
